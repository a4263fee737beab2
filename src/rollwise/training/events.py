"""What a run tells its callbacks and loggers, and what they may ask of it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rollwise.learner.checkpoints import Checkpoint
from rollwise.runs.folder import RunFolder
from rollwise.training.job import Job
from rollwise.training.state import State

Row = Mapping[str, Any]
Logger = Callable[[Row], None]
# From the names in `log.to`, the run's folder, its record and the step that it goes on from.
OpenLoggers = Callable[[Sequence[str], Path, Row, int], AbstractContextManager[list[Logger]]]


class Callbacks:
    """As it is for a run that has none. Every event comes at a moment when the run's state is whole."""

    has_failed = False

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
