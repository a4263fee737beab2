"""A micro-batch's pass through the model, packed as trees or as flat sequences."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwise.learner.packing import MicroBatch
from rollwise.learner.shared_prefix import SharedPrefix
from rollwise.ledger import Ledger
from rollwise.models.head import Loss, Targets
from rollwise.models.packed import Packed
from rollwise.models.policy import Policy
from rollwise.models.routers import RouterLogits
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

Balance = Callable[[int, RouterLogits], Tensor]  # from a term's place and the logits along its path, its router loss


class Pass:
    """All tensors here have one entry for each token of the batch's terms, in their order."""

    def __init__(self, batch: MicroBatch, device: torch.device, truncation: Truncation, ledger: Ledger) -> None:
        self.segments = [term.segment for term in batch.terms]
        self.lengths = [len(segment.tokens) for segment in self.segments]
        self._device = device
        self._ledger = ledger
        tokens = torch.from_numpy(np.concatenate([segment.tokens for segment in self.segments]))
        temperatures = self.spread([segment.temperature or 1 for segment in self.segments])
        self._targets = Targets(tokens.long().to(device), temperatures, truncation)
        self._layout = list(batch.segments)

    def spread(self, values: Sequence[float | NDArray[np.float64]]) -> Tensor:
        """Give every token the value of its term, or its own where the term has an array."""
        parts = [np.full(length, value, np.float32) for value, length in zip(values, self.lengths, strict=True)]
        return torch.from_numpy(np.concatenate(parts)).to(self._device)

    @torch.no_grad()
    def logprobs(self, policy: Policy) -> Tensor:
        if policy.flat:
            return torch.cat([logprobs for logprobs, _, _ in self._sequences(policy)])
        return self._forward(policy, lambda hidden: policy.head.logprobs(hidden, self._targets))

    def by_segment(self, policy: Policy) -> dict[Segment, Tensor]:
        """Its `logprobs`."""
        return dict(zip(self.segments, self.logprobs(policy).split(self.lengths), strict=True))

    def backward(self, policy: Policy, loss: Loss, prefix: SharedPrefix | None, balance: Balance | None) -> None:
        before = self._ledger["tokens/learner"]
        if policy.flat:
            for logprobs, part, router_losses in self._sequences(policy, balance):
                sum(router_losses, loss(logprobs, part)).backward()
        else:
            head = functools.partial(policy.head.loss, targets=self._targets, loss=loss)
            self._forward(policy, head, prefix, balance).backward()
        self._ledger.add("tokens/backward", self._ledger["tokens/learner"] - before)

    def _forward(
        self,
        policy: Policy,
        head: Callable[[Tensor], Tensor],
        prefix: SharedPrefix | None = None,
        balance: Balance | None = None,
    ) -> Tensor:
        """What `head` makes of the final states at the trained positions, plus any router losses."""
        packed = Packed(self._layout, self._device, prefix.length if prefix else 0)
        self._ledger.add("tokens/learner", len(packed.tokens))
        spans = [packed.rows[segment] for segment in self.segments]
        rows = torch.from_numpy(np.concatenate([np.arange(r.start, r.stop) for r in spans])).to(self._device)
        plan = prefix.before(packed) if prefix else packed
        if balance is None:
            return policy.forward(packed.tokens, packed.positions, plan, lambda hidden: head(hidden[rows]))
        routers: list[Tensor] = []
        total = policy.forward(packed.tokens, packed.positions, plan, lambda hidden: head(hidden[rows]), None, routers)
        for place, path in enumerate(map(packed.path, self.segments)):
            total = total + balance(place, [logits[path] for logits in routers])
        return total

    def _sequences(
        self, policy: Policy, balance: Balance | None = None
    ) -> Iterator[tuple[Tensor, slice, list[Tensor]]]:
        """One stock forward pass for each run of terms in which each continues the one before."""
        start = end = 0
        inputs: dict[int, int] = {}  # for each term of the run, by its place, how many inputs its path has
        for place, (segment, following) in enumerate(zip(self.segments, [*self.segments[1:], None], strict=True)):
            end += len(segment.tokens)
            inputs[place] = segment.end - 1
            if following is None or following.parent is not segment:
                tokens = torch.from_numpy(segment.sequence()[:-1]).long().to(self._device)
                self._ledger.add("tokens/learner", len(tokens))
                part = slice(start, end)
                start = end
                routers: list[Tensor] = []
                logits = policy.flat_logits(tokens, part.stop - part.start, segment.path()[0], balance and routers)
                losses = [balance(own, [each[:count] for each in routers]) for own, count in inputs.items() if balance]
                inputs = {}
                yield self._targets.pick(self._targets.logprobs(logits, part), part), part, losses
