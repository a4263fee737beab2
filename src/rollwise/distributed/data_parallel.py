"""A learner that is one of several ranks. Each has its own terms, and all step on the sum of the gradients."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from rollwise.distributed.sharding import reshard
from rollwise.errors import RollwiseError
from rollwise.learner.learner import Learner, is_out_of_memory
from rollwise.learner.packing import MicroBatch, micro_batches
from rollwise.tree import Author, Segment, Term

_SAME_EVERYWHERE = ("updates", "steps", "grad_norm", "non_finite", "moved", "measured")


class DataParallelLearner(Learner):
    def learn(self, *args: Any, **kwargs: Any) -> None:
        super().learn(*args, **kwargs)
        reshard(self.policy)
        reshard(self._reference)

    def take_share(self) -> Counter[str]:
        """This rank's part of the metrics' sums."""
        sums = self._sums
        self._sums = Counter()
        return Counter({name: value for name, value in sums.items() if name not in _SAME_EVERYWHERE})

    def add_share(self, sums: Counter[str]) -> None:
        self._sums.update(sums)

    def _scaled_gradient(self, terms: Sequence[Term]) -> Counter[str]:
        sums = super()._scaled_gradient(terms)
        self._add_gradients()
        return sums

    def _shrink_budget(self, error: Exception, terms: Sequence[Term]) -> None:
        if isinstance(self.policy.model, FSDPModule) and is_out_of_memory(error):
            raise RollwiseError(
                "A shard ran out of memory, and cannot retry alone. Lower engine.batch_tokens."
            ) from error
        super()._shrink_budget(error, terms)

    def _batches(self, terms: Sequence[Term], known: int = 0) -> Iterator[MicroBatch]:
        """Every pass through shards involves all ranks, so one with fewer batches makes up empty ones."""
        batches = list(super()._batches(terms, known))
        if isinstance(self.policy.model, FSDPModule):
            token = np.zeros(1, np.int32)
            idle = Segment(token, Segment(token), Author.POLICY, logprobs=np.zeros(1, np.float32), version=-1)
            (empty,) = micro_batches([Term(idle, 0, 0, imitated=True)], 2)
            batches += [empty] * (self._most(len(batches)) - len(batches))
        return iter(batches)

    def _add_gradients(self) -> None:
        """Of the weights that FSDP does not hold. One that no rank has a gradient for keeps none."""
        weights = [weight for weight in self.policy.trainable().values() if not isinstance(weight, DTensor)]
        present = torch.tensor([0] + [weight.grad is not None for weight in weights], device=self.policy.device)
        dist.all_reduce(present)
        sums = []
        for weight in (weight for weight, count in zip(weights, present.tolist()[1:], strict=True) if count):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            sums.append(dist.all_reduce(weight.grad, async_op=True))
        for pending in sums:
            pending.wait()

    def _over_ranks(self, sums: Tensor) -> Tensor:
        dist.all_reduce(sums)
        return sums

    def _most(self, count: int) -> int:
        dist.all_reduce(most := torch.tensor(count, device=self.policy.device), dist.ReduceOp.MAX)
        return int(most)
