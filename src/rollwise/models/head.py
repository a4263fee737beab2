"""The projection to the vocabulary, in chunks, so that the logits of a whole batch never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollwise.models.truncation import Truncation
from rollwise.models.vocabulary import head_weight, unwrapped

# On a CPU, a chunk stays below the 32 MiB from which malloc takes fresh pages every time.
CHUNK_LOGITS = {"cpu": 2**23 - 2**10, "mps": 2**25, "cuda": 2**28}

# Maps the log-probs of some of the targets, and which those are, to their summed loss.
Loss = Callable[[Tensor, slice | Tensor], Tensor]


@dataclass(frozen=True)
class Targets:
    """The tokens whose log-probs are wanted, and how each was drawn."""

    tokens: Tensor
    temperatures: Tensor
    truncation: Truncation

    def logprobs(self, logits: Tensor, part: slice = slice(None), in_place: bool = False) -> Tensor:
        """Log-probs of the whole vocabulary, [targets, vocabulary], for the logits of `part`."""
        logits = logits.float()
        out = logits if in_place else None
        if bool((self.temperatures[part] != 1).any()):
            logits = torch.div(logits, self.temperatures[part, None], out=out)
        return self.truncation.apply(torch.log_softmax(logits, -1, out=out), keep=self.tokens[part])

    def pick(self, logprobs: Tensor, part: slice = slice(None)) -> Tensor:
        return logprobs.gather(1, self.tokens[part, None]).squeeze(1)


@dataclass(frozen=True)
class Head:
    """A model's output layer, with the scale and soft cap that some families apply after it."""

    linear: nn.Linear
    scale: float = 1.0
    softcap: float | None = None
    adapted: nn.Module | None = None
    """peft's layer around `linear`."""

    @classmethod
    def of(cls, model: Any) -> "Head":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        scale *= getattr(config, "lm_head_multiplier", 1)
        layer = model.get_output_embeddings()
        linear = unwrapped(layer)
        return cls(linear, scale, getattr(config, "final_logit_softcapping", None), None if layer is linear else layer)

    def weight(self) -> Tensor:
        return head_weight(self.adapted or self.linear)

    def logprobs(self, hidden: Tensor, targets: Targets) -> Tensor:
        """The targets' log-probs, without a gradient."""
        with torch.no_grad():
            weight = self.weight()
            picked = []
            for part in self.parts(hidden):
                logprobs = targets.logprobs(self.logits(hidden[part], weight), part, in_place=hidden.is_cpu)
                picked.append(targets.pick(logprobs, part))
                del logprobs  # so that the next chunk takes their place
            return torch.cat(picked)

    def loss(self, hidden: Tensor, targets: Targets, loss: Loss) -> Tensor:
        """The summed loss, differentiable with respect to `hidden` and the head."""
        return _FusedLoss.apply(hidden, self.weight(), self.linear.bias, self, targets, loss)  # type: ignore[no-any-return]

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """Under an adapter, `weight()` is a new matrix each time, so a caller with several chunks passes it."""
        logits = F.linear(hidden, self.weight() if weight is None else weight, self.linear.bias).float()
        if self.scale != 1:
            logits *= self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def parts(self, hidden: Tensor) -> list[slice]:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // self.linear.out_features)
        return [slice(start, start + size) for start in range(0, len(hidden), size)]


def logit_gradient(
    logprobs: Tensor, targets: Targets, part: slice, loss: Loss, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """A chunk's loss, and its gradient by the logits, which overwrites `logprobs`."""
    with torch.enable_grad():
        picked = targets.pick(logprobs, part).requires_grad_()
        value = loss(picked, part)
        (d_picked,) = torch.autograd.grad(value, picked)
    # d log p(token) / d logits = (one-hot(token) - p) / temperature
    slope = (d_picked * scale / targets.temperatures[part]).unsqueeze(1)
    return value.detach(), logprobs.exp_().mul_(-slope).scatter_add_(1, targets.tokens[part, None], slope)


class _FusedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, targets: Targets, loss: Loss
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight) if weight.requires_grad else None
        d_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        for part in head.parts(hidden):
            logits = head.logits(hidden[part], weight)
            value, d_logits = logit_gradient(targets.logprobs(logits, part), targets, part, loss, head.scale)
            total += value
            if head.softcap:
                d_logits *= 1 - (logits / head.softcap) ** 2
            d_hidden[part] = d_logits @ weight
            if d_weight is not None and torch.is_autocast_enabled(hidden.device.type):
                d_weight += d_logits.T @ hidden[part]  # autocast passes over operations in place
            elif d_weight is not None:
                d_weight.addmm_(d_logits.T, hidden[part])
            if d_bias is not None:
                d_bias += d_logits.sum(0)
        ctx.gradients = d_hidden, d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")
        return *(None if d is None else d.mul_(outer[0]) for d in gradients), None, None, None
