"""The learning rate of a run that is given none.

Adam moves every weight by about the rate, and most of that is noise, which adds up as a random walk. So the rate that
a run can afford falls with the root of its updates, and rises with the root of the prompts that agree on each. The KL
divergence of an update goes with the square of the rate, and an update is allowed

    _KL * surprise * prompts with a gradient / updates of the run

where the surprise is the mean negative log-prob at the start. A policy that is sure of its answers has more to lose,
and tokens that are never in doubt thin out both sides alike. The measurements steer the rate below a ceiling, which
holds where they say too little: on a policy that has become deterministic, and in rounding.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollwise.backends.base import Policy

_KL = 0.12
_MOST_KL = 0.1  # of the surprise, in one update
_ROUNDING = 1e-6  # nats a token, which may be measured between weights that hardly differ
_COARSE_ROUNDING = 1e-3  # the same in bfloat16

# The ceiling.
_DISTANCE = 4.0  # how far the walk takes the vector of weights
_FEWEST_UPDATES = 16  # a shorter run takes no larger steps
_PUBLISHED = 1e-6  # the usual rate for long runs of large models
_LORA = 10  # an adapter takes this many times the rate of all weights
_SUPERVISED = 4  # and a gradient that no sampling blurs, this many

# The steering.
_FIRST_SHARE = 0.25  # of the ceiling: Adam's first update moves the policy several times as far as later ones
_MOST_GROWTH = 2
_SPAN = 4  # this many updates are measured at the start, and then one in as many


@dataclass(frozen=True)
class AutoRate:
    """What the loop knows of a step's rate."""

    factor: float
    """The schedule's share of the peak."""
    updates: float
    """Of the whole run, as far as that can be foreseen. Infinite until the run has spent some of its budget."""
    prompts: float
    """Those with a gradient, in one update."""
    supervised: bool = False


Rate = float | AutoRate


@dataclass(frozen=True)
class Movement:
    """Of one update, in nats a token."""

    kl: float
    surprise: float
    """Before it."""


def token_kl(before: Tensor, after: Tensor) -> Tensor:
    """From log-probs, the KL divergence of the choice between each token and all others.

    That is a lower bound on the whole vocabulary's. Unlike the estimates from a ratio, it needs no token to have been
    sampled, and one unlikely token cannot swamp it.
    """
    others_before, others_after = ((-each.expm1()).clamp(min=1e-6) for each in (before, after))
    return before.exp() * (before - after) + others_before * (others_before / others_after).log()


@dataclass
class _Memory:
    share: float = _FIRST_SHARE
    """Of the ceiling."""
    surprise: float = 0
    """The highest of the first updates, since one may have few answers."""
    updates: int = 0
    latest: float = 0
    """The rate of the latest update."""


class RateControl:
    """Every rank has one, and all see the same measurements. A rate that is given passes through it."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._weights = sum(weight.numel() for weight in policy.model.parameters())
        self._memory = _Memory()

    def of(self, lr: Rate) -> float:
        """For the next update."""
        if not isinstance(lr, AutoRate):
            return lr
        ceiling = max(_DISTANCE / math.sqrt(self._weights * max(lr.updates, _FEWEST_UPDATES)), _PUBLISHED)
        boost = (_LORA if self._policy.adapter else 1) * (_SUPERVISED if lr.supervised else 1)
        return lr.factor * self._memory.share * boost * ceiling

    def is_due(self, lr: Rate) -> bool:
        """Whether the next update is to be measured."""
        updates = self._memory.updates
        return isinstance(lr, AutoRate) and lr.updates < math.inf and (updates < _SPAN or updates % _SPAN == 0)

    def observe(self, lr: Rate, moved: Movement | None) -> None:
        """An update was taken, and perhaps measured."""
        if not isinstance(lr, AutoRate):
            return
        memory = self._memory
        memory.latest = self.of(lr)
        memory.updates += 1
        if moved is None:
            return
        is_early = memory.updates <= _SPAN
        if is_early or not memory.surprise:
            memory.surprise = max(memory.surprise, moved.surprise)
        change = math.sqrt(self._allowed(lr) / moved.kl) if moved.kl > 0 else math.inf
        if not is_early:  # measurements scatter, so one counts half
            change = math.sqrt(change)
        memory.share = min(memory.share * min(change, _MOST_GROWTH), 1)

    def metrics(self) -> dict[str, float]:
        return {"learning_rate": self._memory.latest}

    def state(self) -> dict[str, Tensor]:
        """Empty where the rate has always been given."""
        values = dataclasses.asdict(self._memory) if self._memory.updates else {}
        return {name: torch.tensor([value], dtype=torch.float64) for name, value in values.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        values: dict[str, Any] = {name: value.item() for name, value in state.items()}
        self._memory = _Memory(**values)

    def _allowed(self, lr: AutoRate) -> float:
        at_peak = self._memory.surprise * min(_KL * lr.prompts / lr.updates, _MOST_KL)
        is_coarse = self._policy.backend.tolerance(self._policy).is_coarse
        return at_peak * lr.factor**2 + (_COARSE_ROUNDING if is_coarse else _ROUNDING)
