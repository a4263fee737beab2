"""A study's summary as a page."""

from pathlib import Path

import numpy as np

from rollwise.runs.report.charts import COST_LABELS, Chart, Line
from rollwise.runs.report.page import write_page
from rollwise.storage.records import read_record
from rollwise.study.findings import findings, verdict
from rollwise.study.summary import FORMAT, StoredSummary


def write_study_report(folder: Path) -> Path:
    summary = read_record(folder / "summary.json", FORMAT, StoredSummary)
    charts = [
        Chart(
            "Test accuracy",
            label,
            [curve_line(name, **arm["curves"][cost]) for name, arm in summary["arms"].items()],
            percent=True,
            level=summary["target"]["accuracy"],
        )
        for cost, label in COST_LABELS.items()
    ]
    words = {
        "findings": list(findings(summary)),
        "verdicts": {name: verdict(summary, name) for name in summary["arms"]},
    }
    return write_page(folder, "study.html", summary=summary, charts=charts, **words)


def curve_line(name: str, cost: list[float], accuracy: list[float], margin: list[float]) -> Line:
    low, high = (np.clip(np.add(accuracy, sign * np.array(margin)), 0, 1).tolist() for sign in (-1, 1))
    return Line(name, cost, accuracy, (low, high))
