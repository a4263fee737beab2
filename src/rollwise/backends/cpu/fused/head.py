"""The head of a fused decoder. Its logits lie in the arena, and become their own gradient in place."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rollwise.backends.cpu.fused.projection import Projection
from rollwise.models.head import Head, Loss, Targets, logit_gradient

CHUNK_LOGITS = 2**24
FEWEST_ROWS = 256  # each chunk reads the head twice and rewrites its gradient, which fewer rows would wait for


@dataclass(frozen=True)
class FusedHead(Head):
    projection: Projection = field(kw_only=True)

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.projection.forward(hidden.detach())

    def parts(self, hidden: Tensor) -> list[slice]:
        count = -(-len(hidden) // max(FEWEST_ROWS, CHUNK_LOGITS // self.linear.out_features))
        return [slice(i * len(hidden) // count, (i + 1) * len(hidden) // count) for i in range(count)]

    def loss(self, hidden: Tensor, targets: Targets, loss: Loss) -> Tensor:
        """The head's own gradient is added at once, so the result must not be scaled before its backward pass."""
        return _Loss.apply(hidden, self.linear.weight, self, targets, loss)  # type: ignore[no-any-return]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, head: FusedHead, targets: Targets, loss: Loss) -> Tensor:
        projection = head.projection
        transposed = projection.transposed()
        total = torch.zeros(())
        ctx.d_hidden = torch.empty_like(hidden)
        for part in head.parts(hidden):
            logprobs = targets.logprobs(head.logits(hidden[part]), part, in_place=True)
            value, d_logits = logit_gradient(logprobs, targets, part, loss)
            total += value
            ctx.d_hidden[part] = projection.input_gradient(d_logits, transposed)
            projection.add_gradients(d_logits, projection.kept(hidden[part]))
            del logprobs, d_logits  # so that the next chunk takes their place
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        assert outer[0] == 1
        return vars(ctx).pop("d_hidden"), None, None, None, None
