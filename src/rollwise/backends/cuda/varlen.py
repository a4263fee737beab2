"""Tree attention on the FlashAttention kernel that comes with PyTorch, for sequences of any lengths.

A depth-first row is a series of chains, one for each leaf, in which each token follows the one before. A chain's
queries are the last of its path, and the kernel aligns its causal mask to the end of the keys. So a chain attends to
a copy of its path's keys with no mask of ours, every query is computed once, and nothing is compiled for a shape.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwise.backends.stock.attention import Layer, Plan
from rollwise.backends.transfer import upload

Gather = Callable[[Tensor, Tensor], Tensor]  # the [indices, kv_heads, dim] keys or values at some indices

_MOST_KEYS = 2**16  # that are copied at once, unless one path has more
_WIDEST = 256  # channels of a head
_KEPT_COPIES = 2  # keys for each query; with more, the backward pass copies them again


@dataclass(frozen=True, slots=True)
class Chain:
    queries: int
    keys: NDArray[np.int64]
    """The indices of its whole path, which ends in its own tokens."""


def flash_attends(keys: Tensor, values: Tensor, layer: Layer) -> bool:
    """Any other layer takes masked attention, by itself."""
    width = keys.shape[-1]
    return layer.softcap is None and width == values.shape[-1] and width <= _WIDEST and width % 8 == 0


class Varlen:
    def __init__(self, chains: Sequence[Chain], device: torch.device, gather: Gather) -> None:
        self._batches = [_Batch(batch, device, gather) for batch in _batched(chains)]
        self._recomputed = sum(len(c.keys) for c in chains) > _KEPT_COPIES * sum(c.queries for c in chains)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        if len(self._batches) == 1:
            return self._attend(self._batches[0], query, keys, values, layer)
        parts = zip(self._batches, query.split([batch.queries for batch in self._batches]), strict=True)
        return torch.cat([self._attend(batch, part, keys, values, layer) for batch, part in parts])

    def _attend(self, batch: "_Batch", query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        if not (self._recomputed and torch.is_grad_enabled()):
            return batch.attend(query, keys, values, layer)
        out: Tensor = checkpoint(
            batch.attend, query, keys, values, layer, use_reentrant=False, preserve_rng_state=False
        )
        return out


class VarlenTree:
    """Stands in for a `Packed`, whose positions tell its chains."""

    def __init__(self, packed: Plan, positions: Tensor) -> None:
        self.runs = packed.runs
        self._masked = packed
        self._varlen = Varlen(list(chains_of(positions.cpu().numpy())), positions.device, _from_row)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return (self._varlen if flash_attends(key, value, layer) else self._masked).attend(query, key, value, layer)


def chains_of(positions: NDArray[np.int64]) -> Iterator[Chain]:
    """A token's position is the length of the path above it. It follows its neighbour's only along a path."""
    keys = np.empty(0, np.int64)
    for rows in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(positions) != 1) + 1):
        keys = np.concatenate([keys[: positions[rows[0]]], rows])
        yield Chain(len(rows), keys)


def _from_row(x: Tensor, rows: Tensor) -> Tensor:
    """On CUDA an embedding sums the copies' gradients in float32, where `index_select` would add them in bfloat16."""
    return F.embedding(rows, x.flatten(1)).view(len(rows), *x.shape[1:])


def _batched(chains: Sequence[Chain]) -> Iterator[list[Chain]]:
    batch: list[Chain] = []
    keys = 0
    for chain in chains:
        if batch and keys + len(chain.keys) > _MOST_KEYS:
            yield batch
            batch = []
            keys = 0
        batch.append(chain)
        keys += len(chain.keys)
    yield batch


class _Batch:
    """Chains that go through the kernel together."""

    def __init__(self, chains: Sequence[Chain], device: torch.device, gather: Gather) -> None:
        queries = [chain.queries for chain in chains]
        keys = [len(chain.keys) for chain in chains]
        self.queries = sum(queries)
        self._starts = [upload(np.cumsum([0, *lengths], dtype=np.int32), device) for lengths in (queries, keys)]
        # If told that no chain has two queries, the kernel lays out its sums in a way that its backward pass misreads.
        self._longest = (max(2, *queries), max(keys))
        self._keys = upload(np.concatenate([chain.keys for chain in chains]), device)
        self._gather = gather

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        keys, values = (self._gather(x, self._keys) for x in (keys, values))
        out: Tensor = _Flash.apply(query.contiguous(), keys, values, layer.sinks, layer, *self._starts, *self._longest)
        return out


class _Flash(torch.autograd.Function):
    """The calls that `torch.nn.attention.varlen` makes, whose own arguments differ between releases.

    A sink adds to the softmax's sum. The backward kernel takes the weights from that sum, so it serves unchanged.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, layer: Layer, *chains: Any
    ) -> Tensor:
        ctx.chains = *chains, 0.0, layer.window is None  # and no dropout, and whether it is causal
        left = -1 if layer.window is None else layer.window - 1
        ctx.options = {"scale": layer.scale, "window_size_left": left, "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward
        out, log_sums, *ctx.random, _ = flash(query, keys, values, *ctx.chains, False, **ctx.options)
        if sinks is not None:
            with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])  # [heads, queries]
            out = out.mul_((log_sums - with_sinks).exp().T[:, :, None])
            log_sums = with_sinks
        ctx.save_for_backward(query, keys, values, out, log_sums, sinks)
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, log_sums, sinks = ctx.saved_tensors
        d_out = outer[0].contiguous()
        flash = torch.ops.aten._flash_attention_backward
        gradients = flash(d_out, *inputs, out, log_sums, *ctx.chains, *ctx.random, **ctx.options)
        d_sinks = None
        if sinks is not None:
            shares = (sinks.float()[:, None] - log_sums).exp()
            d_sinks = -(shares.T * (d_out.float() * out).sum(2)).sum(0).to(sinks.dtype)
        return *gradients, d_sinks, *[None] * 5
