"""Calling `transformers.TrainerCallback`s as transformers' own trainer would."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import IntervalStrategy, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState

from rollwise.backends.base import Policy
from rollwise.errors import RollwiseError
from rollwise.learner.checkpoints import Checkpoint
from rollwise.plugins import exit_as_error, load_function
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.storage.rows import Row
from rollwise.training.job import Job
from rollwise.training.open_run import Callbacks
from rollwise.training.state import State

log = logging.getLogger(__name__)

_NEVER_SENT = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step", "on_push_begin")
_LACKING = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))


class Handler(Callbacks):
    def __init__(self, given: Sequence[Any], arguments: Any) -> None:
        self._callbacks = [_instance(each) for each in given]
        self._args = arguments
        self._control = TrainerControl()
        self._view = TrainerState(logging_steps=1)
        self._lacks_metric = False
        self._epoch: int | None = None
        """The one that has begun and not yet ended."""
        for callback in self._callbacks:
            if unsent := [event for event in _NEVER_SENT if _handles(callback, event)]:
                log.warning("%s has %s, which rollwise never calls.", type(callback).__name__, " and ".join(unsent))

    def asks(self, action: str) -> bool:
        return bool(getattr(self._control, action))

    def begin(self, job: Job, state: State, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self._job = job
        self._state = state
        self._folder = folder
        self._args = self._args or _arguments_of(job, folder.path)
        self.wants_best_model = bool(self._args.load_best_model_at_end)
        self._view.eval_steps = job.config.eval.every or 0
        self._view.save_steps = job.config.checkpoint_every or 0
        earlier_best = state.progress.best_by_metric
        state.progress.best_by_metric = None
        for row in folder.metrics:
            self._view.log_history.append(_logs_of(row))
            self._note_best(_logs_of(row))
        if earlier_best and earlier_best not in state.progress.bests:
            state.progress.former_bests.append(earlier_best)
        self._send("on_init_end")
        stored = checkpoint.state.get("callbacks", {}) if checkpoint else {}
        for key, callback in self._stateful():
            for name, value in stored.get(key, {}).items():
                setattr(callback, name, value)
        self.state_dict()  # so that one that cannot be saved fails now
        self._send("on_train_begin")

    def begin_step(self) -> None:
        if self._epoch is None:
            self._epoch = int(self._state.for_rewards.epoch)
            self._send("on_epoch_begin")
        self._send("on_step_begin")

    def end_step(self, row: Row, samples: Sequence[Row]) -> None:
        self._view.log_history.append(_logs_of(row))
        self._send("on_step_end", samples=samples)
        self._send("on_log", logs=_logs_of(row))
        if int(row["epoch"]) != self._epoch or self._state.spent >= 1:
            self._end_epoch()
        if self._control.should_epoch_stop:
            raise self._failure("A callback set should_epoch_stop, and rollwise cannot skip the rest of an epoch.")
        if self._control.should_evaluate and not self._job.held_out:
            raise self._failure("A callback asks for an evaluation. Give the run eval.data or eval.holdout.")

    def evaluated(self, row: Row) -> None:
        logs = _logs_of(row)
        if self._metric and self._metric not in logs and not (logs["eval_left_out"] or self._lacks_metric):
            known = ", ".join(key for key in logs if key != "step")
            message = f"metric_for_best_model is {self._metric}, and an evaluation has only {known}."
            if self._callbacks:
                raise self._failure(message)
            log.warning("%s The best checkpoint goes by accuracy.", message)
            self._lacks_metric = True
        self._view.log_history.append(logs)
        self._control.should_evaluate = False
        self._send("on_log", logs=dict(logs))
        self._send("on_evaluate", metrics=dict(logs), samples=Journal(self._folder.responses(row["step"])).read())
        self._note_best(logs)  # only now, since early stopping compares with the best before

    def evaluation_failed(self) -> None:
        self._control.should_evaluate = False

    def saved(self, checkpoint: Path) -> None:
        if self._view.best_global_step == self._state.progress.step:
            self._view.best_model_checkpoint = str(checkpoint)
        self._send("on_save", checkpoint=checkpoint)
        self._control.should_save = False

    def end(self) -> None:
        self._end_epoch()
        self._send("on_train_end")
        del self._state  # its model makes way for those of the controls

    def state_dict(self) -> dict[str, Any]:
        states = {key: callback.state()["attributes"] for key, callback in self._stateful()}
        return {"callbacks": json.loads(json.dumps(states, default=_as_json))}

    @property
    def _metric(self) -> str | None:
        name = self._args.metric_for_best_model
        return f"eval_{name.removeprefix('eval_')}" if name else None

    def _note_best(self, logs: Row) -> None:
        """The untrained model is never the best, as with transformers' `eval_on_start`."""
        view = self._view
        if not logs["step"] or (value := logs.get(self._metric or "")) is None:
            return
        sign = 1 if self._args.greater_is_better else -1
        if view.best_metric is None or sign * value > sign * view.best_metric:
            view.best_metric = value
            view.best_global_step = logs["step"]
            self._state.progress.best_by_metric = logs["step"]
            path = self._folder.checkpoints.path(logs["step"])
            view.best_model_checkpoint = str(path) if path.exists() else None

    def _end_epoch(self) -> None:
        if self._epoch is not None:
            self._epoch = None
            self._send("on_epoch_end")

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        """Under keys that stay the same when callbacks of other classes come or go."""
        names = [type(callback).__name__ for callback in self._callbacks]
        for place, callback in enumerate(self._callbacks):
            if isinstance(callback, ExportableState):
                yield f"{names[place]}/{names[:place].count(names[place])}", callback

    def _send(self, event: str, **more: Any) -> None:
        policy = self._state.policy
        now = self._state.for_rewards
        self._view.global_step = now.global_step
        self._view.max_steps = now.max_steps
        self._view.epoch = now.epoch
        more |= _LACKING | {
            "model": policy.adapter or policy.model,
            "processing_class": policy.processor or policy.tokenizer,
        }
        for callback in (each for each in self._callbacks if _handles(each, event)):
            try:
                with exit_as_error(type(callback).__name__), _lent(policy):
                    returned = getattr(callback, event)(self._args, self._view, self._control, **more)
            except Exception:
                self.has_failed = True
                raise
            self._control = returned if isinstance(returned, TrainerControl) else self._control

    def _failure(self, message: str) -> RollwiseError:
        self.has_failed = True
        return RollwiseError(message)


