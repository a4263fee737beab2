"""Linear layers that read the same input, as one. Their weights' gradients are added up in place."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.fused.matmuls import Blas


def base_layer(module: Any) -> Any:
    """The layer under a plain LoRA adapter, or else the module itself."""
    is_lora = type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"
    return module.base_layer if is_lora and not module.lora_variant else module


def gradient_of(weight: Tensor, arena: Arena) -> Tensor:
    if weight.grad is None:
        weight.grad = arena.empty(*weight.shape).zero_()
    return weight.grad


class Projection:
    def __init__(self, modules: Sequence[nn.Module], matmul: Blas) -> None:
        self._matmul = matmul
        self._arena = matmul.arena
        self._linears: list[nn.Linear] = [base_layer(module) for module in modules]
        self._weights = [linear.weight for linear in self._linears]
        self._biases: list[Tensor] = [linear.bias for linear in self._linears if linear.bias is not None]
        self._trained = [weight for weight in (*self._weights, *self._biases) if weight.requires_grad]
        self._adapted: Sequence[Any] = modules if list(modules) != self._linears else ()
        ends = list(itertools.accumulate(len(weight) for weight in self._weights))
        self._width = ends[-1]
        self._columns = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
        self._operands: list[tuple[slice, Tensor]] = []
        self._bias: Tensor | None = None

    @torch.no_grad()
    def refresh(self) -> None:
        """Take up the latest weights."""
        self._operands = []  # first, so that the new ones take their place
        self._operands = [(columns, self._matmul.operand(weight)) for columns, weight in self._parts()]
        self._bias = torch.cat(self._biases) if self._biases else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The layers' outputs side by side, for [tokens, width] inputs."""
        y: Tensor
        y = _Project.apply(self, x, residual, *self._trained) if torch.is_grad_enabled() else self.forward(x, residual)
        for module, columns in zip(self._adapted, self._columns, strict=False):
            if hasattr(module, "lora_A") and not module.disable_adapters:
                for name in module.lora_A.keys() & set(module.active_adapters):
                    y[:, columns] += module.lora_B[name](module.lora_A[name](x) * module.scaling[name])
        return y

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        base = self._bias if residual is None else residual if self._bias is None else residual + self._bias
        y = self._arena.empty(len(x), self._width)
        if len(self._operands) == 1:
            self._matmul.multiply(x, self._operands[0][1], y, base)
            return y
        for columns, weight in self._operands:
            self._matmul.multiply(x, weight, y[:, columns], None if base is None else base[..., columns])
        return y

    def transposed(self) -> list[Tensor]:
        """The weights as `input_gradient` reads them. They are made for each use, and so take no lasting memory."""
        return [self._matmul.operand(weight.detach().T) for weight in self._weights]

    def input_gradient(self, dy: Tensor, transposed: Sequence[Tensor]) -> Tensor:
        dx = self._arena.empty(len(dy), self._weights[0].shape[1])
        for index, (columns, weight) in enumerate(zip(self._columns, transposed, strict=True)):
            self._matmul.multiply(dy[:, columns], weight, dx, dx if index else None)
        return dx

    def kept(self, x: Tensor) -> Tensor | None:
        """What `add_gradients` needs of the input."""
        return self._matmul.operand(x.T) if any(weight.requires_grad for weight in self._weights) else None

    def add_gradients(self, dy: Tensor, kept: Tensor | None) -> None:
        for linear, columns in zip(self._linears, self._columns, strict=True):
            weight = linear.weight
            if weight.requires_grad and kept is not None:
                earlier = weight.grad
                weight.grad = self._arena.empty(*weight.shape) if earlier is None else earlier
                self._matmul.multiply(dy[:, columns].T, kept, weight.grad, earlier)
            if linear.bias is not None and linear.bias.requires_grad:
                gradient_of(linear.bias, self._arena).add_(dy[:, columns].sum(0))

    def _parts(self) -> Iterator[tuple[slice, Tensor]]:
        weights = [weight.detach() for weight in self._weights]
        if self._matmul.converts and len(weights) > 1:
            yield slice(None), torch.cat(weights, out=self._arena.empty(self._width, weights[0].shape[1]))
        else:
            yield from zip(self._columns, weights, strict=True)


class _Project(torch.autograd.Function):
    """The trained weights are inputs only so that the output needs a gradient. Autograd never sees theirs."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, residual: Tensor | None, *trained: Tensor) -> Tensor:
        ctx.projection = projection
        ctx.save_for_backward(projection.kept(x))
        return projection.forward(x, residual)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        projection: Projection = ctx.projection
        _, x_needs, residual_needs, *trained = ctx.needs_input_grad
        dy = outer[0].contiguous()
        projection.add_gradients(dy, *ctx.saved_tensors)
        dx = projection.input_gradient(dy, projection.transposed()) if x_needs else None
        return None, dx, dy if residual_needs else None, *(None for _ in trained)
