"""What a run leaves behind: metrics, sample answers, evaluations, checkpoints and the final model."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rollwise.data.messages import prompt_text
from rollwise.distributed.process_group import ProcessGroup
from rollwise.errors import RollwiseError
from rollwise.evaluation.evaluator import Evaluator, UnjudgedError
from rollwise.evaluation.measure import report, units
from rollwise.evaluation.origin import write_origin
from rollwise.evaluation.statistics import Outcomes
from rollwise.plugins import exit_as_error
from rollwise.runs.folder import RunFolder
from rollwise.runs.origin import how_to_resume
from rollwise.runs.report.graph import describe, most_telling
from rollwise.runs.report.run import write_run_report
from rollwise.storage.files import Journal, atomically
from rollwise.training.advice import Advisor
from rollwise.training.best import better_models, note_best
from rollwise.training.display import Display
from rollwise.training.events import Callbacks, Logger, OpenLoggers
from rollwise.training.job import Job
from rollwise.training.parts import part_metrics
from rollwise.training.start import taken_up
from rollwise.training.state import State

log = logging.getLogger(__name__)

_OF_EACH_SET = ("low", "high", "problems", "reward")


@contextmanager
def open_run(
    job: Job, folder: RunFolder, process_group: ProcessGroup | None, callbacks: Callbacks, loggers: OpenLoggers
) -> Iterator[tuple[State, "Recorder"]]:
    """Start the run in its folder, or bring both back to the latest checkpoint."""
    display = Display(job.config.log.quiet)
    with (
        taken_up(job, folder, process_group, display) as (state, record, checkpoint),
        loggers(job.config.log.to, folder.path, record, state.progress.step) as sinks,
        display.live(),
    ):
        callbacks.begin(job, state, folder, checkpoint)
        yield state, Recorder(job, state, folder, record, display, sinks, callbacks, resumed=checkpoint is not None)


class Recorder:
    def __init__(
        self,
        job: Job,
        state: State,
        folder: RunFolder,
        record: Mapping[str, Any],
        display: Display,
        sinks: Sequence[Logger],
        callbacks: Callbacks,
        resumed: bool,
    ) -> None:
        self._job = job
        self._state = state
        self._folder = folder
        self._record = record
        self._display = display
        self._sinks = sinks
        self._callbacks = callbacks
        self._advisor = Advisor(job.config, job.task.scorer)
        self._saved = state.numbers() if resumed else None
        self._saved_at = time.monotonic()
        self._interim: int | None = None
        """The step of the latest checkpoint, if only the clock called for it."""
        self._evaluator = Evaluator(state.policy, state.samplers, job.failure_share)
        self._unjudged: int | None = None
        """The latest step whose evaluation gave no figure. It is not stored, so a resumed run tries again."""

    @property
    def is_over(self) -> bool:
        return self._state.has_ended or self._callbacks.asks("should_training_stop")

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Signals are taken over meanwhile. A state that is half changed is not saved."""
        interrupts = self._state.interrupts
        with interrupts.installed():
            try:
                yield
            except BaseException:
                if not interrupts.held or self._callbacks.has_failed:
                    interrupts.hold()
                    self._save_if_possible()
                self._say_what_is_saved()
                raise

    @contextmanager
    def step(self) -> Iterator[None]:
        self._callbacks.begin_step()
        with self._state.attempt(), exit_as_error("The method"):
            yield

    def log_step(self, metrics: Mapping[str, Any]) -> None:
        job = self._job
        state = self._state
        metrics = {**metrics, **part_metrics(state.batch.trees, job.task.problems)}
        row = {"step": state.progress.step, "epoch": state.for_rewards.epoch, **metrics, **job.ledger.totals()}
        row |= {name: value for name, value in job.task.scorer.take_metrics().items() if name not in row}
        self._write(row)
        samples = list(self._samples(None if job.config.callbacks else job.config.log.samples))
        self._folder.samples.append(samples[: job.config.log.samples])
        if job.config.graph.enabled and job.config.log.samples and state.batch.groups:
            self._folder.graphs.append([self._graph()])
        self._display.step(row, min(state.spent, 1), state.progress.seconds)
        self._advisor.observe(row, last=state.spent >= 1)
        self._callbacks.end_step(row, samples)

    def evaluation_is_due(self) -> bool:
        progress = self._state.progress
        spent = self._state.spent
        settings = self._job.config.eval
        every = settings.every
        points = settings.points or 1
        by_share = int(spent * points) > int(progress.evaluated_share * points)
        scheduled = not progress.step or self.is_over or by_share or bool(every and progress.step % every == 0)
        wanted = scheduled or self._callbacks.asks("should_evaluate")
        return self._job.held_out is not None and wanted and progress.step not in (progress.evaluated, self._unjudged)

    def evaluate(self) -> None:
        outcomes = self._held_out_outcomes()
        with self._state.changing():
            self._log_evaluation(outcomes)

    def _held_out_outcomes(self) -> Outcomes | None:
        """None where the reward failed too often for a figure."""
        task = self._job.held_out
        state = self._state
        step = state.progress.step
        assert task is not None
        self._display.doing("evaluating")
        state.engine.settle()
        state.seed_globals("evaluation")
        path = self._folder.responses(step)
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            return self._evaluator.evaluate(task, self._job.decoding, Journal(path), state.for_rewards)
        except UnjudgedError as error:
            task.scorer.take_metrics()  # or they would go into the next evaluation's
            aside = path.replace(path.with_name(f"unjudged-{path.name}"))
            log.warning("Step %d has no held-out result. %s The responses are in %s.", step, error, aside)
            return None
        finally:
            self._display.doing("")

    def _log_evaluation(self, outcomes: Outcomes | None) -> None:
        progress = self._state.progress
        if outcomes is None:
            self._unjudged = progress.step
            progress.evaluated_share = self._state.spent
            return self._callbacks.evaluation_failed()
        row = self._evaluation_row(outcomes)
        self._write(row)
        self._display.evaluation(row, self._job.held_out_sets)
        progress.evaluated = progress.step
        progress.evaluated_share = self._state.spent
        note_best(progress, outcomes)
        return self._callbacks.evaluated(row)

    def checkpoint_is_due(self) -> bool:
        minutes = self._job.config.checkpoint.minutes
        by_time = minutes and time.monotonic() - self._saved_at > 60 * minutes
        return bool(self._state.progress.step and (by_time or self._step_is_wanted))

    @property
    def _step_is_wanted(self) -> bool:
        """For its own sake, and not only as the latest."""
        every = self._job.config.checkpoint_every
        progress = self._state.progress
        by_steps = every and progress.step % every == 0
        return bool(by_steps or progress.step in progress.bests or self._callbacks.asks("should_save"))

    def checkpoint(self) -> None:
        with self._state.changing():
            self._save_and_tell()

    def _save_and_tell(self) -> None:
        if self._save():
            self._callbacks.saved(self._folder.checkpoints.path(self._state.progress.step))
            self._save()  # a callback may have stopped the run on hearing of it

    def _save_if_possible(self) -> None:
        """On the way out after a failure, which must stay the one that is reported."""
        try:
            self._save()
        except RollwiseError as error:
            log.warning("%s", error)

    def _say_what_is_saved(self) -> None:
        step = self._state.progress.step
        saved = self._saved["progress"]["step"] if self._saved else 0
        lost = f"Step {step} was left half done and cannot be saved. " if self._saved != self._state.numbers() else ""
        command = how_to_resume(self._job.config, self._folder.path)
        log.warning("%sThe run continues from step %d with the same settings and resume: %s", lost, saved, command)

    def finish(self) -> None:
        """A signal comes too late to stop it."""
        self._state.interrupts.hold()
        self._save_and_tell()
        if not self._folder.model.exists():  # or it is this step's, with whatever the user has put there
            with atomically(self._folder.model) as partial:
                self._state.engine.save_model(partial, self._record["template"])
                write_origin(partial, self._record)
        if self._state.spent < 1:
            self._display.say(
                f"A callback has stopped the run after step {self._state.progress.step}. "
                "To train on, resume it without that callback, or with another number of steps."
            )
        if self._state.progress.step:
            write_run_report(self._folder)
        if not self._state.policy.version:
            log.warning("No update was ever taken, so the saved model is the one that the run started from.")
        which = "trained" if self._state.policy.version else "unchanged"
        self._display.say(f"The {which} model is in {self._folder.model}, beside report.html")
        self._name_better_models()
        self._callbacks.end()

    def _name_better_models(self) -> None:
        progress = self._state.progress
        if progress.best_by_metric and progress.best_by_metric != progress.best_step:
            path = self._folder.checkpoints.path(progress.best_by_metric)
            self._display.say(f"The best checkpoint by metric_for_best_model is {path}")
        if held_out := self._job.held_out:
            for finding in better_models(progress, self._folder, units(held_out.problems)):
                log.warning("%s", finding)

    def _evaluation_row(self, outcomes: Outcomes) -> dict[str, Any]:
        assert self._job.held_out is not None
        summary = report(self._job.held_out, outcomes)
        sources = summary.pop("sources", {})
        named = [name for name in self._job.held_out_sets if name in sources]
        summary |= {f"{source}/accuracy": each["accuracy"] for source, each in sources.items()}
        summary |= {f"{name}/{key}": sources[name][key] for name in named for key in _OF_EACH_SET}
        return {"step": self._state.progress.step} | {f"eval/{k}": v for k, v in summary.items() if v is not None}

    def _save(self) -> bool:
        """Whether there was anything new."""
        state = self._state
        folder = self._folder
        state.engine.settle()
        state.progress.stopped = self.is_over and state.spent < 1
        if (numbers := state.numbers()) == self._saved:
            return False
        self._display.doing("saving")
        journals = {journal.path.name: journal.mark() for journal in folder.journals}
        stored = {**numbers, "journals": journals, "run": self._record, **self._callbacks.state_dict()}
        folder.checkpoints.save(state.progress.step, stored, state.tensors)
        folder.checkpoints.prune(self._job.config.checkpoint.keep, state.progress.bests)
        if self._job.config.checkpoint.keep is None and self._interim and self._interim < state.progress.step:
            folder.checkpoints.delete(self._interim)
        self._interim = None if self._step_is_wanted else state.progress.step
        self._saved = numbers
        self._saved_at = time.monotonic()
        self._display.doing("")
        return True

    def _write(self, row: Mapping[str, Any]) -> None:
        self._folder.metrics.append([row])
        for sink in self._sinks:
            sink(row)

    def _samples(self, count: int | None) -> Iterator[dict[str, Any]]:
        task = self._job.task
        judged = self._state.judge.judged
        extras = {name: column for name, column in task.scorer.take_extras().items() if len(column) == len(judged)}
        logged = judged[:count]
        for index, ((tree, leaf), response) in enumerate(zip(logged, task.responses(logged), strict=True)):
            part = {"part": response.problem.part} if response.problem.part else {}
            yield {name: column[index] for name, column in extras.items()} | {
                "step": self._state.progress.step,
                **part,
                "problem": tree.problem,
                "prompt": response.problem.prompt,
                "answer": response.problem.answer,
                "response": task.transcript(leaf),
                "reward": leaf.reward,
                "correct": leaf.correct,
                "parts": leaf.parts,
                "failure": leaf.failure,
                "truncated": response.truncated,
                "in_reasoning": response.in_reasoning,
            }

    def _graph(self) -> dict[str, Any]:
        task = self._job.task
        group = most_telling(self._state.batch.groups)
        prompt = prompt_text(task.problems[group.tree.problem].prompt)
        return {"step": self._state.progress.step, "prompt": prompt, "edges": describe(group, task.tokenizer.decode)}
