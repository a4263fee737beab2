"""The run that a model comes from: a run's folder, its `model/`, a checkpoint, or a model that it saved or exported."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.sets import overlap, split_problems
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
    """Only the same file or a generated task is looked into, since other data may be large or gone."""
    run = origin.config
    are_generated = all(isinstance(source, str) and source.startswith("generated:") for source in (run["data"], data))
    if not (are_generated or (is_same_source(run["data"], data) and os.path.isfile(data))):  # noqa: PTH113
        return 0
    layout = DataSettings.read({key: run[f"dataset.{key}"] for key in DataSettings.model_fields})
    read = load_problems(run["data"], layout)
    training, _ = split_problems(read, run["eval.holdout"] or 0, run["eval.seed"], run["eval.by_wording"])
    taken_out = set(origin.record["taken_out"])
    return overlap([problem for place, problem in enumerate(training) if place not in taken_out], problems)


def write_origin(model: Path, record: Mapping[str, Any], step: int) -> None:
    """So that the model is evaluated in its run's way wherever it is copied to. It has the weights of `step`."""
    write_json(model / RECORD_FILE, {**record, "step": step})
