"""`rollwise.Trainer`: from settings to a finished run, in one process or on several ranks."""

import datetime
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, cast

import torch

from rollwise.algorithms.grpo import GRPO
from rollwise.config.config import Config, read_recipe
from rollwise.controls.command import end_run
from rollwise.data.load import Source
from rollwise.distributed.driver import PendingWorker
from rollwise.distributed.process_group import ProcessGroup, join_process_group
from rollwise.errors import RollwiseError
from rollwise.integrations.from_trl import translate_call
from rollwise.integrations.hub.push import check_replaceable, create_repo, push
from rollwise.integrations.loggers import loggers
from rollwise.integrations.objects.given import Objects, take_objects
from rollwise.integrations.objects.in_place import parked, take_trained_weights
from rollwise.integrations.objects.initial import Initial
from rollwise.learner.settings import WorkerSettings
from rollwise.runs.display import Display
from rollwise.runs.folder import RunFolder, new_folder
from rollwise.runs.report.page import inline_report
from rollwise.settings import Function
from rollwise.training.job import Job, prepare
from rollwise.training.loop import run_steps
from rollwise.training.open_run import Callbacks, open_run
from rollwise.training.recorder import Recorder
from rollwise.training.watch import Watch


@dataclass(frozen=True)
class Result:
    """The result has the paths `folder` and `model`, and `metrics`, the lines of `metrics.jsonl`.

    After the controls, `controls` is what `controls.json` holds. With several ranks, only the first has that.
    """

    folder: Path
    model: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    controls: dict[str, Any] | None = field(default=None, repr=False)

    def _repr_html_(self) -> str | None:
        """A notebook shows the run's report."""
        return inline_report(self.folder)


class Trainer:
    """Takes the settings of `rollwise train` under the same names; a group of them is a dict.

    `model` may also be a loaded model or a `PeftModel`, `tokenizer` a loaded tokenizer or processor, and `lora` a
    `peft.LoraConfig`.

    >>> Trainer("HuggingFaceTB/SmolLM2-135M-Instruct", "problems.jsonl", lora={"rank": 8}).train()
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module | None = None,
        data: Source | None = None,
        reward: Function | Sequence[Function] | None = None,
        method: str | type[GRPO] | None = None,
        *,
        tokenizer: Any = None,
        recipe: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        named = {"model": model, "data": data, "reward": reward, "method": method}
        settings |= {name: value for name, value in named.items() if value is not None}
        self._config, self._objects = take_objects(settings, tokenizer, read_recipe(recipe) if recipe else None)
        self._arguments: Any = None

    @classmethod
    def from_trl(
        cls,
        model: str | os.PathLike[str] | torch.nn.Module,
        reward_funcs: Function | Sequence[Function] | None = None,
        args: Any = None,
        train_dataset: Source | None = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        peft_config: Any = None,
        tools: Sequence[Function] | None = None,
        **settings: Any,
    ) -> Self:
        """Takes the arguments of TRL's `GRPOTrainer`, and names each field of `args` that it cannot honour.

        Any other keyword, such as `callbacks`, is a setting, and goes over the translation.
        """
        settings = translate_call(args, train_dataset, eval_dataset, peft_config, tools, settings)
        trainer = cls(model, train_dataset, reward_funcs, tokenizer=processing_class, **settings)
        trainer._arguments = args
        if not trainer._config.is_given("eval.holdout"):  # TRL trains on all rows
            trainer._config = trainer._config.with_values({"eval.holdout": None})
        return trainer

    def train(self) -> Result:
        """Start the run, or with `resume=True` continue it."""
        return train(self._config, self._objects, self._arguments)


def train(config: Config, objects: Objects | None = None, arguments: Any = None) -> Result:
    """`arguments` are what callbacks get as `args`, if the user has such."""
    if config.chat.date is None:  # a run that is resumed has pinned its own
        today = datetime.date.today().isoformat()
        config = config.model_copy(update={"chat": config.chat.model_copy(update={"date": today})})
    process_group = join_process_group(config.engine)
    if objects is None:
        return _train(config, process_group, arguments, nullcontext())
    if process_group and not config.out:
        raise RollwiseError("The ranks load the given objects from the run folder. Name it with `out`.")
    folder = RunFolder(Path(config.out) if config.out else new_folder())
    initial = Initial(folder.path)
    from_files = initial.settings(config, objects).model_copy(update={"out": str(folder.path)})
    with parked(objects.model):
        result = _train(from_files, process_group, arguments, initial.holding(config, objects))
    if objects.model is not None:
        take_trained_weights(objects.model, folder)
        if not (process_group and process_group.rank):
            initial.accept(objects, config)
    return result


def _train(
    config: Config, process_group: ProcessGroup | None, arguments: Any, files: AbstractContextManager[None]
) -> Result:
    """Only the first rank enters `files`."""
    if process_group:
        process_group.worker = PendingWorker(
            WorkerSettings.part_of(config),
            lambda limit: config.with_values({"max_tokens": limit}).objective,
            process_group,
        )
    if process_group and process_group.rank:
        if (result := process_group.serve()) is None:
            raise RollwiseError("Rank 0 has stopped the run. Its output says why.")
        return cast(Result, result)
    try:
        callbacks = load_callbacks(config, arguments)
        with files:
            return _lead(config, process_group, callbacks)
    finally:
        if process_group:
            process_group.release(None)  # unless they have their result


def _lead(config: Config, process_group: ProcessGroup | None, callbacks: Callbacks) -> Result:
    with prepare(config) as job:
        repo = create_repo(config.hub) if config.hub.repo else None
        if repo:
            check_replaceable(repo, RunFolder(Path(config.out)) if config.out else None)
        folder = RunFolder(Path(config.out) if config.out else new_folder())
        _run(job, folder, process_group, callbacks)
        result = Result(folder.path, folder.model, folder.metrics.read())
        if process_group:
            process_group.release(result)
            process_group.worker = None  # its model makes way for those of the controls
        if job.config.controls.enabled and job.held_out:
            result = replace(result, controls=end_run(job, folder))
    if repo:
        Display(config.log.quiet).say(f"The model is pushed: {push(folder, repo)}")
    return result


def _run(job: Job, folder: RunFolder, process_group: ProcessGroup | None, callbacks: Callbacks) -> None:
    """In a function of its own, so that the model and the optimiser are let go before the controls load theirs."""
    with open_run(job, folder, process_group, callbacks, loggers) as run:
        run_steps(run.state, Recorder(run), Watch(run))


def load_callbacks(config: Config, arguments: Any = None) -> Callbacks:
    """`arguments` are the user's own `TrainingArguments`, if the settings came from such."""
    if not config.callbacks and not getattr(arguments, "metric_for_best_model", None):
        return Callbacks()
    from rollwise.integrations.callbacks import Handler  # it imports much of transformers' trainer

    return Handler(config.callbacks, arguments)
