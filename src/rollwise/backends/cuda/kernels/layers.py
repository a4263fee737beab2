"""What a Llama or Qwen layer does between its matmuls, in one kernel each time. All compute in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def add_norm(residual: Tensor, update: Tensor | None, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The sum of the [rows, hidden] `residual` and `update`, and its RMS norm."""
    rows, size = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    total = torch.empty_like(residual)
    _add_norm[(rows,)](total, out, residual, update, norm.weight, norm.variance_epsilon, size, num_warps=8)
    return total, out


def rotate(x: Tensor, cos: Tensor, sin: Tensor, norm: Any | None) -> Tensor:
    """The rotary embedding of [rows, heads, dim] queries or keys, after their RMS norm if they have one."""
    rows, heads, dim = x.shape
    out = torch.empty_like(x)
    weight, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
    _rotate[(rows,)](out, x, cos, sin, weight, epsilon, heads, dim // 2)
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    rows, size = gate.shape
    out = torch.empty_like(gate)
    _swiglu[(rows, triton.cdiv(size, _BLOCK))](out, gate, up, size, _BLOCK)
    return out


@triton.jit
def _add_norm(total, out, residual, update, weight, epsilon, SIZE: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(SIZE))
    real = column < SIZE
    at = tl.program_id(0) * SIZE + column
    x = tl.load(residual + at, real, 0.0)
    if update is not None:
        x += tl.load(update + at, real, 0.0).to(tl.float32)
    tl.store(total + at, x, real)
    x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + epsilon)
    tl.store(out + at, x * tl.load(weight + column, real).to(tl.float32), real)


@triton.jit
def _rotate(out, x, cos, sin, weight, epsilon, HEADS: tl.constexpr, HALF: tl.constexpr):
    row = tl.program_id(0)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dim = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    real = (head < HEADS) & (dim < HALF)
    at = (row * HEADS + head) * 2 * HALF + dim
    first = tl.load(x + at, real, 0.0).to(tl.float32)
    second = tl.load(x + at + HALF, real, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= scale * tl.load(weight + dim, dim < HALF).to(tl.float32)
        second *= scale * tl.load(weight + HALF + dim, dim < HALF).to(tl.float32)
    c = tl.load(cos + row * 2 * HALF + dim, dim < HALF)  # the two halves of a row are equal
    s = tl.load(sin + row * 2 * HALF + dim, dim < HALF)
    tl.store(out + at, first * c - second * s, real)
    tl.store(out + at + HALF, second * c + first * s, real)


@triton.jit
def _swiglu(out, gate, up, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = column < SIZE
    at = tl.program_id(0) * SIZE + column
    x = tl.load(gate + at, real).to(tl.float32)
    tl.store(out + at, x / (1 + tl.exp(-x)) * tl.load(up + at, real).to(tl.float32), real)
