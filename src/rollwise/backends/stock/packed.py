"""Trees packed into one row of tokens, and attention over them.

The row is a trie of inputs, laid out depth first. Then token j is visible to token i exactly if j <= i < horizon[j],
where horizon[j] is the end of j's subtree. Queries are taken in blocks, and a block needs only its own
keys and those on the path to its first token. So the work grows with tokens times depth, not with the
square of the tree.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwise.backends.stock.attention import Layer, bias, masked_attention, within
from rollwise.models.prefixes import shared_inputs
from rollwise.tree import Segment

_SMALLEST_BLOCK = {"cpu": 128, "mps": 128, "cuda": 512}  # on CUDA, launching a small block costs more than its work
_LARGEST_BLOCK = 1024


class Packed:
    """The inputs of the whole paths to `segments`. Each path leaves out those that it shares with the one before.

    The first `known` inputs of the row are left out too: they are only keys and values, which the caller of `attend`
    puts before the others.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, known: int = 0) -> None:
        shared = [0, *itertools.starmap(shared_inputs, itertools.pairwise(segments))]
        inputs = [segment.sequence()[skipped:-1] for segment, skipped in zip(segments, shared, strict=True)]
        positions = np.empty(sum(map(len, inputs)), np.int64)
        horizon = np.empty_like(positions)
        self.paths: dict[Segment, NDArray[np.int64]] = {}
        """For each segment, the place in `tokens` of every input of its path. The known ones are negative."""
        path = np.empty(0, np.int64)
        end = 0
        for segment, skipped, added in zip(segments, shared, inputs, strict=True):
            path = np.concatenate([path[:skipped], np.arange(end, end + len(added))])
            end += len(added)
            positions[path] = np.arange(len(path))
            horizon[path] = end
            self.paths[segment] = path - known

        counts = [len(inputs[0]) - known, *map(len, inputs[1:])]
        self.runs: Sequence[tuple[Segment, int]] = list(zip(segments, counts, strict=True))
        self.tokens = torch.from_numpy(np.concatenate(inputs)[known:]).long().to(device)
        self.key_positions = torch.from_numpy(positions).to(device)
        self.positions = self.key_positions[known:]
        self.horizon = torch.from_numpy(horizon).to(device)
        self.subtree_ends = horizon[known:] - known
        """The same for `tokens`, on the host."""
        blocks = list(_blocks(positions, horizon, known, device.type))
        self._query_counts = [count for count, _ in blocks]
        self._key_counts = [len(keys) for _, keys in blocks]
        self._keys = torch.from_numpy(np.concatenate([keys for _, keys in blocks])).to(device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = list(self._build_masks(layer.window, query.dtype))
        # One gather and one split: a slice for each block would cost a full-size gradient apiece.
        blocks = zip(
            query.split(self._query_counts),
            key.index_select(0, self._keys).split(self._key_counts),
            value.index_select(0, self._keys).split(self._key_counts),
            self._masks[layer.window],
            strict=True,
        )
        return torch.cat([masked_attention(*block, layer) for block in blocks])

    def _build_masks(self, window: int | None, dtype: torch.dtype) -> Iterator[Tensor]:
        for count, keys in zip(self._query_counts, self._keys.split(self._key_counts), strict=True):
            queries = keys[-count:, None]
            related = (keys <= queries) & (queries < self.horizon[keys])
            yield bias(related & within(window, self.key_positions[queries], self.key_positions[keys]), dtype)


def block_size(position: int, device: str) -> int:
    """Deep blocks of queries are larger, which bounds how often a long path's keys are copied."""
    return int(np.clip(position // 2, _SMALLEST_BLOCK[device], _LARGEST_BLOCK))


def _blocks(
    positions: NDArray[np.int64], horizon: NDArray[np.int64], start: int, device: str
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each block's number of queries, and its keys: the path to its first token, then its own tokens."""
    keys = np.arange(start)
    while start < len(positions):
        end = min(start + block_size(positions[start], device), len(positions))
        keys = np.concatenate([keys[horizon[keys] > start], np.arange(start, end)])
        yield end - start, keys
        start = end
