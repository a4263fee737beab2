"""Tree attention on the FlashAttention kernel that comes with PyTorch, for sequences of any lengths.

A depth-first row is a series of chains, one for each leaf, in which each token follows the one before. A chain's
queries are the last of its path, and the kernel aligns its causal mask to the end of the keys. So a chain attends to
a copy of its path's keys with no mask of ours, every query is computed once, and nothing is compiled for a shape.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwise.backends.cuda.transfer import upload
from rollwise.backends.stock.attention import Layer, Plan

Gather = Callable[[Tensor, Tensor], Tensor]  # the [indices, kv_heads, dim] keys or values at some indices

_MOST_KEYS = 2**16  # that are copied at once, unless one path has more
_KEPT_COPIES = 2  # keys for each query; with more, the backward pass copies them again


@dataclass(frozen=True, slots=True)
class Chain:
    queries: int
    keys: NDArray[np.int64]
    """The indices of its whole path, which ends in its own tokens."""


class Varlen:
    def __init__(self, chains: Sequence[Chain], device: torch.device, gather: Gather) -> None:
        self._batches = [_Batch(batch, device, gather) for batch in _batched(chains)]
        self._recomputed = sum(len(c.keys) for c in chains) > _KEPT_COPIES * sum(c.queries for c in chains)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        layer.refuse("PyTorch's FlashAttention", "softcap", "sinks")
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
        self._varlen = Varlen(list(chains_of(positions.cpu().numpy())), positions.device, _from_row)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return self._varlen.attend(query, key, value, layer)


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
        """This is the call that `torch.nn.attention.varlen` makes, whose own arguments differ between releases."""
        out: Tensor = torch.ops.aten._flash_attention_forward(
            query.contiguous(),
            self._gather(keys, self._keys),
            self._gather(values, self._keys),
            *self._starts,
            *self._longest,
            dropout_p=0.0,
            is_causal=layer.window is None,
            return_debug_mask=False,
            scale=layer.scale,
            window_size_left=-1 if layer.window is None else layer.window - 1,
            window_size_right=0,
        )[0]
        return out
