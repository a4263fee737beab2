"""From a study's finished runs to `summary.json`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np
import pydantic

from rollwise.errors import RollwiseError
from rollwise.ledger import spending
from rollwise.runs.folder import RunFolder, held_out_curve, training_rows
from rollwise.study.decodings import Decodings, stored_decodings
from rollwise.study.runner import Run
from rollwise.study.settings import Study
from rollwise.study.statistics import Curves, Estimate, Floats, beyond_noise, cost_to_target, estimate, margin

FORMAT = 1
COSTS = {"token": "tokens", "time": "seconds"}
_CURVE_POINTS = 21
_DECODINGS = ("greedy", "pass_at_k")


class _StoredCurve(pydantic.BaseModel, extra="forbid"):
    cost: list[float]
    accuracy: list[float]
    margin: list[float]


class _StoredArm(pydantic.BaseModel):
    seeds: list[int]
    lr: float | None
    share: float = 1
    verdict: str
    accuracy: Estimate
    difference: Estimate | None
    greedy: Estimate | None = None
    greedy_difference: Estimate | None = None
    pass_at_k: Estimate | None = None
    pass_at_k_difference: Estimate | None = None
    length: Estimate
    entropy: Estimate
    token_saving: Estimate | None
    time_saving: Estimate | None
    tokens: dict[str, float]
    curves: dict[str, _StoredCurve]


class StoredSummary(pydantic.BaseModel):
    """What the report relies on in `summary.json`."""

    baseline: str
    budget: dict[str, float | str]
    target: dict[str, float]
    k: int
    start: dict[str, float] | None = None
    arms: dict[str, _StoredArm]

    @pydantic.model_validator(mode="after")
    def _check_keys(self) -> Self:
        missing = [self.baseline] if self.baseline not in self.arms else []
        missing += [key for key in ("unit", "amount") if key not in self.budget]
        missing += [key for key in ("share", "accuracy") if key not in self.target]
        missing += [cost for arm in self.arms.values() for cost in COSTS.values() if cost not in arm.curves]
        missing += ["accuracy"] if self.start is not None and "accuracy" not in self.start else []
        if missing:
            raise ValueError(f"'{missing[0]}' is missing")
        return self


@dataclass(frozen=True)
class Outcome:
    """One run, up to the budget. Its last step overshoots, so the last point is interpolated back."""

    curve: dict[str, Floats]
    entropy: float
    tokens: Mapping[str, float]

    @classmethod
    def of(cls, run: Run) -> "Outcome":
        rows = RunFolder(run.path).metrics.read()
        points = held_out_curve(rows)
        steps = training_rows(rows)
        evaluated = {point["step"] for point in points}
        if 0 not in evaluated:
            raise RollwiseError(
                f"The reward failed on the first evaluation of {run.path}. Move it away to run it again."
            )
        if steps[-1]["step"] not in evaluated:
            raise RollwiseError(
                f"The reward failed on the last evaluation of {run.path}. "
                f"Once it works, repeat that with: rollwise train {run.path / 'config.yaml'} --resume"
            )
        unit, amount = run.limit
        spent = np.array([point[unit] for point in points])
        kept = np.append(spent[spent < amount], amount)
        keys = ("accuracy", "mean_length", f"pass@{run.config.eval.samples}", *COSTS.values())
        curve = {key: np.interp(kept, spent, [p[key] for p in points]) for key in keys if key in points[0]}
        last_tenth = steps[-math.ceil(len(steps) / 10) :]
        return cls(curve, fmean(row["entropy"] for row in last_tenth), spending(steps[-1]))


def summarise(study: Study, runs: Mapping[str, Sequence[Run]], searches: Mapping[str, Any]) -> dict[str, Any]:
    outcomes = {arm: [Outcome.of(run) for run in per_seed] for arm, per_seed in runs.items()}
    base = study.baseline
    decodings = Decodings.of(runs[base][0].config)

    def last(arm: str, key: str) -> Floats:
        return np.array([outcome.curve[key][-1] for outcome in outcomes[arm]])

    def decoded(arm: str, name: str) -> Floats:
        if name in decodings.in_curve:
            return last(arm, decodings.in_curve[name])
        return np.array([stored_decodings(run)["final"][name] for run in runs[arm]])

    def curves(arm: str, cost: str) -> Curves:
        return Curves.of([(outcome.curve[cost], outcome.curve["accuracy"]) for outcome in outcomes[arm]])

    differences = {arm: last(arm, "accuracy") - last(base, "accuracy") for arm in runs if arm != base}
    verdicts = dict.fromkeys(differences, "within noise") | {base: "baseline"}
    verdicts |= {arm: "better" if differences[arm].mean() > 0 else "worse" for arm in beyond_noise(differences)}
    arms: dict[str, dict[str, Any]] = {}
    for arm, per_seed in outcomes.items():
        arms[arm] = {
            "seeds": study.seeds,
            "lr": runs[arm][0].config.lr,
            "share": study.shares.get(arm, 1),
            "search": searches.get(arm),
            "accuracy": _bounded_estimate(last(arm, "accuracy")),
            "accuracies": last(arm, "accuracy").tolist(),
            "difference": estimate(differences[arm]) if arm != base else None,
            "verdict": verdicts[arm],
            "length": estimate(last(arm, "mean_length")),
            "entropy": estimate([outcome.entropy for outcome in per_seed]),
            "tokens": {kind: fmean(outcome.tokens[kind] for outcome in per_seed) for kind in per_seed[0].tokens},
            "curves": {cost: _resampled(curves(arm, cost)) for cost in COSTS.values()},
        }
        config = runs[arm][0].config
        if (config.replay.enabled or config.rehearse.enabled) and not arms[arm]["tokens"]["trained, replayed"]:
            arms[arm]["never_replayed"] = True
        for name in _DECODINGS if study.both_decodings else decodings.in_curve:
            arms[arm][name] = _bounded_estimate(decoded(arm, name))
            arms[arm][f"{name}_difference"] = (
                estimate(decoded(arm, name) - decoded(base, name)) if arm != base else None
            )
        for name, cost in COSTS.items():
            pair = curves(arm, cost), curves(base, cost)
            arms[arm][f"{cost}_to_target"] = cost_to_target(*pair, study.target, as_saving=False)
            arms[arm][f"{name}_saving"] = cost_to_target(*pair, study.target, as_saving=True)

    columns = {"accuracy": "accuracy"} | decodings.in_curve
    start = {name: fmean(outcome.curve[key][0] for outcome in outcomes[base]) for name, key in columns.items()}
    winners = [arm for arm in arms if verdicts[arm] == "better" and "never_replayed" not in arms[arm]]
    return {
        "format": FORMAT,
        "baseline": base,
        "default": max(winners, key=lambda arm: arms[arm]["accuracy"][0], default=base),
        "budget": dict(zip(("unit", "amount"), study.budget.limit, strict=True)),
        "target": {"share": study.target, "accuracy": curves(base, "tokens").target(study.target)},
        "k": decodings.k,
        "start": start | stored_decodings(runs[base][0]).get("start", {}),
        "arms": arms,
    }


def _bounded_estimate(values: Floats) -> list[float | None]:
    """The mean and its interval, clipped to the range from 0 to 1."""
    return [None if value is None else min(max(value, 0), 1) for value in estimate(values)]


def _resampled(curves: Curves) -> dict[str, list[float]]:
    costs = np.linspace(0, curves.costs[-1], _CURVE_POINTS)
    values = np.array([np.interp(costs, curves.costs, row) for row in curves.accuracies])
    margins = margin(values) if len(values) > 1 else np.zeros_like(costs)
    columns = {"cost": costs, "accuracy": values.mean(0), "margin": margins}
    return {name: column.round(4).tolist() for name, column in columns.items()}
