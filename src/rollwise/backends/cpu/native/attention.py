"""The learner's tree attention, by `tree.c`."""

import math
from typing import Any

import torch
from torch import Tensor

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.native.library import Library, addresses
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.packed import Packed


class NativePacked:
    """The plan of a `Packed` row, as one call for each layer, with no masks and no gathered keys."""

    def __init__(self, packed: Packed, library: Library, arena: Arena) -> None:
        self.runs = packed.runs
        self.library = library
        self.arena = arena
        self.tables = packed.horizon.int(), packed.key_positions.int()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        layer.refuse("tree.c", "softcap", "sinks")
        assert len(key) == len(self.tables[0])
        return _TreeAttention.apply(query, key, value, self, layer)  # type: ignore[no-any-return]


def _sizes(query: Tensor, keys: Tensor, layer: Layer) -> tuple[int, ...]:
    rows, heads, _ = query.shape
    kv_heads, tokens, _ = keys.shape
    return tokens, rows, kv_heads, heads // kv_heads, layer.window or 0


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: NativePacked, layer: Layer) -> Tensor:
        query, keys, values = map(plan.arena.copy, (query, key.transpose(0, 1), value.transpose(0, 1)))
        out = plan.arena.empty(*query.shape)
        tensors = query, keys, values, out, plan.arena.empty(*query.shape[:2])
        plan.library.attend_tree(
            *addresses(*tensors, *plan.tables), *_sizes(query, keys, layer), torch.get_num_threads(), layer.scale
        )
        ctx.save_for_backward(*tensors)
        ctx.plan = plan
        ctx.layer = layer
        return out

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        plan: NativePacked = ctx.plan
        query, keys, *_ = saved = ctx.saved_tensors
        kv_heads, tokens, dim = keys.shape
        threads = torch.get_num_threads()
        splits = threads // math.gcd(threads, kv_heads)  # so that all threads get equally many parts
        d_out = outer[0].contiguous()
        d_query = plan.arena.empty(*query.shape)
        parts = plan.arena.empty(2, splits, kv_heads, tokens, plan.library.padded_dim())
        pointers = addresses(*saved, d_out, d_query, *parts, *plan.tables)
        plan.library.attend_tree_backward(*pointers, *_sizes(query, keys, ctx.layer), splits, threads, ctx.layer.scale)
        d_key, d_value = parts[..., :dim].sum(1).transpose(1, 2)
        return d_query, d_key, d_value, None, None
