"""How far a run has got, and how far it is to go."""

import math
from dataclasses import dataclass, field

from rollwise.algorithms.batch import Batch, has_signal
from rollwise.config.config import Config
from rollwise.learner.optimizer import lr_factor
from rollwise.learner.rate import AutoRate, Rate
from rollwise.ledger import Ledger, compute, generated
from rollwise.rollout.curriculum import Curriculum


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
    approved_step: int | None = None
    """While review is watched, the step that the run would go back to."""
    approved: dict[str, bool] = field(default_factory=dict)
    """Which of the problems that are kept aside were solved then."""
    review_ended: bool = False
    """Whether the watch has ended review and adaptive groups."""

    @property
    def bests(self) -> set[int]:
        """The steps whose checkpoints are never deleted."""
        steps = (self.best_step, self.best_by_metric, self.approved_step, *self.former_bests)
        return {step for step in steps if step is not None}


@dataclass(frozen=True)
class Budget:
    steps: float
    draws: float
    tokens: float
    compute: float
    seconds: float

    @classmethod
    def of(cls, config: Config, curriculum: Curriculum) -> "Budget":
        """Without any limit, a run is one sweep through its problems."""
        stop = config.stop
        has_limit = config.steps or stop.epochs or stop.tokens or stop.compute or stop.minutes
        draws = math.ceil(stop.epochs * curriculum.size) if stop.epochs else math.inf
        return cls(
            steps=config.steps or math.inf,
            draws=draws if has_limit else curriculum.sweep,
            tokens=stop.tokens or math.inf,
            compute=stop.compute or math.inf,
            seconds=60 * (stop.minutes or math.inf),
        )

    def spent(self, progress: Progress, ledger: Ledger) -> float:
        """The share of the run that is done, by whichever rule is nearest to ending it."""
        totals = ledger.totals()
        used = (progress.step, progress.drawn, generated(totals), compute(totals), progress.seconds)
        limits = (self.steps, self.draws, self.tokens, self.compute, self.seconds)
        return max(amount / limit for amount, limit in zip(used, limits, strict=True))

    def most_steps(self, prompts: int) -> int | None:
        steps = min(self.steps, self.draws / prompts)
        return math.ceil(steps) if math.isfinite(steps) else None


def step_rate(config: Config, batch: Batch, step: int, before: float, after: float) -> Rate:
    """The learning rate for a `step`, from 1, that takes the run from `before` to `after`, of 1."""
    optim = config.optim
    factor = lr_factor(optim, step, before, after)
    if config.lr:
        return config.lr * factor
    steps = step / after if after else math.inf  # at the pace so far
    prompts = sum(has_signal(group.fresh) or has_signal(group.replayed) for group in batch.groups)
    updates = steps * optim.passes * optim.mini_batches
    return AutoRate(factor, updates, max(prompts / optim.mini_batches, 1), config.supervised)
