"""Evaluating a run on its held-out problems: while it goes, which finds its best checkpoint, and afterwards."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

from rollwise.evaluation.evaluator import Evaluator, UnjudgedError, Weights, load_evaluator
from rollwise.evaluation.measure import report, saved_outcomes, units
from rollwise.evaluation.statistics import Outcomes, paired, shares
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.training.job import Job
from rollwise.training.open_run import OpenRun

log = logging.getLogger(__name__)

_OF_EACH_SET = ("low", "high", "problems", "reward")


class Evaluations:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._state = run.state
        self._evaluator = Evaluator(run.state.policy, run.state.samplers, run.job.failure_share)
        self._unjudged: int | None = None
        """The latest step whose evaluation gave no figure. It is not stored, so a resumed run tries again."""

    def is_due(self) -> bool:
        run = self._run
        progress = self._state.progress
        if run.job.held_out is None or progress.step in (progress.evaluated, self._unjudged):
            return False
        settings = run.job.config.eval
        points = settings.points or 1
        by_share = int(self._state.spent * points) > int(progress.evaluated_share * points)
        by_steps = settings.every and progress.step % settings.every == 0
        return bool(progress.step == 0 or run.is_over or by_share or by_steps or run.callbacks.asks("should_evaluate"))

    def evaluate(self) -> None:
        task = self._run.job.held_out
        assert task is not None
        outcomes = self._outcomes(task)
        with self._state.changing():
            self._state.progress.evaluated_share = self._state.spent
            if outcomes is None:
                self._unjudged = self._state.progress.step
                self._run.callbacks.evaluation_failed()
            else:
                self._log(task, outcomes)

    def better_models(self, saved_step: int) -> Iterator[str]:
        """In words, those of the best checkpoint and the initial model that beat the saved one beyond noise."""
        task = self._run.job.held_out
        progress = self._state.progress
        if task is None or progress.evaluated != progress.step or not (saved := self._stored(task, saved_step)):
            return
        which = "last" if saved_step == progress.step else "saved"
        command = f"rollwise export {shlex.quote(str(self._run.folder.path))} --best --out DIR"
        rivals = {
            progress.best_step: (f"that of step {progress.best_step}", f" Export the best with: {command}"),
            0: ("the one that the run started from", ""),
        }
        for step, (name, advice) in rivals.items():
            if step is None or not (rival := self._stored(task, step)):
                continue
            if paired(saved, rival, units(task.problems))["high"] < 0:
                figures = f"{fmean(shares(saved)):.1%} against {fmean(shares(rival)):.1%} held-out accuracy"
                yield f"The {which} model is clearly worse than {name}: {figures}.{advice}"

    def _outcomes(self, task: Task) -> Outcomes | None:
        """None where the reward failed too often for a figure."""
        run = self._run
        state = self._state
        step = state.progress.step
        run.display.doing("evaluating")
        state.engine.settle()
        state.seed_globals("evaluation")
        path = run.folder.responses(step)
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            return self._evaluator.evaluate(task, run.job.decoding, Journal(path), state.for_rewards)
        except UnjudgedError as error:
            task.scorer.take_metrics()  # or they would go into the next evaluation's
            aside = path.replace(path.with_name(f"unjudged-{path.name}"))
            log.warning("Step %d has no held-out result. %s The responses are in %s.", step, error, aside)
            return None
        finally:
            run.display.doing("")

    def _log(self, task: Task, outcomes: Outcomes) -> None:
        run = self._run
        progress = self._state.progress
        sets = list(dict.fromkeys(problem.part for problem in task.problems if problem.part))
        row = {"step": progress.step, **_metrics(report(task, outcomes), sets)}
        run.log(row)
        run.display.evaluation(row, sets)
        progress.evaluated = progress.step
        # Answers that were left out count as wrong here, so that no failure of the reward makes a checkpoint the best.
        accuracy = fmean(fmean(sample.correct for sample in problem) for problem in outcomes)
        if progress.step and accuracy > progress.best_accuracy:
            progress.best_step = progress.step
            progress.best_accuracy = accuracy
        run.callbacks.evaluated(row)

    def _stored(self, task: Task, step: int) -> Outcomes:
        """Empty if that evaluation is not all there."""
        saved = saved_outcomes(Journal(self._run.folder.responses(step)))
        indices = range(len(task.problems))
        return [saved[index] for index in indices] if saved.keys() == set(indices) else []


def _metrics(summary: dict[str, Any], sets: list[str]) -> dict[str, Any]:
    """`sets` are the names of the held-out sets, if they have any."""
    sources = summary.pop("sources", {})
    summary |= {f"{source}/accuracy": each["accuracy"] for source, each in sources.items()}
    summary |= {f"{name}/{key}": sources[name][key] for name in sets if name in sources for key in _OF_EACH_SET}
    return {f"eval/{key}": value for key, value in summary.items() if value is not None}


def stored_evaluator(job: Job, folder: RunFolder, *, trained: bool) -> AbstractContextManager[Evaluator]:
    """For the final or the initial model of a finished run, sampled as the run was: on vLLM if it was."""
    config = job.config
    fingerprint = folder.record()["content"]["model"]
    # Such servers need not take whole weights, and those that they have must stay for the next run.
    serves_adapters = config.vllm.used and config.lora.rank > 0
    if not trained:
        lora = config.lora if config.lora.start or serves_adapters else None
        weights = Weights(config.model, lora, fingerprint=fingerprint)
    elif serves_adapters:
        weights = Weights.of_checkpoint(folder.model_checkpoint(), config.model, config.lora, fingerprint)
    else:
        weights = Weights(str(folder.model))
    settings = TaskSettings.part_of(config)
    return load_evaluator(weights, settings, job.pictures, job.failure_share, folder.path)
