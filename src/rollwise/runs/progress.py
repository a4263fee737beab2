"""How far a run has got, and how far it is to go."""

import math
from dataclasses import dataclass

from rollwise.config import Config
from rollwise.ledger import Ledger
from rollwise.tasks.order import Order


@dataclass
class Progress:
    step: int = 0
    drawn: int = 0
    """Problems drawn so far, which is the whole position in the data."""
    seconds: float = 0
    evaluated: int | None = None
    """The step of the latest evaluation."""
    best_step: int | None = None
    best_accuracy: float = -1


@dataclass(frozen=True)
class Budget:
    steps: float
    draws: float
    tokens: float
    seconds: float

    @classmethod
    def of(cls, config: Config, order: Order) -> "Budget":
        stop = config.stop
        limits = [config.steps, stop.epochs and math.ceil(stop.epochs * order.size), stop.tokens, stop.minutes]
        steps, draws, tokens, minutes = (limit or math.inf for limit in limits)
        return cls(steps, draws if any(limits) else order.sweep, tokens, 60 * minutes)

    def spent(self, progress: Progress, ledger: Ledger) -> float:
        """The share of the run that is done, by whichever rule is nearest to ending it."""
        tokens = ledger["tokens/generated"] + ledger["tokens/summary"]
        used = (progress.step, progress.drawn, tokens, progress.seconds)
        limits = (self.steps, self.draws, self.tokens, self.seconds)
        return max(amount / limit for amount, limit in zip(used, limits, strict=True))

    def most_steps(self, prompts: int) -> int | None:
        steps = min(self.steps, self.draws / prompts)
        return math.ceil(steps) if math.isfinite(steps) else None
