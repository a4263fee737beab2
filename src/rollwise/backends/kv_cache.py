"""The sampler's cache: keys and values in a pool of pages, in which each input is held once."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.state_cache import StateCache
from rollwise.ledger import Ledger
from rollwise.tree import Segment, Tokens

PAGE = 32  # tokens
_SPAN = 256  # tokens that attend together in a prefill

PageTables = Sequence[Sequence[int]]  # for each row, the pages of its whole path
Pools = Sequence[tuple[Tensor, Tensor]]  # for each layer, [pages, heads, PAGE, dim] keys and values


@dataclass(frozen=True, slots=True)
class KVShape:
    """One layer's keys and values for one token."""

    heads: int
    key_dim: int
    value_dim: int
    shared_with: int | None = None
    """The earlier layer whose keys and values these are."""


@dataclass(frozen=True)
class Layers:
    """The state that a model's layers keep along a path, in the order in which they run."""

    shapes: tuple[KVShape, ...]
    has_sinks: bool = False
    """Whether attention has sinks, which the kernels in C do not know."""
    states: tuple[tuple[int, ...], ...] = ()
    """The shape of each convolution's and each recurrence's, however long the path."""

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        own = [shape for shape in self.shapes if shape.shared_with is None]
        return sum(shape.heads * (shape.key_dim + shape.value_dim) for shape in own) * dtype.itemsize

    @property
    def state_bytes(self) -> int:
        return sum(map(math.prod, self.states)) * torch.float32.itemsize


def new_pools(layers: Layers, pages: int, dtype: torch.dtype, device: torch.device) -> Pools:
    """On the CPU, a page takes memory only once it is used."""

    def pool(heads: int, dim: int) -> Tensor:
        return torch.empty(pages, heads, PAGE, dim, dtype=dtype, device=device)

    pools: list[tuple[Tensor, Tensor]] = []
    for shape in layers.shapes:
        if shape.shared_with is None:
            pools.append((pool(shape.heads, shape.key_dim), pool(shape.heads, shape.value_dim)))
        else:
            pools.append(pools[shape.shared_with])
    return pools


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


@dataclass(eq=False, slots=True)
class Entry:
    """A run of inputs that continues its parent's, and the pages that hold it. An evicted one has none."""

    segment: Segment
    """One on whose path it lies, and whose prompt has any pictures."""
    parent: Entry | None
    inputs: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    claims: int = 1
    """How many may read it later. With none, its pages are free as soon as nothing reads it."""
    pages: list[int] = field(default_factory=list)
    length: int = 0
    """The slots that it has in them."""
    readers: int = 0
    start: int = field(init=False)

    def __post_init__(self) -> None:
        self.start = self.parent.end if self.parent else 0

    @property
    def end(self) -> int:
        return self.start + len(self.inputs)

    def path(self) -> list[Entry]:
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        return path[::-1]


@dataclass(frozen=True, slots=True)
class Span:
    """Some of an entry's inputs, to prefill."""

    entry: Entry
    tokens: Tokens
    position: int


def spans_of(entry: Entry, size: int = _SPAN) -> list[Span]:
    return [Span(entry, entry.inputs[at : at + size], entry.start + at) for at in range(0, len(entry.inputs), size)]


class KVCache:
    """An entry that no running answer reads stays, for later forks, until its pages are needed."""

    def __init__(self, pools: Pools, ledger: Ledger, states: StateCache | None = None) -> None:
        keys, _ = pools[0]
        pages = len(keys)
        self.layers = pools
        self.states = states
        self.device = keys.device
        self.capacity = pages
        self.available = pages
        """Pages that are free, or could be made so by evicting."""
        self.page_start = np.empty(pages, np.int64)
        self.page_fill = np.empty(pages, np.int64)
        self._owners: dict[int, Entry] = {}
        self._idle: dict[Entry, None] = {}  # longest idle first
        self._free: list[int] = []  # a heap: taking the lowest page keeps the used ones together
        self._cleared = 0
        self._ledger = ledger

    def cost(self, entry: Entry) -> int:
        """How many of the available pages it takes to read it."""
        return 0 if entry.readers else pages_for(len(entry.inputs))

    def pin(self, entry: Entry) -> None:
        if entry in self._idle:
            del self._idle[entry]
            self.available -= len(entry.pages)
        entry.readers += 1

    def unpin(self, entry: Entry) -> None:
        entry.readers -= 1
        if not entry.readers and entry.pages:
            self._idle[entry] = None
            self.available += len(entry.pages)
            if not entry.claims:
                self._drop(entry)

    def append(self, entry: Entry, count: int) -> None:
        """Make room for `count` more tokens in a pinned entry."""
        while count:
            fill = entry.length % PAGE
            if not fill:
                entry.pages.append(self._take())
                self._owners[entry.pages[-1]] = entry
                self.page_start[entry.pages[-1]] = entry.start + entry.length
            added = min(count, PAGE - fill)
            self.page_fill[entry.pages[-1]] = fill + added
            entry.length += added
            count -= added

    def take_back(self, entry: Entry, count: int) -> None:
        """Undo `append` for a pinned entry's last `count` tokens, which are not all that it has."""
        entry.length -= count
        while len(entry.pages) > pages_for(entry.length):
            heapq.heappush(self._free, entry.pages.pop())
            self.available += 1
        self.page_fill[entry.pages[-1]] = (entry.length - 1) % PAGE + 1

    def ends(self, paths: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        """The slot and the position of the last token on each path of pages."""
        last = np.array([path[-1] for path in paths])
        offsets = self.page_fill[last] - 1
        return last * PAGE + offsets, self.page_start[last] + offsets

    def to_prefill(self, rows: Sequence[Entry], unread: list[Entry]) -> Iterator[list[Entry]]:
        """What must be computed, list after list, before these rows decode. `unread` entries have just got pages."""
        return filter(None, self.states.restore(rows, unread) if self.states else [unread])

    def state_slots(self, paths: Sequence[Sequence[int]]) -> list[int]:
        """Where the state at the end of each path of pages is."""
        assert self.states is not None
        return [self.states.slot(self._owners[path[-1]]) for path in paths]

    def _drop(self, entry: Entry) -> None:
        del self._idle[entry]
        while entry.pages:
            heapq.heappush(self._free, entry.pages.pop())
        entry.length = 0

    def _take(self) -> int:
        if not self._free and self._cleared < self.capacity:
            # Attention reads whole pages and masks the unused part, which must not hold a NaN.
            at_once = 1024 if self.device.type == "cuda" else 16  # there, launching costs more than clearing
            fresh = range(self._cleared, min(self._cleared + at_once, self.capacity))
            for pools in self.layers:
                for pool in pools:
                    pool[fresh.start : fresh.stop] = 0
            self._free = list(fresh)
            self._cleared = fresh.stop
        while not self._free:
            self._drop(next(iter(self._idle)))
            self._ledger.add("evictions", 1)
        self.available -= 1
        return heapq.heappop(self._free)
