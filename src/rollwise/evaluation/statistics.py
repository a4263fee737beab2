"""Accuracy and its uncertainty. The unit is the problem: samples of one problem are not independent."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import scipy.stats

LEAST_JUDGED = 0.9  # of the answers. Failures favour some, such as long ones, so the rest is no random sample.


@dataclass(frozen=True, slots=True)
class Sample:
    reward: float | None
    correct: bool
    extracted: str | None
    length: int
    truncated: bool
    failed: bool
    calls: int | None = None
    abstained: bool = False
    """Whether every reward that could call it correct gave None."""

    @property
    def left_out(self) -> bool:
        """Whether a failure left it unjudged, so that it is neither right nor wrong."""
        return self.failed and self.reward is None


Outcomes = Sequence[Sequence[Sample]]  # for each problem, its samples


def is_judged(outcomes: Outcomes) -> bool:
    """Whether few enough answers were left out for the others to give an accuracy."""
    return fmean(not sample.left_out for problem in outcomes for sample in problem) >= LEAST_JUDGED


def summarise(outcomes: Outcomes, units: Sequence[Any]) -> dict[str, Any]:
    """Problems with the same unit are copies of one, and count once in the interval."""
    samples = [sample for problem in outcomes for sample in problem]
    k = len(outcomes[0])
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    judged = _judged(outcomes)
    accuracy = fmean(shares(outcomes))
    low, high = interval(accuracy, _by_unit(shares(outcomes), [units[index] for index in judged]))
    summary = {"accuracy": accuracy, "low": low, "high": high, "problems": len(judged), "samples": k}
    if k > 1:
        counts = [(len(problem), sum(sample.correct for sample in problem)) for problem in judged.values()]
        for j in sorted({2**power for power in range(k.bit_length())} | {k}):
            summary[f"pass@{j}"] = fmean(pass_at(min(j, n), n, correct) for n, correct in counts)
        if any(sample.extracted for sample in samples):
            summary["majority"] = fmean(map(majority, judged.values()))
    if samples[0].calls is not None:
        summary["calls"] = fmean(sample.calls or 0 for sample in samples)
    return summary | {
        "reward": fmean(rewards) if rewards else None,
        "mean_length": fmean(sample.length for sample in samples),
        "truncated": fmean(sample.truncated for sample in samples),
        "unscored": len(samples) - len(rewards),
        "verifier_failures": sum(sample.failed for sample in samples),
        "left_out": sum(sample.left_out for sample in samples),
    }


def shares(outcomes: Outcomes) -> list[float]:
    """For each problem that has a judged sample, the share of those that are right."""
    return [fmean(sample.correct for sample in problem) for problem in _judged(outcomes).values()]


def _judged(outcomes: Outcomes) -> dict[int, Sequence[Sample]]:
    """By problem, the samples that were not left out."""
    kept = ([sample for sample in problem if not sample.left_out] for problem in outcomes)
    return {index: problem for index, problem in enumerate(kept) if problem}


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(samples: Sequence[Sample]) -> float:
    """How often the most frequent answer is right. A tie counts as a draw by lot."""
    votes = Counter(sample.extracted for sample in samples if sample.extracted)
    most = max(votes.values(), default=0)
    return fmean([s.correct for s in samples if s.extracted and votes[s.extracted] == most] or [0])


def interval(mean: float, values: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval, at the sample size that the values' own variance implies.

    For values of 0 and 1 that is the usual interval. It keeps a width when all are 0, unlike a normal one.
    """
    count = len(values)
    spread = float(np.var(values))
    widest = fmean(values) * (1 - fmean(values))
    # One more value of the greatest variance keeps a few that happen to agree from claiming certainty.
    n = count * (count + 1) * widest / (count * spread + widest) if widest else count
    z2 = 1.959964**2
    centre = mean + z2 / (2 * n)
    half = math.sqrt(z2 * (mean * (1 - mean) + z2 / (4 * n)) / n)
    return max((centre - half) / (1 + z2 / n), 0), min((centre + half) / (1 + z2 / n), 1)


def paired(first: Outcomes, second: Outcomes, units: Sequence[Any]) -> dict[str, Any]:
    """The first model's accuracy less the second's, with a 95% t interval over paired problems."""
    ours, theirs = (dict(zip(_judged(each), shares(each), strict=True)) for each in (first, second))
    both = [index for index in ours if index in theirs]
    return _difference([ours[index] - theirs[index] for index in both], [units[index] for index in both], 1)


def mean_reward(outcomes: Outcomes) -> float:
    return fmean(_rewards(outcomes))


def paired_rewards(first: Outcomes, second: Outcomes, units: Sequence[Any]) -> dict[str, Any]:
    """As `paired`, for the mean reward. Every problem has a sample with one."""
    ours = _rewards(first)
    theirs = _rewards(second)
    differences = [own - other for own, other in zip(ours, theirs, strict=True)]
    return _difference(differences, units, float(np.ptp(ours + theirs)))


def _rewards(outcomes: Outcomes) -> list[float]:
    return [fmean(sample.reward for sample in problem if sample.reward is not None) for problem in outcomes]


def _difference(differences: Sequence[float], units: Sequence[Any], widest: float) -> dict[str, Any]:
    """No difference can be larger than `widest`."""
    values = _by_unit(differences, units)
    mean = fmean(differences)
    n = len(values)
    error = float(scipy.stats.t.ppf(0.975, n - 1) * scipy.stats.sem(values)) if n > 1 else 2 * widest
    if np.ptp(values) < 1e-12:  # all agree, so there is no spread to go by: bound the share that would not
        error = (widest + abs(mean)) * (1 - 0.025 ** (1 / n))
    low = max(mean - error, -widest)
    high = min(mean + error, widest)
    return {"difference": mean, "low": low, "high": high, "within_noise": low <= 0 <= high}


def _by_unit(values: Sequence[float], units: Sequence[Any]) -> list[float]:
    groups: dict[Any, list[float]] = {}
    for value, unit in zip(values, units, strict=True):
        groups.setdefault(unit, []).append(value)
    return [fmean(group) for group in groups.values()]
