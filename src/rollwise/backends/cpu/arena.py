"""Large tensors on a CPU, from memory that is used again and again.

The system's allocator gives large blocks back as soon as they are freed, and touching fresh pages can cost more than
the arithmetic on them. An arena is one mapping in which each tensor takes the lowest gap that fits it. So the KV
cache, gradients and activations, which never live at the same time, share the same pages.
"""

import bisect
import contextlib
import math
import mmap
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

from rollwise.models.host_memory import address_space_left, host_bytes

_SMALLEST = 2**19  # bytes; the system's allocator keeps smaller blocks by itself

_ARENAS: weakref.WeakSet["Arena"] = weakref.WeakSet()


class Arena:
    def __init__(self, size: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS  # pages come at first use
        try:
            self._memory = mmap.mmap(-1, size, flags=flags)
        except OSError:  # where the system promises no more than it has, all is left to its allocator
            self._memory = mmap.mmap(-1, mmap.PAGESIZE, flags=flags)
        with contextlib.suppress(AttributeError, OSError):  # only some systems have huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._gaps = [(0, len(self._memory))]  # starts and ends, in order
        self._freed: list[tuple[int, int]] = []  # a tensor may die in any thread, even while another is being placed
        self._lock = threading.Lock()

    @staticmethod
    def shared() -> "Arena":
        """The process's own. Its memory goes back to the system when no model holds it any longer."""
        if (arena := next(iter(_ARENAS), None)) is None:
            is_limited = address_space_left() < math.inf  # then its unused part would be lost to everything else
            arena = Arena(mmap.PAGESIZE if is_limited else host_bytes() // 2)
            _ARENAS.add(arena)
        return arena

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Its place is free again once the tensor and all views of it are gone."""
        size = math.prod(shape) * dtype.itemsize
        place = self._take(size + -size % mmap.PAGESIZE) if size >= _SMALLEST else None
        if place is None:
            return torch.empty(shape, dtype=dtype)
        block = np.frombuffer(self._memory, np.uint8, size, place[0])
        weakref.finalize(block, self._freed.append, place)
        # Resized, not viewed: autograd forbids changing a view that a custom function returns.
        return torch.frombuffer(block, dtype=dtype).resize_(shape)

    def copy(self, tensor: Tensor) -> Tensor:
        return self.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def _take(self, size: int) -> tuple[int, int] | None:
        with self._lock:
            self._merge_freed()
            for index, (start, end) in enumerate(self._gaps):
                if end - start >= size:
                    self._gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                    return start, start + size
        return None

    def _merge_freed(self) -> None:
        while self._freed:
            start, end = self._freed.pop()
            index = bisect.bisect(self._gaps, (start, end))
            if index < len(self._gaps) and self._gaps[index][0] == end:
                end = self._gaps.pop(index)[1]
            if index and self._gaps[index - 1][1] == start:
                index -= 1
                start = self._gaps.pop(index)[0]
            self._gaps.insert(index, (start, end))
