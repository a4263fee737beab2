"""The run that a model comes from: a run's folder, its `model/`, a checkpoint, or a model that it saved or exported."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rollwise.data.generated import is_generated
from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.sets import copies, problem_keys, split_problems
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError
from rollwise.evaluation.protocol import protocol_of
from rollwise.evaluation.settings import EvalConfig, RunSettings
from rollwise.migrations import migrate_run, read_run
from rollwise.storage.records import damage_in, read_json, write_json

RECORD_FILE = "trained-by.json"


class _Record(pydantic.BaseModel):
    """What evaluation relies on."""

    config: dict[str, Any]
    content: dict[str, str] = pydantic.Field(min_length=1)
    template: str | None
    given_in_python: list[str]

    @pydantic.field_validator("config")
    @classmethod
    def _has_a_protocol(cls, config: dict[str, Any]) -> dict[str, Any]:
        try:
            EvalConfig.read({"model": config["model"], "data": "none"}, protocol_of(config))
        except RollwiseError as error:
            raise ValueError(str(error).rstrip(".")) from error
        return config


@dataclass(frozen=True)
class Origin:
    path: Path
    """The file that has the run's record."""
    record: Mapping[str, Any]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def config(self) -> Mapping[str, Any]:
        config: Mapping[str, Any] = self.record["config"]
        return config

    @property
    def parts(self) -> list[Mapping[str, Any]]:
        """The settings of each data set, as those of a run of its own."""
        run = self.config
        parts: list[Mapping[str, Any]] = []
        for name, part in run["mixture"].items():
            unweighted: dict[str, Any] = (
                {"rewards.weights": [], "rewards.correct_by": None} if part.get("reward") else {}
            )
            parts.append({**run, **unweighted, **part, "eval.data": (run["eval.data"] or {}).get(name)})
        return parts or [run]

    @property
    def is_checkpoint(self) -> bool:
        return self.path.name == "state.json"


def origin_of(model: str) -> Origin | None:
    if not os.path.isdir(model):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        return None
    folder = Path(model).resolve()
    run = folder.parent if folder.name == "model" or folder.name.startswith("earlier-model") else folder
    path = next(filter(Path.is_file, [folder / "state.json", run / "run.json", folder / RECORD_FILE]), None)
    if path is None:
        return None
    with damage_in(path):
        if path.name == "state.json":
            record = migrate_run(read_json(path)["state"]["run"], path, RunSettings)
        else:
            record = read_run(path, RunSettings)
        _Record.model_validate(record)
    return Origin(path, record)


def is_same_source(stored: Any, data: Any) -> bool:
    return isinstance(data, str) and stored in (data, os.path.realpath(data))


def count_trained_on(origin: Origin, data: Any, problems: Sequence[Problem]) -> int:
    """How many of these problems, read from `data`, the run had for training.

    A checkpoint knows its problems wherever their rows come from. The training data shows them under other
    instructions too. It is read where that is likely to tell more, and only if it is files and generated tasks.
    """
    keys = _stored_keys(origin)
    known = np.zeros(len(problems), bool)
    for name in origin.config["mixture"] or [""]:
        known |= np.isin(problem_keys([replace(problem, part=name) for problem in problems]), keys)
    sources = [part["data"] for part in origin.parts]
    is_related = any(is_same_source(own, data) or (is_generated(own) and is_generated(data)) for own in sources)
    is_at_hand = all(is_generated(own) or os.path.isfile(own) for own in sources)  # noqa: PTH113
    if is_at_hand and (is_related or not len(keys)):
        with suppress(RollwiseError):  # it may have been edited since
            known[copies(problems, _training_problems(origin))] = True
    return int(known.sum())


def _stored_keys(origin: Origin) -> NDArray[np.int64]:
    """There are none for a model that has left its run's folder, or for a checkpoint of format 1."""
    pattern = "method.safetensors" if origin.is_checkpoint else "checkpoints/step-*/method.safetensors"
    if path := max(origin.folder.glob(pattern), default=None):
        with suppress(SafetensorError), safe_open(path, "numpy") as file:
            return np.asarray(file.get_tensor("curriculum/keys"))
    return np.zeros(0, np.int64)


def _training_problems(origin: Origin) -> list[Problem]:
    training: list[Problem] = []
    for part in origin.parts:
        layout = DataSettings.read({key: part[f"dataset.{key}"] for key in DataSettings.model_fields})
        read = load_problems(part["data"], layout)
        training += split_problems(read, part["eval.holdout"] or 0, part["eval.seed"], part["eval.by_wording"])[0]
    taken_out = set(origin.record["taken_out"])
    return [problem for place, problem in enumerate(training) if place not in taken_out]


def write_origin(model: Path, record: Mapping[str, Any], step: int) -> None:
    """So that the model is evaluated in its run's way wherever it is copied to. It has the weights of `step`."""
    write_json(model / RECORD_FILE, {**record, "step": step})
