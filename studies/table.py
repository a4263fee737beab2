"""The table of docs/choosing.md, in Markdown, from the summaries that `rollwise compare` wrote.

python studies/table.py
"""

import json
from pathlib import Path

import numpy as np

SUMMARIES = {
    "addition": "addition/summary.json",
    "chains": "chains/summary.json",
    "sorting": "sorting/summary.json",
    "calculator": "calculator/summary.json",
}
ARMS = {
    "grpo": "GRPO",
    "grpo-4-passes": "GRPO, four passes",
    "repo": "RePO",
    "eframe": "EFRame",
    "graphpo": "GraphPO",
    "auto": "`auto`",
    "auto-short": "`auto`, short",
    "review-only": "review alone, short",
    "adaptive-only": "adaptive groups alone, short",
}
# The others have no short arm, or were evaluated too seldom to read an accuracy off the curve.
WITH_SHORT_BASELINE = ("addition", "chains", "sorting")


def start(summary):
    return f"{100 * summary['start']['greedy']:.1f} ({100 * summary['start']['pass_at_k']:.0f})"


def result(summary, name):
    """Greedy accuracy and pass@k. The accuracy is marked where its paired difference from the baseline excludes 0."""
    if name not in summary["arms"]:
        return ""
    arm = summary["arms"][name]
    accuracy = f"{100 * arm['greedy'][0]:.1f}"
    if name != summary["baseline"]:
        _, low, high = arm["greedy_difference"]
        if low > 0:
            accuracy = f"**{accuracy}**"
        elif high < 0:
            accuracy = f"*{accuracy}*"
    return f"{accuracy} ({100 * arm['pass_at_k'][0]:.0f})"


def short_baseline(summary):
    """The baseline's mean curve at the short arms' budget."""
    curve = summary["arms"][summary["baseline"]]["curves"]["tokens"]
    budget = summary["arms"]["auto-short"]["share"] * summary["budget"]["amount"]
    return f"{100 * np.interp(budget, curve['cost'], curve['accuracy']):.1f}"


def saving(summary):
    arms = summary["arms"]
    arm = arms["auto"] if "auto" in arms else arms["auto-short"]
    if arm["token_saving"] is None:
        return "not reached"
    mean, low, high = arm["token_saving"]
    return f"{mean:.1f} ({low:.1f} to {high:.1f})"


def line(label, cells):
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in [label, *cells])


def table():
    by_task = {task: json.loads((Path(__file__).parent / path).read_bytes()) for task, path in SUMMARIES.items()}
    summaries = by_task.values()
    short = [short_baseline(summary) if task in WITH_SHORT_BASELINE else "" for task, summary in by_task.items()]
    lines = [
        line("", [f"`{task}`" for task in by_task]),
        "|---" * (len(by_task) + 1) + "|",
        line("generated tokens", [f"{summary['budget']['amount']:,}" for summary in summaries]),
        line("the start", map(start, summaries)),
        *(line(label, [result(summary, name) for summary in summaries]) for name, label in ARMS.items()),
        line("GRPO, short", short),
        line("`auto`'s saving in tokens", map(saving, summaries)),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
