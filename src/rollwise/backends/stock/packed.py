"""Trees packed into one row of tokens, and attention over them.

Segments are laid out depth first. Then token j is visible to token i exactly if j <= i < horizon[j],
where horizon[j] is the end of j's subtree. Queries are taken in blocks, and a block needs only its own
keys and those on the path to its first token. So the work grows with tokens times depth, not with the
square of the tree.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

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
    """The inputs of `segments`, which come depth first and with all their ancestors.

    A prompt leaves out the inputs that it shares with the prompt before it. The first `known` inputs of the row are
    left out too: they are only keys and values, which the caller of `attend` puts before the others.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, known: int = 0) -> None:
        roots = [segment for segment in segments if segment.parent is None]
        shared = {root: shared_inputs(before, root) for before, root in itertools.pairwise(roots)}
        inputs = [segment.inputs[shared.get(segment, 0) :] for segment in segments]
        lengths = [len(tokens) for tokens in inputs]
        ends = np.cumsum(lengths).tolist()
        rows = {s: range(end - n, end) for s, n, end in zip(segments, lengths, ends, strict=True)}
        horizon = _horizon(rows, shared)
        shifts = [segment.input_start + shared.get(segment, 0) - own.start for segment, own in rows.items()]
        positions = np.arange(len(horizon)) + np.repeat(shifts, lengths)

        self.rows = {segment: range(max(own.start - known, 0), own.stop - known) for segment, own in rows.items()}
        self.runs: Sequence[tuple[Segment, int]] = [(segment, len(own)) for segment, own in self.rows.items()]
        self.tokens = torch.from_numpy(np.concatenate(inputs)[known:]).long().to(device)
        self.key_positions = torch.from_numpy(positions).to(device)
        self.positions = self.key_positions[known:]
        self.horizon = torch.from_numpy(horizon).to(device)
        blocks = list(_blocks(positions, horizon, known, _SMALLEST_BLOCK[device.type]))
        self._query_counts = [count for count, _ in blocks]
        self._key_counts = [len(keys) for _, keys in blocks]
        self._keys = torch.from_numpy(np.concatenate([keys for _, keys in blocks])).to(device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def path(self, segment: Segment) -> Tensor:
        """The rows from the start of its prompt to its own last input, in a row that has no `known` part."""
        last = self.rows[segment][-1]
        return (self.horizon[: last + 1] > last).nonzero().squeeze(1)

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


def _horizon(rows: Mapping[Segment, range], shared: Mapping[Segment, int]) -> NDArray[np.int64]:
    subtree_end = {segment: own.stop for segment, own in rows.items()}
    for segment in reversed(subtree_end):
        if segment.parent is not None:
            subtree_end[segment.parent] = max(subtree_end[segment.parent], subtree_end[segment])
    horizon = np.repeat(list(subtree_end.values()), [len(own) for own in rows.values()])
    prompt = np.empty(0, np.int64)  # the rows of the latest prompt, shared ones too
    for root in (segment for segment in rows if segment.parent is None):
        prompt = np.concatenate([prompt[: shared.get(root, 0)], np.arange(rows[root].start, rows[root].stop)])
        horizon[prompt] = subtree_end[root]
    return horizon


def _blocks(
    positions: NDArray[np.int64], horizon: NDArray[np.int64], start: int, smallest: int
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each block's number of queries, and its keys: the path to its first token, then its own tokens."""
    keys = np.arange(start)
    while start < len(positions):
        # Deep blocks are larger, which bounds how often a long path's keys are copied.
        size = int(np.clip(positions[start] // 2, smallest, _LARGEST_BLOCK))
        end = min(start + size, len(positions))
        keys = np.concatenate([keys[horizon[keys] > start], np.arange(start, end)])
        yield end - start, keys
        start = end
