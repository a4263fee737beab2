"""Saving a run: its checkpoints, on schedule and after a failure, and its final model."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollwise.errors import RollwiseError
from rollwise.evaluation.origin import write_origin
from rollwise.learner.checkpoints import Checkpoint
from rollwise.runs.identity import how_to_resume
from rollwise.storage.files import atomically
from rollwise.training.open_run import OpenRun

log = logging.getLogger(__name__)


def save_model_once(run: OpenRun, path: Path, step: int) -> None:
    if not path.exists():  # or an earlier start of the run wrote it, and the user may have added to it
        with atomically(path) as partial:
            run.state.engine.save_model(partial, run.record["template"] or run.job.task.tokenizer.chat_template)
            write_origin(partial, run.record, step)


class Saver:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._state = run.state
        self._saved = run.state.numbers() if run.is_resumed else None
        self._saved_at = time.monotonic()
        self._interim: int | None = None
        """The step of the latest checkpoint, if only the clock called for it."""
        self._has_earlier_weights = False
        """Whether the engine has gone back to the best checkpoint, whose weights must not pass for the last step's."""

    def checkpoint_is_due(self) -> bool:
        minutes = self._run.job.config.checkpoint.minutes
        by_time = minutes and time.monotonic() - self._saved_at > 60 * minutes
        progress = self._state.progress
        if not progress.step:
            return progress.approved_step == 0
        return bool(by_time or self._step_is_wanted)

    def checkpoint(self) -> None:
        with self._state.changing():
            self._save_and_tell()

    def save_final_model(self) -> None:
        """After the last checkpoint. A signal comes too late to stop it."""
        run = self._run
        self._state.interrupts.hold()
        self._save_and_tell()
        progress = self._state.progress
        step = progress.step
        if run.callbacks.wants_best_model and (best := progress.best_by_metric or progress.best_step):
            step = best
            self._go_back_to(best)
        save_model_once(run, run.folder.model, step)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Signals are taken over meanwhile. A state that is half changed is not saved."""
        interrupts = self._state.interrupts
        with interrupts.installed():
            try:
                yield
            except BaseException:
                if not interrupts.held or self._run.callbacks.has_failed:
                    interrupts.hold()
                    self._save_if_possible()
                self._say_what_is_saved()
                raise

    @property
    def _step_is_wanted(self) -> bool:
        """For its own sake, and not only as the latest."""
        every = self._run.job.config.checkpoint_every
        progress = self._state.progress
        by_steps = every and progress.step % every == 0
        return bool(by_steps or progress.step in progress.bests or self._run.callbacks.asks("should_save"))

    @property
    def _has_unsaved_work(self) -> bool:
        return not self._has_earlier_weights and self._state.numbers() != self._saved

    def _go_back_to(self, step: int) -> None:
        folder = self._run.folder
        if step != self._state.progress.step:
            checkpoint = Checkpoint.open(folder.checkpoints.path(step))
            self._has_earlier_weights = True
            self._state.engine.restore(checkpoint)
        if folder.model_step() != step and (aside := folder.set_model_aside()):
            self._run.display.say(f"The model that the run ended with before is now {aside}.")

    def _save_and_tell(self) -> None:
        if self._save():
            self._run.callbacks.saved(self._run.folder.checkpoints.path(self._state.progress.step))
            self._save()  # a callback may have stopped the run on hearing of it

    def _save_if_possible(self) -> None:
        """On the way out after a failure, which must stay the one that is reported."""
        try:
            self._save()
        except RollwiseError as error:
            log.warning("%s", error)

    def _save(self) -> bool:
        """Whether there was anything new."""
        run = self._run
        state = self._state
        state.engine.settle()
        state.progress.stopped = run.is_over and state.spent < 1
        if not self._has_unsaved_work:
            return False
        run.display.doing("saving")
        numbers = state.numbers()
        journals = {journal.path.name: journal.mark() for journal in run.folder.journals}
        stored = {**numbers, "journals": journals, "run": run.record, **run.callbacks.state_dict()}
        run.folder.checkpoints.save(state.progress.step, stored, state.tensors)
        self._delete_older()
        self._saved = numbers
        self._saved_at = time.monotonic()
        run.display.doing("")
        return True

    def _delete_older(self) -> None:
        checkpoints = self._run.folder.checkpoints
        keep = self._run.job.config.checkpoint.keep
        progress = self._state.progress
        checkpoints.prune(keep, progress.bests)
        if keep is None and self._interim and self._interim < progress.step:
            checkpoints.delete(self._interim)
        self._interim = None if self._step_is_wanted else progress.step

    def _say_what_is_saved(self) -> None:
        step = self._state.progress.step
        saved = self._saved["progress"]["step"] if self._saved else 0
        lost = f"Step {step} was left half done and cannot be saved. " if self._has_unsaved_work else ""
        command = how_to_resume(self._run.job.config, self._run.folder.path)
        log.warning("%sThe run continues from step %d with the same settings and resume: %s", lost, saved, command)
