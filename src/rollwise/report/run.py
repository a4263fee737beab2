"""The report of one run, from its folder alone. The run may still be going."""

from collections.abc import Iterator
from pathlib import Path

from rollwise.config import Config
from rollwise.errors import RollwiseError
from rollwise.ledger import spending
from rollwise.methods.eframe import CATEGORIES
from rollwise.report.charts import Chart, Line
from rollwise.report.graph import lay_out
from rollwise.report.page import write_page
from rollwise.runs.curves import COST_LABELS, Rows, held_out_curve, training_rows
from rollwise.runs.folder import RunFolder, read_record
from rollwise.tasks.messages import prompt_text

_MOST_SAMPLES = 400
_BY_STEP = {
    "Reward": {"reward": "reward"},
    "Share of prompts with signal": {"with replay": "effective/prompts", "fresh": "effective/prompts_fresh"},
    "Answer length": {"tokens": "completions/mean_length"},
    "Entropy": {"nats a token": "entropy"},
    "Samples by category": {name.replace("_", " "): f"samples/{name}" for name in CATEGORIES},
    "Age of replayed tokens": {"updates": "replay/age"},
    "Replayed tokens": {"mean ratio": "replay/ratio", "clipped share": "replay/clipped"},
    "Share of nodes that merge": {"merge rate": "graph/merge_rate"},
}


def write_run_report(folder: RunFolder) -> Path:
    config, rows = read_record(folder.path / "run.json")["config"], folder.metrics.read()
    if not (steps := training_rows(rows)):
        raise RollwiseError(f"{folder.path} has not finished a step, so there is nothing to report.")
    curve, samples = held_out_curve(rows), folder.samples.read()
    graphs = folder.graphs.read()
    graph = max(reversed(graphs), key=lambda g: any(edge["advantage"] for edge in g["edges"]), default=None)
    defaults = Config.build({key: config[key] for key in ("model", "data", "method")}).plain()
    return write_page(
        folder.path,
        "run.html",
        config=config,
        settings={key: value for key, value in config.items() if value != defaults.get(key) and key != "out"},
        last=steps[-1],
        seconds=sum(row["step_time"] for row in steps),
        curve=curve,
        charts=[*_accuracy_charts(curve), *_step_charts(steps)],
        tokens=spending(steps[-1]),
        stages={key.removeprefix("seconds/"): value for key, value in steps[-1].items() if key.startswith("seconds/")},
        samples=[row | {"prompt": prompt_text(row["prompt"])} for row in samples[:: len(samples) // _MOST_SAMPLES + 1]],
        graph=graph and graph | lay_out(graph["edges"]),
    )


def _accuracy_charts(curve: Rows) -> Iterator[Chart]:
    accuracy, low, high = ([point[key] for point in curve] for key in ("accuracy", "low", "high"))
    for cost, label in COST_LABELS.items() if curve else ():
        line = Line("with its 95% interval", [point[cost] for point in curve], accuracy, (low, high))
        yield Chart("Held-out accuracy", label, [line], percent=True)


def _step_charts(steps: Rows) -> Iterator[Chart]:
    for title, keys in _BY_STEP.items():
        series = {name: {r["step"]: r[key] for r in steps if r.get(key) is not None} for name, key in keys.items()}
        if lines := [Line(name, list(values), list(values.values())) for name, values in series.items() if values]:
            yield Chart(title, "step", lines)
