"""Reading a run's metrics back: held-out results against what they cost."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollwise.ledger import compute, generated

Rows = Sequence[Mapping[str, Any]]

COST_LABELS = {"tokens": "generated tokens", "seconds": "seconds of training"}


def training_rows(rows: Rows) -> Rows:
    return [row for row in rows if "step_time" in row]


def held_out_curve(rows: Rows) -> list[dict[str, float]]:
    """Each evaluation's results without their prefix, with the `tokens`, `compute` and `seconds` spent before it."""
    spent, curve = {"tokens": 0.0, "compute": 0.0, "seconds": 0.0}, []
    for row in rows:
        if "step_time" in row:
            spent = {"tokens": generated(row), "compute": compute(row), "seconds": spent["seconds"] + row["step_time"]}
        else:
            curve.append({key.removeprefix("eval/"): value for key, value in row.items()} | spent)
    return curve
