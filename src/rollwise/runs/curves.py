"""Reading a run's metrics back: held-out results against what they cost."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollwise.ledger import compute, generated
from rollwise.storage.files import Journal

Rows = Sequence[Mapping[str, Any]]

COST_LABELS = {"tokens": "generated tokens", "seconds": "seconds of training"}


def is_training(row: Mapping[str, Any]) -> bool:
    return "step_time" in row


def training_rows(rows: Rows) -> Rows:
    return [row for row in rows if is_training(row)]


def last_step(metrics: Journal) -> int:
    return int(next(metrics.backwards(), {"step": 0})["step"])


def held_out_curve(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, float]]:
    """Each evaluation's results without their prefix, with the `tokens`, `compute` and `seconds` spent before it."""
    spent = {"tokens": 0.0, "compute": 0.0, "seconds": 0.0}
    curve = []
    for row in rows:
        if is_training(row):
            spent = {"tokens": generated(row), "compute": compute(row), "seconds": spent["seconds"] + row["step_time"]}
        else:
            curve.append({key.removeprefix("eval/"): value for key, value in row.items()} | spent)
    return curve
