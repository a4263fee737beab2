"""Scans over a row of tokens that branches, on plain PyTorch.

The row is cut into runs that do not branch. A run starts from the state in one slot and leaves its last state in
another, as if the runs took turns. In the sampler the slots are the cache's. In the learner they stand for depths.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwise.backends.stock.scans import Convolution, Recurrence, Scan
from rollwise.backends.transfer import upload

Indices = NDArray[np.int64]

_SMALLEST_CHUNK = 16  # tokens, as the kernels for GPUs require
_LARGEST_CHUNK = 64


def runs_in(horizon: Indices) -> tuple[list[int], list[int], list[int]]:
    """The lengths, sources and targets for a depth-first row, from the end of each token's subtree."""
    starts = np.flatnonzero(np.diff(horizon, prepend=-1))
    depths = []
    open_until: list[int] = []
    for start in starts:
        while open_until and open_until[-1] <= start:
            open_until.pop()
        depths.append(len(open_until))
        open_until.append(horizon[start])
    return np.diff(starts, append=len(horizon)).tolist(), depths, [depth + 1 for depth in depths]


@dataclass(frozen=True)
class _Batch:
    """Runs that are scanned together, padded to the longest."""

    runs: list[int]
    length: int


class Runs:
    def __init__(
        self, lengths: Sequence[int], sources: Sequence[int], targets: Sequence[int], device: torch.device
    ) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._starts = self._lengths.cumsum() - self._lengths
        self._device = device
        self._parents: dict[int, int] = {}
        writers: dict[int, int] = {}
        for run, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if source in writers:
                self._parents[run] = writers[source]
            writers[target] = run
        self._roots = [run for run in range(len(lengths)) if run not in self._parents]
        self._given = self._on_device(np.array(sources)[self._roots])
        self._targets = self._on_device(np.array(targets))
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}
        self._padded: tuple[list[_Batch], Tensor, Tensor] | None = None

    def in_place(self, layer: Scan, pool: Tensor) -> Tensor:
        """Without a gradient, on the [slots, ...] states of a cache. No two runs have the same target."""
        out, ends = self._scan(layer, pool[self._given])
        pool[self._targets] = (ends if isinstance(ends, Tensor) else torch.stack(ends)).to(pool.dtype)
        return out

    def after(self, layer: Scan, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output if slot 0 holds `state`, or else zeros; and the state at the end of the row."""
        if state is None:
            state = torch.zeros(layer.state_shape, device=self._device)
        out, ends = self._scan(layer, state.expand(len(self._roots), *state.shape))
        return out, ends[-1]

    def _scan(self, layer: Scan, given: Tensor) -> tuple[Tensor, Tensor | list[Tensor]]:
        """From the state of each run that continues no other: the output, and each run's last state."""
        with torch.autocast(self._device.type, enabled=False):
            if isinstance(layer, Convolution):
                return self._convolve(layer, given)
            return layer.step(given) if len(layer.value) == len(given) else self._recur(layer, given)

    def _convolve(self, layer: Convolution, given: Tensor) -> tuple[Tensor, Tensor]:
        width = layer.weight.shape[1]
        if width not in self._windows:
            windows = self._find_windows(width)
            ends = windows[self._starts + self._lengths - 1, 1:]
            self._windows[width] = self._on_device(windows), self._on_device(ends)
        tokens, states = self._windows[width]
        rows = torch.cat([given.flatten(0, 1).to(layer.x.dtype), layer.x])
        return self._over_windows(layer, rows, tokens), rows[states]

    def _over_windows(self, layer: Convolution, rows: Tensor, windows: Tensor) -> Tensor:
        def weighted_sum(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            out = (rows.float()[windows] * weight.T.float()).sum(1)
            out = out if bias is None else out + bias
            return (F.silu(out) if layer.has_silu else out).to(rows.dtype)

        out: Tensor = _keeping_inputs(weighted_sum, rows, layer.weight, layer.bias)
        return out

    def _find_windows(self, width: int) -> Indices:
        """[tokens, width] places among the rows of the given states and then the tokens: each token's own is last."""
        given = len(self._roots) * (width - 1)
        before = np.arange(-1, given + self._lengths.sum() - 1)
        firsts = given + self._starts
        before[firsts[self._roots]] = np.arange(1, len(self._roots) + 1) * (width - 1) - 1
        for run, parent in self._parents.items():
            before[firsts[run]] = firsts[parent] + self._lengths[parent] - 1
        columns = [np.arange(given, len(before))]
        while len(columns) < width:
            columns.insert(0, before[columns[0]])
        return np.column_stack(columns)

    def _recur(self, layer: Recurrence, given: Tensor) -> tuple[Tensor, list[Tensor]]:
        self._padded = self._padded or self._pad()
        batches, tokens, places = self._padded
        sizes = [len(batch.runs) * batch.length for batch in batches]
        # One gather and one split: a gather for each batch would cost a full-size gradient apiece.
        pieces = [torch.cat([x, x.new_zeros(1, *x.shape[1:])])[tokens].split(sizes) for x in layer.inputs]
        firsts = dict(zip(self._roots, given, strict=True))
        ends: dict[int, Tensor] = {}
        outs = []
        for batch, *inputs in zip(batches, *pieces, strict=True):
            states = torch.stack([firsts[run] if run in firsts else ends[self._parents[run]] for run in batch.runs])
            inputs = [x.unflatten(0, (-1, batch.length)) for x in inputs]
            out, states = _keeping_inputs(layer.chunked, min(_chunk_for(batch.length), _LARGEST_CHUNK), states, *inputs)
            outs.append(out.flatten(0, 1))
            ends |= zip(batch.runs, states, strict=True)
        return torch.cat(outs)[places].to(layer.value.dtype), [ends[run] for run in sorted(ends)]

    def _pad(self) -> tuple[list[_Batch], Tensor, Tensor]:
        """The batches in order; the token in each of their places, or -1; and each token's place.

        A run comes after its parent, and all leaves come last. A batch's runs are within a factor of two in length.
        """
        inner = set(self._parents.values())
        depths: list[int] = []
        groups: dict[tuple[float, int], list[int]] = defaultdict(list)
        for run, length in enumerate(self._lengths.tolist()):
            depths.append(depths[self._parents[run]] + 1 if run in self._parents else 0)
            groups[depths[run] if run in inner else np.inf, _chunk_for(length)].append(run)
        parts = [part for _, runs in sorted(groups.items()) for part in _in_powers_of_two(runs)]
        batches = [_Batch(runs, int(self._lengths[runs].max())) for runs in parts]
        rows = []
        for batch in batches:
            offsets = np.arange(batch.length)
            is_real = offsets < self._lengths[batch.runs, None]
            rows.append(np.where(is_real, self._starts[batch.runs, None] + offsets, -1).ravel())
        tokens = np.concatenate(rows)
        places = np.argsort(tokens)[-self._lengths.sum() :]
        return batches, self._on_device(tokens), self._on_device(places)

    def _on_device(self, indices: Indices) -> Tensor:
        return upload(indices, self._device)


@dataclass(frozen=True)
class TreeScans:
    """The learner's, in which each tree starts from nothing."""

    runs: Runs

    def scan(self, layer: Scan) -> Tensor:
        return self.runs.after(layer, None)[0]


class CachedScans:
    """The sampler's, layer by layer in the order of the model's calls."""

    def __init__(self, runs: Runs, pools: Sequence[Tensor]) -> None:
        self._runs = runs
        self._pools = iter(pools)

    def scan(self, layer: Scan) -> Tensor:
        return self._runs.in_place(layer, next(self._pools))


def _keeping_inputs(scan: Callable[..., Any], *inputs: Any) -> Any:
    """The backward pass repeats it, since a scan on plain PyTorch would keep many times its inputs."""
    if not torch.is_grad_enabled():
        return scan(*inputs)
    return checkpoint(scan, *inputs, use_reentrant=False, preserve_rng_state=False)


def _in_powers_of_two(runs: list[int]) -> Iterator[list[int]]:
    """flash-linear-attention compiles anew for each size of a batch."""
    while runs:
        count = 1 << (len(runs).bit_length() - 1)
        yield runs[:count]
        runs = runs[count:]


def _chunk_for(length: int) -> int:
    """The power of two that holds it."""
    return max(_SMALLEST_CHUNK, 1 << (length - 1).bit_length())