def _instance(given: Any) -> TrainerCallback:
    if isinstance(given, str) and given.startswith("<"):
        raise RollwiseError(f"That run had {given}. Run its program again, or go on without: --callbacks null")
    made = load_function(given) if isinstance(given, str) else given
    is_maker = isinstance(given, str) or (isinstance(made, type) and issubclass(made, TrainerCallback))
    callback = made() if is_maker else made
    if not isinstance(callback, TrainerCallback):
        raise RollwiseError(f"callbacks has {given!r:.200}, which is no transformers.TrainerCallback.")
    return callback


def _handles(callback: TrainerCallback, event: str) -> bool:
    return getattr(getattr(callback, event), "__func__", None) is not getattr(TrainerCallback, event)


@contextmanager
def _lent(policy: Policy) -> Iterator[None]:
    """The model as transformers runs it, so that `generate` works. A call of its `train()` is undone."""
    try:
        with policy.as_stock():
            yield
    finally:
        policy.model.eval()


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise RollwiseError(f"A callback's state() holds a {type(value).__name__}, which JSON cannot.")
    return value.tolist()


class _Arguments(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"rollwise has no counterpart of args.{name}. A callback can read {', '.join(vars(self))}."
        )


def _arguments_of(job: Job, folder: Path) -> _Arguments:
    """The settings under the names that a callback knows from transformers and TRL."""
    config = job.config
    return _Arguments(
        output_dir=str(folder),
        run_name=folder.name,
        seed=config.seed,
        learning_rate=config.lr,
        max_steps=config.steps or -1,
        num_generations=config.samples,
        max_completion_length=config.max_tokens,
        temperature=config.sampling.temperature,
        beta=config.loss.kl,
        logging_steps=1,
        eval_strategy=IntervalStrategy.STEPS if job.held_out else IntervalStrategy.NO,
        eval_steps=config.eval.every,
        save_steps=config.checkpoint_every,
        metric_for_best_model="eval_accuracy" if job.held_out else None,
        greater_is_better=True,
        load_best_model_at_end=False,
        process_index=0,
        local_process_index=0,
        should_save=True,
    )


def _logs_of(row: Row) -> dict[str, Any]:
    """A line of `metrics.jsonl`, with `eval_` for `eval/`."""
    return {key.replace("/", "_", 1) if key.startswith("eval/") else key: value for key, value in row.items()}
