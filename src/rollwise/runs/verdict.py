"""What a run's controls show, in a word, in sentences and as a table. All of it follows from `controls.json`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from rollwise.tables import table_lines

Verdict = Literal["learned", "format", "surer", "unclear", "worse", "nothing"]
Findings = Mapping[str, Any]

HEADLINES: dict[Verdict, str] = {
    "learned": "The model learned.",
    "format": "The gain is mostly format.",
    "surer": "The model only became surer.",
    "unclear": "These problems are too few to tell learning from format.",
    "worse": "The model got worse.",
    "nothing": "The model shows no gain.",
}


def decide(findings: Findings) -> Verdict:
    """`gain` is over the best control, `change` is since before training, and both are greedy."""
    gain = findings["gain"]
    change = findings["change"]
    sampled = findings["sampled"]
    if gain["low"] > 0:
        return "learned"
    if change["low"] > 0:
        return "format" if gain["difference"] <= change["difference"] / 2 else "unclear"
    if change["high"] < 0:
        return "worse"
    if sampled and sampled["accuracy"]["low"] > 0:
        return "surer"
    return "nothing"


def label(findings: Findings, name: str) -> str:
    """The name of a row of the table."""
    limit = f"{findings['greedy'][name]['max_tokens']:,} tokens"
    count = len(findings["examples"])
    shown = f"{count} example{'s' * (count != 1)}, " if name == "examples" else ""
    return f"{'trained' if name == 'after' else 'untrained'}, {shown}{limit}"


def table(findings: Findings) -> list[str]:
    rows = [[f"Greedy, on {findings['problems']:,} held-out problems", "accuracy", "cut off"]]
    for name, row in findings["greedy"].items():
        mark = "best control" if name == findings["best"] else ""
        rows.append([f"  {label(findings, name)}", f"{row['accuracy']:.1%}", f"{row['truncated']:.0%}", mark])
    return table_lines(rows, align="right")


def explanation(findings: Findings) -> Iterator[str]:
    greedy = findings["greedy"]
    before, control, after = (greedy[name]["accuracy"] for name in ("before", findings["best"], "after"))
    yield (
        f"Greedy accuracy went from {before:.1%} to {after:.1%}. The untrained model at its best gets {control:.1%}, "
        f"so the gain over that control is {_points(findings['gain'])}."
    )
    if before < control and before < after:
        yield (
            f"{100 * (min(control, after) - before):.1f} of the {100 * (after - before):.1f} points are format: "
            f"the untrained model gets them too {_HELP[findings['best']]}."
        )
    if sampled := findings["sampled"]:
        yield from _sampling(sampled, findings["verdict"])
    yield from findings["notes"]


_HELP = {"room": "with room to finish", "examples": "with examples in its prompt"}


def _sampling(sampled: Findings, verdict: Verdict) -> Iterator[str]:
    k = sampled["k"]
    one = sampled["accuracy"]
    some = sampled["pass_at_k"]
    rises = f"pass@1 goes from {one['before']:.1%} to {one['after']:.1%}"
    if k > 1:
        rises += f" and pass@{k} from {some['before']:.1%} to {some['after']:.1%}"
    temperature = sampled["temperature"]
    yield f"At temperature {temperature:g}, from the best control to the trained model, {rises}: {_points(some)}."
    if verdict == "surer":
        yield "Its samples are right more often, but its best guess is no better."
    if verdict == "learned" and some["low"] <= 0 and k > 1:
        yield f"So its best guess is right more often, but it is not shown to solve more problems in {k} tries."


def _points(comparison: Findings) -> str:
    difference, low, high = (100 * comparison[key] for key in ("difference", "low", "high"))
    return f"{difference:+.1f} points (95%, paired: {low:+.1f} to {high:+.1f})"
