"""Faster linear layers for as long as the weights stand still."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollwise.policy.patching import forwards

_WORTH_PACKING = 2**16  # below this many weights, oneDNN's overhead outweighs its kernel
_TYPICAL_ROWS = 32


def frozen_linears(modules: Iterable[nn.Module], dtype: torch.dtype) -> AbstractContextManager[None]:
    """Run the linear layers on copies of their weights, cast or packed for few rows.

    The copies are made on entry and freed on exit, so they cannot outlive an update. A LoRA adapter is
    never merged: it runs beside its frozen layer.
    """
    linears = [module for module in modules if type(module) is nn.Linear]
    return forwards({linear: forward for linear in linears if (forward := _freeze(linear, dtype))})


def _freeze(linear: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    weight = linear.weight.detach()
    bias = None if linear.bias is None else linear.bias.detach().to(dtype)
    if weight.dtype != dtype:
        cast = weight.to(dtype)
        return lambda x: F.linear(x.to(dtype), cast, bias)
    onednn = weight.device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if onednn and weight.numel() >= _WORTH_PACKING:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: multiply(x, packed, bias, "none", [], "")
    return None
