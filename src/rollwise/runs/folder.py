"""The run folder, which one process at a time may write."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from rollwise.config import to_yaml
from rollwise.errors import RollwiseError, check_format
from rollwise.runs.checkpoints import Checkpoint, Checkpoints
from rollwise.runs.files import Journal, atomically, remove

FORMAT = 1


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock with the process, so a killed run leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise RollwiseError(f"Another process is using {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise RollwiseError(f"Cannot use {folder} as a folder for output: {error}.") from error
    with lock:
        yield


def new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).name)


def read_record(path: Path, known: int = FORMAT) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RollwiseError(f"{path} is missing or damaged: {error}.") from error
    check_format(path, version, known)
    return record


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.metrics = Journal(path / "metrics.jsonl")
        self.samples = Journal(path / "samples.jsonl")
        self.graphs = Journal(path / "graphs.jsonl")
        self.journals = (self.metrics, self.samples, self.graphs)
        self.checkpoints = Checkpoints(path / "checkpoints")

    def responses(self, step: int) -> Path:
        return self.path / "evaluations" / f"step-{step:06d}.jsonl"

    def find(self, resume: bool) -> tuple[dict[str, Any] | None, Checkpoint | None]:
        """The record of the run that is here, and the checkpoint to go on from."""
        names = ("run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", "checkpoints", "model")
        present = [name for name in names if (self.path / name).exists()]
        if not present:
            return None, None
        if "run.json" not in present:
            raise RollwiseError(f"{self.path} has {present[0]}, which a run would overwrite. Choose another --out.")
        if not resume:
            raise RollwiseError(f"{self.path} holds a run. Continue it with --resume, or choose another --out.")
        record, checkpoint = read_record(self.path / "run.json"), self.checkpoints.latest()
        if checkpoint is None and "model" in present:
            raise RollwiseError(f"{self.path} has a finished model and no checkpoint to continue from.")
        return record, checkpoint

    def set_model_aside(self) -> None:
        """A finished run goes on, and its old final model must not pass for the new one."""
        if self.model.exists():
            remove(aside := self.path / "earlier-model")
            self.model.rename(aside)

    def describe(self, record: Mapping[str, Any]) -> None:
        documents = {"run.json": json.dumps({"format": FORMAT, **record}, indent=1)}
        for name, text in (documents | {"config.yaml": to_yaml(record["config"])}).items():
            with atomically(self.path / name) as partial:
                partial.write_text(text, "utf-8")
