"""What a layer does between its projections: by PyTorch, or in one call each by `layers.c`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.native.library import Library, addresses

_SUMMED_ROWS = 32  # as in layers.c


class Elementwise:
    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, epsilon)

    def gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate) * up

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, turned: int) -> Tensor:
        """The rotary embedding of the first `turned` heads of [tokens, heads, dim], in the channels that `cos` has."""
        first = x[:, :turned, : cos.shape[1]]
        low, high = first.chunk(2, dim=2)
        y = x.clone()
        y[:, :turned, : cos.shape[1]] = torch.addcmul(first * cos[:, None], torch.cat([-high, low], 2), sin[:, None])
        return y


class NativeElementwise(Elementwise):
    def __init__(self, library: Library, arena: Arena) -> None:
        self.library = library
        self.arena = arena

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return _call(_Norm, self, x.contiguous(), weight, epsilon)

    def gate(self, x: Tensor) -> Tensor:
        return _call(_Gate, self, x)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, turned: int) -> Tensor:
        return _call(_Rotate, self, x, cos, sin, turned, 1)


def _call(function: Any, *inputs: Any) -> Tensor:
    """In a decode step, autograd's bookkeeping would cost as much as the kernel."""
    result: Tensor = function.apply(*inputs) if torch.is_grad_enabled() else function.compute(*inputs)
    return result


class _Norm(torch.autograd.Function):
    @staticmethod
    def compute(native: NativeElementwise, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y = native.arena.empty(*x.shape)
        width = x.shape[-1]
        native.library.norm(*addresses(x, weight, y), x.numel() // width, width, torch.get_num_threads(), epsilon)
        return y

    @staticmethod
    def forward(ctx: Any, native: NativeElementwise, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rest = native, epsilon
        return _Norm.compute(native, x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        native, epsilon = ctx.rest
        x, weight = ctx.saved_tensors
        width = x.shape[-1]
        rows = x.numel() // width
        dy = outer[0].contiguous()
        dx = native.arena.empty(*x.shape)
        d_weights = native.arena.empty(-(-rows // _SUMMED_ROWS), width)
        native.library.norm_backward(
            *addresses(x, weight, dy, dx, d_weights), rows, width, torch.get_num_threads(), epsilon
        )
        return None, dx, d_weights.sum(0), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def compute(native: NativeElementwise, x: Tensor) -> Tensor:
        y = native.arena.empty(x.shape[0], x.shape[1] // 2)
        native.library.gate(*addresses(x, y), *y.shape, torch.get_num_threads())
        return y

    @staticmethod
    def forward(ctx: Any, native: NativeElementwise, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.native = native
        return _Gate.compute(native, x)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dy = outer[0].contiguous()
        dx = ctx.native.arena.empty(*x.shape)
        ctx.native.library.gate_backward(*addresses(x, dy, dx), *dy.shape, torch.get_num_threads())
        return None, dx


class _Rotate(torch.autograd.Function):
    @staticmethod
    def compute(native: NativeElementwise, x: Tensor, cos: Tensor, sin: Tensor, turned: int, sense: int) -> Tensor:
        y = native.arena.empty(*x.shape)
        sizes = *x.shape[:2], turned, cos.shape[1]
        native.library.rotate(*addresses(x, cos, sin, y), *sizes, torch.get_num_threads(), sense)
        return y

    @staticmethod
    def forward(
        ctx: Any, native: NativeElementwise, x: Tensor, cos: Tensor, sin: Tensor, turned: int, sense: int
    ) -> Tensor:
        ctx.native = native
        ctx.inverse = cos, sin, turned, -sense
        return _Rotate.compute(native, x, cos, sin, turned, sense)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Rotate.compute(ctx.native, outer[0].contiguous(), *ctx.inverse), None, None, None, None
