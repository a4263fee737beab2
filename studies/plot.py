"""The docs' plots: of studies' summaries side by side, or of runs that have their controls.

python studies/plot.py docs/pretrained.svg studies/{digits,reversal,checksums}/summary.json
python studies/plot.py docs/mawps.svg runs/mawps-1 runs/mawps-2 runs/mawps-3
"""

import json
import sys
from pathlib import Path
from statistics import fmean

import matplotlib as mpl
from matplotlib.figure import Figure

from rollwise.runs.folder import RunFolder, held_out_curve
from rollwise.runs.report.charts import Chart, Line
from rollwise.study.report import curve_line

ARMS = ("grpo", "auto", "grpo-4-passes", "grpo-2-passes")


def of_study(path):
    arms = json.loads(path.read_bytes())["arms"]
    lines = [curve_line(arm, **arms[arm]["curves"]["tokens"]) for arm in ARMS if arm in arms]
    return Chart(f"greedy accuracy on {path.parent.name}", "generated tokens", lines, percent=True)


def of_runs(folders):
    lines = []
    controls = []
    for folder in folders:
        curve = held_out_curve(RunFolder(folder).metrics)
        seed = json.loads((folder / "run.json").read_bytes())["config"]["seed"]
        lines.append(Line(f"seed {seed}", [point["step"] for point in curve], [point["accuracy"] for point in curve]))
        findings = json.loads((folder / "controls.json").read_bytes())
        controls.append(findings["greedy"][findings["best"]]["accuracy"])
    return Chart("greedy accuracy, held out", "step", lines, True, fmean(controls), "the untrained model at its best")


def save(charts, path):
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rollwise", "font.size": 9}):
        figure = Figure(figsize=(3.2 * (len(charts) + 1), 3), layout="constrained")
        for place, chart in enumerate(charts, 1):
            axes = figure.add_subplot(1, len(charts), place, ylabel=chart.title)
            chart.draw(axes)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False, loc="best")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    out, *sources = map(Path, sys.argv[1:])
    save([of_study(path) for path in sources] if sources[0].suffix == ".json" else [of_runs(sources)], out)
