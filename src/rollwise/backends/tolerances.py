"""How far rounding parts two computations of the same log-probs, as a mean absolute difference.

The figures for 16 bits come from `benchmarks/rounding.py`, and docs/architecture.md sets them beside what it measures.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch

from rollwise.backends.base import Backend
from rollwise.models.settings import EngineSettings

_SAMPLED = 0.1  # sampled tokens are likelier than random ones, and their log-probs round less
_ONE_TOKEN = 0.3  # added over the root of their number, since a mean of few tokens scatters
_ONE_UPDATE = 0.15  # added for tokens that were sampled one step earlier


@dataclass(frozen=True)
class Tolerance:
    forward: float
    decode: float
    backward: float | None
    """The relative error of the gradient, in the worst layer. None leaves the backward pass to another trial."""
    sampled: float | None
    """Between sampler and learner. None if they differ by enough to need an importance weight."""
    baseline: Backend | None = None
    """A backend whose error in the gradient shows how much this model rounds, and is allowed on top."""

    @property
    def is_coarse(self) -> bool:
        return self.sampled is None

    def or_given(self, settings: EngineSettings) -> Self:
        """`engine.largest_gap` replaces what was measured."""
        gap = settings.largest_gap
        return replace(self, forward=gap, decode=gap) if gap else self

    def of_samples(self, tokens: float, *, remote: bool = False, stale: bool = False) -> float:
        """For the gap between sampler and learner over this many tokens. A server adds rounding of its own."""
        if self.sampled is not None and not remote:
            return self.sampled
        return float(_SAMPLED + _ONE_TOKEN * tokens**-0.5 + (_ONE_UPDATE if stale else 0))


FLOAT32 = Tolerance(1e-3, 1e-3, backward=0.01, sampled=0.01)
TF32 = Tolerance(0.01, 0.01, backward=0.05, sampled=0.01)  # products in float32 may take that shortcut
BFLOAT16 = Tolerance(0.2, 0.25, backward=None, sampled=None)
FLOAT16 = Tolerance(0.1, 0.1, backward=None, sampled=None)
BY_DTYPE = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
