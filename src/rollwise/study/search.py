"""The search for each arm's learning rate, on the validation half of the held-out problems."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from rollwise.study.reuse import Reuse
from rollwise.study.runner import Run, run_all
from rollwise.study.settings import Study
from rollwise.study.summary import Outcome

log = logging.getLogger(__name__)

Scores = dict[float, float]  # final accuracy by learning rate


class Search:
    def __init__(self, study: Study, folder: Path) -> None:
        self._study = study
        self._folder = folder
        self._rates = {arm: sorted(set(study.learning_rates)) for arm in study.arms if study.is_searched(arm)}

    @property
    def runs(self) -> list[Run]:
        return [run for arm in self._rates for run in self.runs_of(arm)]

    def runs_of(self, arm: str) -> list[Run]:
        return [run for lr in self._rates.get(arm, []) for run in self._trials(arm, lr)]

    def finish(self, slots: Sequence[Sequence[str]], reuse: Reuse) -> dict[str, Scores]:
        for widenings_left in range(self._study.search_beyond, -1, -1):
            reuse.check(self.runs)
            run_all(self.runs, slots)
            scores = {arm: {lr: self._score(arm, lr) for lr in rates} for arm, rates in self._rates.items()}
            widened = {arm: _widened(by_rate) for arm, by_rate in scores.items()} if widenings_left else self._rates
            if widened == self._rates:
                break
            self._rates = widened
        for arm, by_rate in scores.items():
            tried = ", ".join(f"{accuracy:.1%} at {lr:g}" for lr, accuracy in by_rate.items())
            print(f"{arm}: lr {best(by_rate):g}. Validation accuracy: {tried}.", flush=True)
            if len(by_rate) > 1 and best(by_rate) in (min(by_rate), max(by_rate)):
                log.warning("The best rate for %s is at the end of those tried, so a better one may lie beyond.", arm)
        return scores

    def _trials(self, arm: str, lr: float) -> list[Run]:
        return [
            Run(self._study.config(arm, seed, lr, searching=True), self._folder / arm / f"lr-{lr:g}-seed-{seed}")
            for seed in self._study.search_seeds
        ]

    def _score(self, arm: str, lr: float) -> float:
        return fmean(Outcome.of(run).curve["accuracy"][-1] for run in self._trials(arm, lr))


def best(scores: Mapping[float, float]) -> float:
    return max(sorted(scores), key=scores.__getitem__)


def _widened(scores: Scores) -> list[float]:
    """The rates tried. If the best is the lowest or the highest, add the next one in geometric progression."""
    rates = sorted(scores)
    ends = ((rates[0], rates[1]), (rates[-1], rates[-2]))
    return sorted(rates + [float(f"{end * end / inner:.3g}") for end, inner in ends if end == best(scores)])
