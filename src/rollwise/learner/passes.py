"""A micro-batch's pass through a policy's backend."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwise.backends.base import Balance, PassInputs, Policy, Prefix
from rollwise.learner.packing import MicroBatch
from rollwise.ledger import Ledger
from rollwise.models.head import Loss, Targets
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment


class Pass:
    """All tensors here have one entry for each token of the batch's terms, in their order."""

    def __init__(self, batch: MicroBatch, device: torch.device, truncation: Truncation, ledger: Ledger) -> None:
        self.segments = [term.segment for term in batch.terms]
        self.lengths = [len(segment.tokens) for segment in self.segments]
        self._device = device
        self._ledger = ledger
        tokens = torch.from_numpy(np.concatenate([segment.tokens for segment in self.segments]))
        temperatures = self.spread([segment.temperature or 1 for segment in self.segments])
        targets = Targets(tokens.long().to(device), temperatures, truncation)
        self._inputs = PassInputs(self.segments, targets, ledger)

    def spread(self, values: Sequence[float | NDArray[np.float64]]) -> Tensor:
        """Give every token the value of its term, or its own where the term has an array."""
        parts = [np.full(length, value, np.float32) for value, length in zip(values, self.lengths, strict=True)]
        return torch.from_numpy(np.concatenate(parts)).to(self._device)

    def logprobs(self, policy: Policy) -> Tensor:
        return policy.backend.logprobs(policy, self._inputs)

    def by_segment(self, policy: Policy) -> dict[Segment, Tensor]:
        """Its `logprobs`."""
        return dict(zip(self.segments, self.logprobs(policy).split(self.lengths), strict=True))

    def backward(
        self, policy: Policy, loss: Loss, prefix: Prefix | None = None, balance: Balance | None = None
    ) -> None:
        before = self._ledger["tokens/learner"]
        policy.backend.backward(policy, self._inputs, loss, prefix, balance)
        self._ledger.add("tokens/backward", self._ledger["tokens/learner"] - before)
