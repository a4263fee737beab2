"""How far a run has got, and how far it is to go."""

import math
from dataclasses import dataclass, field

from rollwise.config.config import Config
from rollwise.ledger import Ledger, compute, generated
from rollwise.rollout.curriculum import Order


@dataclass
class Progress:
    step: int = 0
    drawn: int = 0
    """Problems drawn so far, which is the whole position in the data."""
    seconds: float = 0
    evaluated: int | None = None
    """The step of the latest evaluation."""
    evaluated_share: float = 0
    """The share of the run that was done then."""
    best_step: int | None = None
    best_accuracy: float = -1
    best_by_metric: int | None = None
    """The best step by `metric_for_best_model`."""
    former_bests: list[int] = field(default_factory=list)
    """Steps that were the best by a measure that the run has left since. Their checkpoints stay."""
    stopped: bool = False
    """Whether a callback has ended the run."""

    @property
    def bests(self) -> set[int]:
        """The steps whose checkpoints are never deleted."""
        return {step for step in (self.best_step, self.best_by_metric, *self.former_bests) if step is not None}


@dataclass(frozen=True)
class Budget:
    steps: float
    draws: float
    tokens: float
    compute: float
    seconds: float

    @classmethod
    def of(cls, config: Config, order: Order) -> "Budget":
        stop = config.stop
        draws = stop.epochs and math.ceil(stop.epochs * order.size)
        limits = [config.steps, draws, stop.tokens, stop.compute, stop.minutes and 60 * stop.minutes]
        if not any(limits):
            limits[1] = order.sweep
        return cls(*(limit or math.inf for limit in limits))

    def spent(self, progress: Progress, ledger: Ledger) -> float:
        """The share of the run that is done, by whichever rule is nearest to ending it."""
        totals = ledger.totals()
        used = (progress.step, progress.drawn, generated(totals), compute(totals), progress.seconds)
        limits = (self.steps, self.draws, self.tokens, self.compute, self.seconds)
        return max(amount / limit for amount, limit in zip(used, limits, strict=True))

    def most_steps(self, prompts: int) -> int | None:
        steps = min(self.steps, self.draws / prompts)
        return math.ceil(steps) if math.isfinite(steps) else None
