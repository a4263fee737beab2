"""A study's summary in words: what differs, and which arm to use. Early summaries lack `start` and `greedy`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Summary = Mapping[str, Any]
Arm = Mapping[str, Any]


def findings(summary: Summary) -> Iterator[str]:
    base = summary["baseline"]
    arms = summary["arms"]
    target = summary["target"]
    if len(arms[base]["seeds"]) == 1:
        yield "With one seed there are no intervals, and no difference can be told from noise."
    if short := [f"{name} {arm['share']:.0%}" for name, arm in arms.items() if arm.get("share", 1) < 1]:
        yield f"Some arms end early, with a share of the budget: {', '.join(short)}."
    for name in (name for name, arm in arms.items() if arm.get("never_replayed")):
        yield f"{name} never replayed within the budget, so it says nothing about replay."
    by_verdict: dict[str, list[str]] = {}
    for name, arm in arms.items():
        if name != base:
            by_verdict.setdefault(verdict(summary, name), []).append(f"{name} ({100 * arm['difference'][0]:+.1f})")
    for words, listed in sorted(by_verdict.items()):
        yield f"Against {base}, in points of accuracy, {words}: {', '.join(listed)}."
    if arms[base]["token_saving"]:
        yield f"The target is {target['accuracy']:.1%}, which is {target['share']:.0%} of the gain that {base} makes."
    else:
        yield f"{base} gains nothing within the budget, so there is no target to reach and no saving."
    yield f"Recommendation: {' '.join(_recommendation(summary))}"


def verdict(summary: Summary, name: str) -> str:
    """An arm's verdict, with the reason where its own interval seems to say otherwise."""
    arm = summary["arms"][name]
    if arm["verdict"] != "within noise" or not _side(arm["difference"]):
        return str(arm["verdict"])
    _, low, high = arm["difference"]
    if high - low < 1e-9:
        return "within noise only since so few seeds can agree exactly by luck"
    count = len(summary["arms"]) - 1
    return f"within noise only by the correction for {count} arms, since its own interval excludes 0"


def _recommendation(summary: Summary) -> Iterator[str]:
    base = summary["baseline"]
    arms = summary["arms"]
    chosen = summary.get("default", base)
    if len(arms[base]["seeds"]) == 1:
        yield "run at least three seeds before you choose."
        return
    if len(arms) == 1:
        yield f"there is nothing to compare {base} with. Add an arm."
    elif chosen != base:
        yield f"use {chosen}. It ends {100 * arms[chosen]['difference'][0]:.1f} points above {base}."
        yield from _costs(chosen, arms[chosen])
    else:
        tested = {name: arm for name, arm in arms.items() if not arm.get("never_replayed")}
        other = "other " if any(arm["verdict"] == "better" for arm in arms.values()) else ""
        yield f"keep {base}, since no {other}arm ends above it beyond noise."
        yield from _what_may_yet_pay(tested)
    yield from _doubts(summary, chosen)


def _what_may_yet_pay(arms: Mapping[str, Arm]) -> Iterator[str]:
    level = {name: arm for name, arm in arms.items() if arm["verdict"] == "within noise"}
    if ahead := [name for name, arm in level.items() if _side(arm["difference"]) > 0]:
        yield f"To settle {' and '.join(ahead)}, run other seeds with --arms {','.join(ahead)}."
    if sooner := [name for name, arm in level.items() if _side(arm["token_saving"], 1) > 0]:
        soonest = max(sooner, key=lambda name: level[name]["token_saving"][0])
        yield f"For a shorter run, consider {soonest}."
        yield from _costs(soonest, level[soonest])


def _costs(name: str, arm: Arm) -> Iterator[str]:
    if arm["token_saving"] and arm["time_saving"]:
        tokens = 1 / arm["token_saving"][0]
        time = 1 / arm["time_saving"][0]
        yield f"To reach the target, {name} takes {tokens:.0%} of the baseline's tokens and {time:.0%} of its time."


def _doubts(summary: Summary, name: str) -> Iterator[str]:
    """Signs that a gain is only a sharper policy."""
    if "greedy" not in (summary.get("start") or {}):
        return
    arm = summary["arms"][name]
    k = summary["k"]
    if _side(arm.get("greedy"), summary["start"]["greedy"]) <= 0:
        yield f"But the greedy accuracy of {name} is not clearly above the start's, so it may have learned nothing new."
    elif arm.get("greedy_difference") and _side(arm["greedy_difference"]) <= 0:
        yield "But its greedy accuracy is not clearly above the baseline's, so its lead may be only a sharper policy."
    if _side(arm.get("pass_at_k_difference")) < 0:
        yield f"It gives up {-100 * arm['pass_at_k_difference'][0]:.1f} points of pass@{k} against the baseline."


def _side(estimate: Sequence[Any] | None, level: float = 0) -> int:
    """1 if the whole interval is above the level, -1 if it is below, and else 0."""
    if not estimate or estimate[1] is None:
        return 0
    return int(estimate[1] > level + 1e-9) - int(estimate[2] < level - 1e-9)
