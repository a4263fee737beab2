"""The learning rate of a run that is given none.

Adam moves every weight by about the rate, and most of that is noise. Noise adds up as a random walk, so a run of N
updates can afford a KL divergence of about 1 / N for each, and a rate that falls with the root of N.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rollwise.backends.base import Policy

_DIVERGENCE = 1.5  # nats a token, over all updates of a run at the peak rate
_DISTANCE = 4.0  # the length of that walk through the weights, at most
_PUBLISHED = 1e-6  # the usual rate for long runs of large models
_LORA = 10  # an adapter takes this many times the rate of all weights
_SUPERVISED = 4  # and so does a gradient that no sampling blurs
_FIRST_SHARE = 0.25
_MOST_GROWTH = 2
_FIRST_MEASURED = 4  # updates
_MEASURE_EVERY = 4
_ROUNDING = 0.003  # nats a token, which bfloat16 shows between weights that hardly differ


@dataclass(frozen=True)
class AutoRate:
    """What the loop knows of a step's rate."""

    factor: float
    """The schedule's share of the peak."""
    updates: float
    """Of the whole run, as far as that can be foreseen."""
    supervised: bool = False


Rate = float | AutoRate


def divergence(before: Tensor, after: Tensor) -> Tensor:
    """The KL divergence at each token, estimated from its log-probs."""
    change = (after - before).clamp(-5, 5)
    return change.exp() - 1 - change


@dataclass
class _Memory:
    share: float = _FIRST_SHARE
    """Of the highest rate."""
    updates: int = 0
    latest: float = 0
    """The rate of the latest update."""


class RateControl:
    """Every rank has one, and they all see the same measurements."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._weights = sum(weight.numel() for weight in policy.model.parameters())
        self._memory = _Memory()

    def of(self, lr: Rate) -> float:
        """For the next update."""
        if not isinstance(lr, AutoRate):
            return lr
        highest = max(_DISTANCE / math.sqrt(self._weights * lr.updates), _PUBLISHED)
        boost = (_LORA if self._policy.adapter else 1) * (_SUPERVISED if lr.supervised else 1)
        return lr.factor * self._memory.share * boost * highest

    def is_due(self, lr: Rate) -> bool:
        """Whether the next update is to be measured."""
        updates = self._memory.updates
        return isinstance(lr, AutoRate) and (updates < _FIRST_MEASURED or updates % _MEASURE_EVERY == 0)

    def observe(self, lr: Rate, moved: float | None) -> None:
        """An update was taken, and has moved the policy this far if it was measured."""
        if not isinstance(lr, AutoRate):
            return
        memory = self._memory
        memory.latest = self.of(lr)
        memory.updates += 1
        if moved is None:
            return
        allowed = _DIVERGENCE / lr.updates * (lr.factor * (_SUPERVISED if lr.supervised else 1)) ** 2
        if self._policy.backend.tolerance(self._policy).is_coarse:
            allowed += _ROUNDING
        change = math.sqrt(allowed / moved) if moved else math.inf
        if memory.updates > _FIRST_MEASURED:  # one measurement is noisy, so it counts half
            change = math.sqrt(change)
        memory.share = min(memory.share * min(change, _MOST_GROWTH), 1)

    def metrics(self) -> dict[str, float]:
        return {"learning_rate": self._memory.latest}

    def state(self) -> dict[str, Tensor]:
        values = dataclasses.asdict(self._memory) if self._memory.updates else {}
        return {name: torch.tensor([value], dtype=torch.float64) for name, value in values.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._memory = _Memory(**{name: value.item() for name, value in state.items()})
