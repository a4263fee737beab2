"""`controls.json`, which holds what a run's controls found."""

import logging
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from rollwise.runs.folder import RunFolder
from rollwise.runs.verdict import Verdict
from rollwise.storage.records import DamagedError, read_record

log = logging.getLogger(__name__)

FORMAT = 1


class _Interval(pydantic.BaseModel):
    low: float
    high: float


class _Greedy(_Interval):
    accuracy: float
    truncated: float
    mean_length: float
    max_tokens: int


class _Difference(_Interval):
    difference: float


class _Change(_Difference):
    before: float
    after: float


class _Sampled(pydantic.BaseModel):
    k: int
    temperature: float
    accuracy: _Change
    pass_at_k: _Change


class _Example(pydantic.BaseModel):
    prompt: str | list[dict[str, Any]]
    response: str


class _Findings(pydantic.BaseModel):
    """What the report relies on."""

    step: int
    problems: int
    greedy: dict[str, _Greedy]
    best: Literal["before", "room", "examples"]
    gain: _Difference
    change: _Difference
    sampled: _Sampled | None
    examples: list[_Example]
    notes: list[str]
    verdict: Verdict

    @pydantic.model_validator(mode="after")
    def _whole(self) -> Self:
        if lacking := {"before", "after", self.best} - self.greedy.keys():
            raise ValueError(f"'{min(lacking)}' is missing")
        return self


def control_responses(folder: RunFolder, name: str) -> Path:
    return folder.path / "evaluations" / f"control-{name}.jsonl"


def read_findings(folder: RunFolder) -> dict[str, Any] | None:
    """None if there are none, if they are damaged, or if the run has gone on to another model since."""
    if not folder.controls.exists():
        return None
    try:
        findings = read_record(folder.controls, FORMAT, _Findings)
    except DamagedError as error:
        log.warning("%s It is left out, and `rollwise controls` writes it anew.", error)
        return None
    return findings if findings["step"] == folder.model_step() else None
