"""What a run tells its callbacks, and what they may ask of it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwise.learner.checkpoints import Checkpoint
from rollwise.training.config import Config
from rollwise.training.job import Job
from rollwise.training.run.folder import RunFolder
from rollwise.training.state import State

Row = Mapping[str, Any]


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


def load_callbacks(config: Config, arguments: Any = None) -> Callbacks:
    """`arguments` are the user's own `TrainingArguments`, if the settings came from such."""
    if not config.callbacks and not getattr(arguments, "metric_for_best_model", None):
        return Callbacks()
    from rollwise.training.callbacks.handler import Handler  # it imports much of transformers' trainer

    return Handler(config.callbacks, arguments)
