"""`controls.json`, which holds what a run's controls found, and that in a word, in sentences and as a table."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from rollwise.runs.folder import RunFolder
from rollwise.storage.records import DamagedError, read_record
from rollwise.tables import table_lines

log = logging.getLogger(__name__)

FORMAT = 1

Verdict = Literal["learned", "rewarded", "format", "surer", "unclear", "worse", "nothing"]
Findings = Mapping[str, Any]

HEADLINES: dict[Verdict, str] = {
    "learned": "The model learned.",
    "rewarded": "The model earns more reward.",
    "format": "The gain is mostly format.",
    "surer": "The model only became surer.",
    "unclear": "These problems are too few to tell learning from format.",
    "worse": "The model got worse.",
    "nothing": "The model shows no gain.",
}
_HELP = {"room": "with room to finish", "examples": "with examples in its prompt"}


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


class _Reward(pydantic.BaseModel):
    before: float
    control: float
    after: float
    gain: _Difference
    change: _Difference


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
    reward: _Reward | None = None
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


def decide(findings: Findings) -> Verdict:
    """By greedy accuracy; and where that has not moved, as on a task without right answers, by the mean reward."""
    if verdict := _by_intervals(findings, "learned"):
        return verdict
    if findings.get("reward") and (verdict := _by_intervals(findings["reward"], "rewarded")):
        return verdict
    sampled = findings["sampled"]
    return "surer" if sampled and sampled["accuracy"]["low"] > 0 else "nothing"


def _by_intervals(figures: Findings, success: Verdict) -> Verdict | None:
    """`gain` is over the best control, and `change` is since before training."""
    gain = figures["gain"]
    change = figures["change"]
    if gain["low"] > 0:
        return success
    if change["low"] > 0:
        return "format" if gain["difference"] <= change["difference"] / 2 else "unclear"
    return "worse" if change["high"] < 0 else None


def label(findings: Findings, name: str) -> str:
    """The name of a row of the table."""
    limit = f"{findings['greedy'][name]['max_tokens']:,} tokens"
    count = len(findings["examples"])
    examples = "1 example" if count == 1 else f"{count} examples"
    shown = f"{examples}, " if name == "examples" else ""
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
    if reward := findings.get("reward"):
        difference, low, high = (reward["gain"][key] for key in ("difference", "low", "high"))
        yield (
            f"The mean reward went from {reward['before']:.3g} to {reward['after']:.3g}. The untrained model at its "
            f"best gets {reward['control']:.3g}, so the gain is {difference:+.3g} "
            f"(95%, paired: {low:+.3g} to {high:+.3g})."
        )
    if findings["verdict"] == "rewarded":
        yield "It is not shown to be right more often. If the task has right answers, check what the reward pays for."
    if sampled := findings["sampled"]:
        yield from _sampling(sampled, findings["verdict"])
    yield from findings["notes"]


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
