"""AdamW with clipping, a schedule, and a state that is only tensors."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from rollwise.learning.settings import OptimSettings


def lr_factor(settings: OptimSettings, before: float, after: float) -> float:
    """The share of the peak learning rate for a step that takes the run from `before` to `after`, of 1.

    Warm-up goes by the step's end and decay by its start, so that no step has a rate of 0.
    """
    if after < settings.warmup:
        return after / settings.warmup
    decay = min(max(before - settings.warmup, 0) / (1 - settings.warmup), 1)
    return {"constant": 1.0, "linear": 1 - decay, "cosine": (1 + math.cos(math.pi * decay)) / 2}[settings.schedule]


class Optimizer:
    def __init__(
        self, weights: Mapping[str, nn.Parameter], settings: OptimSettings, boosted: Collection[nn.Parameter] = ()
    ) -> None:
        self._weights = dict(weights)
        self._max_norm = settings.max_grad_norm
        fast = set(boosted)
        groups = [
            {"params": [weight for weight in weights.values() if weight not in fast], "boost": 1},
            {
                "params": list(boosted),
                "boost": settings.norm_boost,
                "weight_decay": settings.weight_decay / settings.norm_boost,
            },
        ]
        self._adam = torch.optim.AdamW(groups, betas=settings.betas, weight_decay=settings.weight_decay, fused=True)

    def clip(self) -> float:
        """Clip the gradient, and return the norm that it had."""
        weights = list(self._weights.values())
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if self._max_norm and norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
        return float(norm)

    def step(self, lr: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr * group["boost"]
        self._adam.step()

    def clear(self) -> None:
        self._adam.zero_grad(set_to_none=True)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{moment}": tensor
            for name, weight in self._weights.items()
            for moment, tensor in self._adam.state.get(weight, {}).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._adam.state.clear()
        for key, tensor in state.items():
            name, _, moment = key.rpartition("/")
            weight = self._weights[name]
            self._adam.state[weight][moment] = tensor.to(weight.device, copy=True)
