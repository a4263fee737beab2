"""Scans over a row that branches, by `scans.c`: no padding, and no state is kept for the backward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.fused.elementwise import NativeElementwise
from rollwise.backends.cpu.native.library import Library, addresses
from rollwise.backends.stock.runs import Runs
from rollwise.backends.stock.scans import EPSILON, Convolution, Recurrence, Scan


class NativeRuns(Runs):
    def __init__(
        self, lengths: Sequence[int], sources: Sequence[int], targets: Sequence[int], library: Library
    ) -> None:
        super().__init__(lengths, sources, targets, torch.device("cpu"))
        self.library = library
        self.arena = Arena.shared()
        table = np.column_stack([self._starts, self._starts + self._lengths, sources, targets])
        self.table = torch.from_numpy(table).int()
        self.slots = max(targets) + 1
        self.last_slot = targets[-1]

    def in_place(self, layer: Scan, pool: Tensor) -> Tensor:
        if isinstance(layer, Convolution):
            return super().in_place(layer, pool)
        return self.recur(self._inputs(layer), pool, layer.is_delta)[0]

    def after(self, layer: Scan, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if isinstance(layer, Convolution):
            return super().after(layer, state)
        first = torch.zeros(layer.state_shape) if state is None else state
        return _Recur.apply(self, layer.is_delta, first, *self._inputs(layer))  # type: ignore[no-any-return]

    def recur(self, inputs: Sequence[Tensor], pool: Tensor, is_delta: bool) -> tuple[Tensor, Tensor]:
        """The output, and what each token wrote."""
        out, novel = (self.arena.empty(*inputs[2].shape) for _ in range(2))
        pointers = addresses(*inputs, self.table, pool, out, novel)
        self.library.recur(*pointers, len(self.table), *pool.shape[1:], is_delta, torch.get_num_threads())
        return out, novel

    def pool_from(self, first: Tensor) -> Tensor:
        pool = self.arena.empty(self.slots, *first.shape)
        pool[0] = first
        return pool

    def _inputs(self, layer: Recurrence) -> list[Tensor]:
        query, key, *others = layer.inputs
        heads, dim, _ = layer.state_shape
        if layer.is_delta:  # a root mean square is a length over sqrt(dim)
            norm = NativeElementwise(self.library, self.arena).norm
            query = norm(query, torch.full([dim], 1 / dim), EPSILON / dim)
            key = norm(key, torch.full([dim], dim**-0.5), EPSILON / dim)
        if heads != key.shape[1]:
            query, key = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (query, key))
        return [x.contiguous() for x in (query, key, *others)]

    def _over_windows(self, layer: Convolution, rows: Tensor, windows: Tensor) -> Tensor:
        bias = rows.new_zeros(rows.shape[1]) if layer.bias is None else layer.bias
        weight = torch.cat([layer.weight.T, bias[None]])
        return _Convolve.apply(self, layer.has_silu, rows, windows.int(), weight)  # type: ignore[no-any-return]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: NativeRuns, has_silu: bool, rows: Tensor, windows: Tensor, weight: Tensor) -> Tensor:
        out = runs.arena.empty(len(windows), rows.shape[1])
        ctx.runs = runs
        ctx.sizes = *out.shape, windows.shape[1], has_silu, torch.get_num_threads()
        ctx.save_for_backward(rows, windows, weight)
        runs.library.convolve(*addresses(rows, windows, weight, out), *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        rows, windows, weight = ctx.saved_tensors
        d_out = outer[0].contiguous()
        d_rows, d_weight = (ctx.runs.arena.empty(*x.shape).zero_() for x in (rows, weight))
        ctx.runs.library.convolve_backward(*addresses(rows, windows, weight, d_out, d_rows, d_weight), *ctx.sizes)
        return None, None, d_rows, None, d_weight


class _Recur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: NativeRuns, is_delta: bool, first: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        pool = runs.pool_from(first)
        out, novel = runs.recur(inputs, pool, is_delta)
        last = pool[runs.last_slot].clone()
        ctx.runs = runs
        ctx.is_delta = is_delta
        ctx.save_for_backward(first, last, out, novel, *inputs)
        return out, last

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        runs: NativeRuns = ctx.runs
        first, last, out, novel, *inputs = ctx.saved_tensors
        d_out, d_last = (x.contiguous() for x in outer)
        pool = runs.pool_from(first)
        d_pool = runs.arena.empty(*pool.shape).zero_()
        d_pool[runs.last_slot] = d_last
        sums = torch.zeros(pool.shape[:2])
        sums[runs.last_slot] = (d_last * last).sum((1, 2))
        gradients = [runs.arena.empty(*x.shape) for x in inputs]
        pointers = addresses(*inputs, runs.table, pool, out, novel, d_out, d_pool, sums, *gradients)
        runs.library.recur_backward(*pointers, len(runs.table), *first.shape, ctx.is_delta, torch.get_num_threads())
        return None, None, d_pool[0].clone(), *gradients
