"""The report of one run, from its folder alone. The run may still be going, and its files may be huge."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from rollwise.algorithms.eframe import CATEGORIES
from rollwise.algorithms.registry import METHODS
from rollwise.config.config import Config
from rollwise.data.messages import prompt_text
from rollwise.errors import RollwiseError
from rollwise.ledger import merged_share, spending
from rollwise.runs.controls import HEADLINES, explanation, label, read_findings
from rollwise.runs.folder import RunFolder, held_out_curve
from rollwise.runs.inspection.findings import inspect_run
from rollwise.runs.report.charts import COST_LABELS, Chart, Line
from rollwise.runs.report.graph import lay_out
from rollwise.runs.report.page import write_page
from rollwise.storage.files import Journal
from rollwise.storage.rows import Rows, is_training

_MOST_SAMPLES = 400
_GRAPHS_SEARCHED = 100
_EACH_REWARD = "Each reward"
_SHARES = ("Share cut off", "Share of prompts with signal", "Share of nodes that merge")
_BY_STEP = {
    "Reward": {"reward": "reward"},
    _EACH_REWARD: {},
    "Loss": {},
    "KL divergence to the teacher": {"nats a token": "distill/kl"},
    "Share of prompts with signal": {"with replay": "effective/prompts", "fresh": "effective/prompts_fresh"},
    "Answer length": {"tokens": "completions/mean_length"},
    "Share cut off": {"answers that reached the length limit": "completions/clipped_ratio"},
    "Entropy": {"nats a token": "entropy"},
    "Gradient norm": {"before clipping": "grad_norm"},
    "Samples by category": {name.replace("_", " "): f"samples/{name}" for name in CATEGORIES},
    "Age of replayed tokens": {"updates": "replay/age"},
    "Replayed tokens": {"mean ratio": "replay/ratio", "clipped share": "replay/clipped"},
    "Share of nodes that merge": {"merge rate": "graph/merge_rate"},
}
_PLACES = {key: (title, name) for title, keys in _BY_STEP.items() for name, key in keys.items()}
_SUPERVISED_PLACES = _PLACES | {"loss": ("Loss", "nats a token")}  # on sampled answers, the loss says nothing


class _Steps:
    """What the page shows of the training lines, kept as columns of numbers while the lines pass by."""

    def __init__(self) -> None:
        self.last: Mapping[str, Any] | None = None
        self.seconds = 0.0
        self._series: dict[str, dict[str, tuple[array[float], array[float]]]] = defaultdict(dict)

    def noting(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        for row in rows:
            if is_training(row):
                self._note(row)
            yield row

    def charts(self) -> Iterator[Chart]:
        for title in _BY_STEP:
            if lines := [Line(name, *series) for name, series in self._series[title].items()]:
                yield Chart(title, "step", lines, percent=title in _SHARES)

    def _note(self, row: Mapping[str, Any]) -> None:
        self.last = row
        self.seconds += row["step_time"]
        places = _PLACES if row["tokens/generated"] else _SUPERVISED_PLACES
        for key, value in row.items():
            if value is not None and (place := places.get(key) or _place_of_reward(key)):
                title, name = place
                steps, values = self._series[title].setdefault(name, (array("d"), array("d")))
                steps.append(row["step"])
                values.append(value)


def _place_of_reward(key: str) -> tuple[str, str] | None:
    if key.startswith("rewards/") and key.endswith("/mean"):
        return _EACH_REWARD, key.removeprefix("rewards/").removesuffix("/mean")
    if key.startswith("mixture/") and key.endswith("/reward"):
        return "Reward", key.split("/")[1]
    return None


def write_run_report(folder: RunFolder) -> Path:
    config = folder.stored_record()["config"]
    steps = _Steps()
    curve = held_out_curve(steps.noting(folder.metrics))
    if (last := steps.last) is None:
        raise RollwiseError(f"{folder.path} has not finished a step, so there is nothing to report.")
    findings = read_findings(folder)
    graph = _latest_graph(folder.graphs)
    method = config["method"] if config["method"] in METHODS else "grpo"  # a report runs no code of the user's
    defaults = Config.build({"model": config["model"], "data": config["data"] or "none", "method": method}).plain()
    return write_page(
        folder.path,
        "run.html",
        config=config,
        settings={key: value for key, value in config.items() if value != defaults.get(key) and key != "out"},
        last=last,
        seconds=steps.seconds,
        curve=curve,
        controls=findings and _in_words(findings),
        inspection=inspect_run(folder),
        accuracy_charts=list(_accuracy_charts(curve, findings, greedy=not config["eval.temperature"])),
        charts=[*_accuracy_by_set(curve, config), *steps.charts()],
        tokens=spending(last),
        merged=merged_share(last),
        stages={key.removeprefix("seconds/"): value for key, value in last.items() if key.startswith("seconds/")},
        samples=[row | {"prompt": prompt_text(row["prompt"])} for row in _evenly_spread(folder.samples)],
        graph=graph and graph | lay_out(graph["edges"]),
    )


def _in_words(findings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "headline": HEADLINES[findings["verdict"]],
        "sentences": list(explanation(findings)),
        "rows": [
            row | {"label": label(findings, name), "best": name == findings["best"]}
            for name, row in findings["greedy"].items()
        ],
        "examples": [each | {"prompt": prompt_text(each["prompt"])} for each in findings["examples"]],
    }


def _accuracy_charts(curve: Rows, findings: Mapping[str, Any] | None, greedy: bool) -> Iterator[Chart]:
    if not curve:
        return
    accuracy, low, high = ([point[key] for point in curve] for key in ("accuracy", "low", "high"))
    control = findings["greedy"][findings["best"]]["accuracy"] if findings and greedy else None
    for cost, across in COST_LABELS.items():
        line = Line("with its 95% interval", [point[cost] for point in curve], accuracy, (low, high))
        yield Chart("Held-out accuracy", across, [line], percent=True, level=control, level_name="the best control")


def _accuracy_by_set(curve: Rows, config: Mapping[str, Any]) -> Iterator[Chart]:
    names = config["eval.data"] if isinstance(config["eval.data"], dict) else config["mixture"]
    lines = [
        Line(name, [point["step"] for point in points], [point[f"{name}/accuracy"] for point in points])
        for name in names
        if (points := [point for point in curve if f"{name}/accuracy" in point])
    ]
    if lines:
        yield Chart("Held-out accuracy of each set", "step", lines, percent=True)


def _evenly_spread(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """In one pass: whenever there are too many, every other one goes."""
    kept: list[dict[str, Any]] = []
    stride = 1
    for index, row in enumerate(rows):
        if index % stride == 0:
            kept.append(row)
        if len(kept) > _MOST_SAMPLES:
            kept = kept[::2]
            stride *= 2
    return kept


def _latest_graph(graphs: Journal) -> dict[str, Any] | None:
    """Of the last ones, the latest that has any advantage."""
    recent = islice(graphs.backwards(), _GRAPHS_SEARCHED)
    telling = (graph for graph in recent if any(edge["advantage"] for edge in graph["edges"]))
    return next(telling, None) or next(graphs.backwards(), None)
