"""AdamW with clipping, a schedule, and a state that is only tensors."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rollwise.errors import import_extra
from rollwise.learner.loss_scale import LossScale
from rollwise.learner.settings import OptimSettings

_SCALE = "loss scale"  # in the state, in the place of a weight's name


def lr_factor(settings: OptimSettings, step: int, before: float, after: float) -> float:
    """The share of the peak learning rate for a `step`, from 1, that takes the run from `before` to `after`, of 1.

    Warm-up goes by the step's end and decay by its start, so that no step has a rate of 0.
    """
    if after < settings.warmup:
        return after / settings.warmup
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    warmup = settings.warmup or before * settings.warmup_steps / max(step - 1, 1)  # at the pace so far
    decay = min(max(before - warmup, 0) / (1 - warmup), 1)
    return {"constant": 1.0, "linear": 1 - decay, "cosine": (1 + math.cos(math.pi * decay)) / 2}[settings.schedule]


def has_8bit_moments(name: str, weight: Tensor) -> bool:
    """Under `optim.state: 8bit`. Small weights gain nothing, and the rows of embeddings are updated too unevenly."""
    return weight.numel() >= 4096 and "embed" not in name


class Optimizer:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        settings: OptimSettings,
        boosted: Collection[nn.Parameter] = (),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is the precision of arithmetic."""
        self._scale = LossScale() if dtype == torch.float16 else None
        self._weights = dict(weights)
        self._max_norm = settings.max_grad_norm
        self._offloaded = settings.state == "offloaded"
        fast = set(boosted)
        groups: dict[Any, dict[str, Any]] = {}
        for name, weight in weights.items():
            boost = settings.norm_boost if weight in fast else 1
            coarse = settings.state == "8bit" and has_8bit_moments(name, weight)
            group = {"boost": boost, "weight_decay": settings.weight_decay / boost, "8bit": coarse}
            # One fused kernel cannot take both shards and whole tensors.
            groups.setdefault((boost, coarse, type(weight)), {"params": [], **group})["params"].append(weight)
        self._groups = list(groups.values())
        steps = self._groups
        if self._offloaded:  # so that only one weight's moments visit the device at a time
            steps = [group | {"params": [weight]} for group in steps for weight in group["params"]]
        self._adams = [_adam(group, settings.betas) for group in steps]
        self._adam_of = {weight: adam for adam in self._adams for weight in adam.param_groups[0]["params"]}

    def scaled(self, loss: Tensor) -> Tensor:
        """What a gradient is taken of."""
        return loss * self._scale.value if self._scale else loss

    def unscale(self) -> bool:
        """Make it the gradient of the loss itself. False if it overflowed, and is to be taken again.

        The norm is that of all ranks' gradient, so they decide alike.
        """
        if self._scale is None:
            return True
        self._multiply(1 / self._scale.value)
        return self._scale.accept(math.isfinite(self._norm()))

    def clip(self) -> float:
        """Clip the gradient, and return the norm that it had."""
        norm = self._norm()
        if self._max_norm and norm > self._max_norm:
            self._multiply(self._max_norm / (norm + 1e-6))
        return norm

    def step(self, lr: float) -> None:
        for adam in self._adams:
            (group,) = adam.param_groups
            group["lr"] = lr * group["boost"]
            if self._offloaded:
                _step_from_host(adam)
            else:
                adam.step()
        if self._offloaded and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a checkpoint may read the moments now

    def clear(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def state(self) -> dict[str, Tensor]:
        moments = {
            f"{name}/{key}": value.clone() if key.startswith("qmap") else torch.as_tensor(value)  # tables are shared
            for name, weight in self._weights.items()
            for key, value in self._adam_of[weight].state.get(weight, {}).items()
        }
        scale = self._scale.state() if self._scale else {}
        return moments | {f"{_SCALE}/{key}": value for key, value in scale.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for adam in self._adams:
            adam.state.clear()
        for stored, tensor in state.items():
            name, _, key = stored.rpartition("/")
            if name == _SCALE:
                if self._scale:
                    self._scale.restore(key, tensor)
                continue
            weight = self._weights[name]
            adam = self._adam_of[weight]
            if key == "step" and adam.param_groups[0]["8bit"]:
                adam.state[weight][key] = int(tensor)
            else:
                adam.state[weight][key] = tensor.to("cpu" if self._offloaded else weight.device, copy=True)

    def _gradients(self) -> list[list[Tensor]]:
        groups = [[w.grad for w in group["params"] if w.grad is not None] for group in self._groups]
        return [gradients for gradients in groups if gradients]

    def _norm(self) -> float:
        norms = [nn.utils.get_total_norm(gradients) for gradients in self._gradients()]
        return math.hypot(*(float(own.full_tensor() if hasattr(own, "full_tensor") else own) for own in norms))

    def _multiply(self, factor: float) -> None:
        for gradients in self._gradients():
            torch._foreach_mul_(gradients, factor)


def _adam(group: dict[str, Any], betas: tuple[float, float]) -> Any:
    if group["8bit"]:
        return import_extra("bitsandbytes", "bitsandbytes").optim.AdamW8bit([group], betas=betas)
    return torch.optim.AdamW([group], betas=betas, fused=True)


def _step_from_host(adam: torch.optim.Optimizer) -> None:
    """From a GPU, a copy that does not block lands in pinned memory, from which the next one is fast."""
    (weight,) = adam.param_groups[0]["params"]
    state = adam.state[weight]
    state |= {key: tensor.to(weight.device, non_blocking=weight.is_cuda) for key, tensor in state.items()}
    adam.step()
    state |= {key: tensor.to("cpu", non_blocking=weight.is_cuda) for key, tensor in state.items()}
