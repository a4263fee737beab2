"""The run folder, which one process at a time may write, and reading its metrics back."""

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import pydantic

from rollwise.config.config import Config, to_yaml
from rollwise.errors import RollwiseError
from rollwise.evaluation.origin import RECORD_FILE
from rollwise.learner.checkpoints import Checkpoint, Checkpoints
from rollwise.ledger import compute, generated
from rollwise.migrations import Record, migrate_run, read_run
from rollwise.runs.inspection.attempts import is_attempt
from rollwise.storage.files import Journal, atomically
from rollwise.storage.records import DamagedError, damage_in, read_json, write_json
from rollwise.storage.rows import Row, Rows, is_evaluation, is_graph, is_metrics, is_sample, is_training

log = logging.getLogger(__name__)

# What a run writes into its folder.
_OWN = (
    "run.json",
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "attempts.jsonl",
    "graphs.jsonl",
    "report.html",
    "controls.json",
    "pushes.jsonl",
    "checkpoints",
    "evaluations",
    "model",
)


class _RunRecord(pydantic.BaseModel):
    """What readers rely on in `run.json`."""

    id: str
    config: dict[str, Any]
    content: dict[str, str]
    template: str | None
    pictures: str
    given_in_python: list[str]
    packages: dict[str, str]
    kernels: str | None = None

    @pydantic.model_validator(mode="after")
    def _whole(self) -> Self:
        if lacking := sorted({"data", "model"} - self.content.keys()):
            raise ValueError(f"the fingerprint '{lacking[0]}' is missing")
        try:
            Config.read({key: self.config[key] for key, _ in Config.leaves() if key in self.config})
        except RollwiseError as error:
            raise ValueError(str(error).rstrip(".")) from error
        return self


def new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).name)


def record_in(checkpoint: Checkpoint) -> Record:
    """Its copy of `run.json`."""
    return migrate_run(checkpoint.state["run"], checkpoint.path / "state.json", Config)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.controls = path / "controls.json"
        self.pushes = path / "pushes.jsonl"
        self.metrics = Journal(path / "metrics.jsonl", is_metrics)
        self.samples = Journal(path / "samples.jsonl", is_sample)
        self.graphs = Journal(path / "graphs.jsonl", is_graph)
        self.attempts = Journal(path / "attempts.jsonl", is_attempt)
        self.journals = (self.metrics, self.samples, self.attempts, self.graphs)
        self.checkpoints = Checkpoints(path / "checkpoints")

    def responses(self, step: int) -> Path:
        return self.path / "evaluations" / f"step-{step:06d}.jsonl"

    def evaluations(self) -> list[Path]:
        """The files of held-out responses, oldest first."""
        paths = self.path.glob("evaluations/step-*.jsonl")
        return sorted(path for path in paths if path.stem.removeprefix("step-").isdecimal())

    def last_step(self) -> int:
        return int(next(self.metrics.backwards(), {"step": 0})["step"])

    def model_step(self) -> int:
        """The step whose weights the final model has: the last, unless the run ended with its best."""
        try:
            return int(read_json(self.model / RECORD_FILE)["step"])
        except (DamagedError, KeyError):  # there is no model yet, or its release did not note the step
            return self.last_step()

    def model_checkpoint(self) -> Checkpoint:
        """The one that the final model was saved from."""
        return Checkpoint.open(self.checkpoints.path(self.model_step()))

    def find(self, resume: bool) -> tuple[dict[str, Any] | None, Checkpoint | None]:
        """The record of the run that is here, and the checkpoint to go on from."""
        present = [name for name in _OWN if os.path.lexists(self.path / name)]
        if not present:
            return None, None
        if "run.json" not in present:
            raise RollwiseError(f"{self.path} has {present[0]}, which a run would overwrite. Choose another --out.")
        if not resume:
            raise RollwiseError(f"{self.path} holds a run. Continue it with --resume, or choose another --out.")
        checkpoint = self.checkpoints.latest()
        record = self.record()
        if checkpoint is None and "model" in present:
            raise RollwiseError(f"{self.path} has a finished model and no checkpoint to continue from.")
        return record, checkpoint

    def stored_record(self) -> dict[str, Any]:
        record = read_run(self.path / "run.json", Config)
        with damage_in(self.path / "run.json"):
            _RunRecord.model_validate(record)
        return record

    def record(self) -> dict[str, Any]:
        """`run.json`; or if that is damaged, the copy that every checkpoint has."""
        try:
            return self.stored_record()
        except DamagedError as error:
            if (checkpoint := self.checkpoints.latest()) is None:
                raise
            log.warning("%s The copy in %s is used.", error, checkpoint.path)
            return record_in(checkpoint)

    def return_to(self, checkpoint: Checkpoint | None) -> None:
        """Take from the journals what the run is about to do again."""
        if checkpoint is None:
            for journal in self.journals:
                journal.rewind(0)
            return
        progress = checkpoint.state["progress"]

        def is_later(row: Mapping[str, Any]) -> bool:
            last = progress["evaluated"] if is_evaluation(row) else progress["step"]
            return last is None or bool(row["step"] > last)

        for journal in self.journals:
            journal.return_to(checkpoint.state["journals"].get(journal.path.name, 0), is_later)

    def set_evaluations_aside(self) -> Path | None:
        """Move the held-out curve, its responses and its controls to a new folder, if there is a curve."""
        if not any(map(is_evaluation, self.metrics)):
            return None
        aside = self._first_free(f"earlier-evaluations-{number}" for number in itertools.count(1))
        responses = self.path / "evaluations"
        responses.mkdir(exist_ok=True)
        responses.rename(aside)
        if self.controls.exists():
            self.controls.rename(aside / self.controls.name)
        self.metrics.move(is_evaluation, Journal(aside / "metrics.jsonl"))
        return aside

    def earlier_models(self) -> list[Path]:
        return sorted(self.path.glob("earlier-model*"))

    def set_model_aside(self) -> Path | None:
        """A finished run goes on, and its old final model must neither be lost nor pass for the new one."""
        if not self.model.exists():
            return None
        later_names = (f"earlier-model-{number}" for number in itertools.count(2))
        return self.model.rename(self._first_free(itertools.chain(["earlier-model"], later_names)))

    def _first_free(self, names: Iterable[str]) -> Path:
        return next(self.path / name for name in names if not os.path.lexists(self.path / name))

    def describe(self, record: Mapping[str, Any]) -> None:
        write_json(self.path / "run.json", record)
        with atomically(self.path / "config.yaml") as partial:
            partial.write_text(to_yaml(record["config"]), "utf-8")


def training_rows(rows: Rows) -> Rows:
    return [row for row in rows if is_training(row)]


def held_out_curve(rows: Iterable[Row]) -> list[dict[str, float]]:
    """Each evaluation's results without their prefix, with the `tokens`, `compute` and `seconds` spent before it."""
    spent = {"tokens": 0.0, "compute": 0.0, "seconds": 0.0}
    curve = []
    for row in rows:
        if is_training(row):
            spent = {"tokens": generated(row), "compute": compute(row), "seconds": spent["seconds"] + row["step_time"]}
        else:
            curve.append({key.removeprefix("eval/"): value for key, value in row.items()} | spent)
    return curve
