"""A run while it is going: its state, and the folder, terminal, loggers and callbacks that hear of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise.distributed.process_group import ProcessGroup
from rollwise.learner.checkpoints import Checkpoint
from rollwise.migrations import Record
from rollwise.runs.display import Display
from rollwise.runs.folder import RunFolder
from rollwise.storage.rows import Row
from rollwise.training.job import Job
from rollwise.training.start import start_or_resume
from rollwise.training.state import State

Logger = Callable[[Row], None]
# From the names in `log.to`, the run's folder, its record and the step that it goes on from.
OpenLoggers = Callable[[Sequence[str], Path, Row, int], AbstractContextManager[list[Logger]]]


class Callbacks:
    """As it is for a run that has none. Every event comes at a moment when the run's state is whole."""

    has_failed = False
    wants_best_model = False
    """Whether the run ends with its best checkpoint's weights, as under transformers' `load_best_model_at_end`."""

    def asks(self, action: str) -> bool:
        """Whether one has set `should_training_stop`, `should_evaluate` or `should_save`."""
        return False

    def begin(self, job: Job, state: State, folder: RunFolder, checkpoint: Checkpoint | None) -> None: ...

    def begin_step(self) -> None: ...

    def end_step(self, row: Row, samples: Sequence[Row]) -> None: ...

    def evaluated(self, row: Row) -> None: ...

    def evaluation_failed(self) -> None: ...

    def saved(self, checkpoint: Path) -> None: ...

    def end(self) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint's `state.json` must hold besides."""
        return {}


@dataclass(frozen=True)
class OpenRun:
    job: Job
    state: State
    folder: RunFolder
    record: Record
    display: Display
    loggers: Sequence[Logger]
    callbacks: Callbacks
    is_resumed: bool

    @property
    def is_over(self) -> bool:
        return self.state.has_ended or self.callbacks.asks("should_training_stop")

    def log(self, metrics: Row) -> None:
        self.folder.metrics.append([metrics])
        for logger in self.loggers:
            logger(metrics)


@contextmanager
def open_run(
    job: Job, folder: RunFolder, process_group: ProcessGroup | None, callbacks: Callbacks, open_loggers: OpenLoggers
) -> Iterator[OpenRun]:
    """Start the run in its folder, or bring both back to the latest checkpoint."""
    display = Display(job.config.log.quiet)
    with (
        start_or_resume(job, folder, process_group, display) as (state, record, checkpoint),
        open_loggers(job.config.log.to, folder.path, record, state.progress.step) as loggers,
        display.live(job.ledger.totals()),
    ):
        callbacks.begin(job, state, folder, checkpoint)
        yield OpenRun(job, state, folder, record, display, loggers, callbacks, is_resumed=checkpoint is not None)
