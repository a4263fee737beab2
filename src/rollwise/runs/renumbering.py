"""A run's state follows its problems, when a release reads unchanged data in a corrected way."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.algorithms.buffer import from_arrays, to_arrays

Arrays = Mapping[str, NDArray[Any]]


def new_places(then: NDArray[np.int64], now: NDArray[np.int64]) -> dict[int, int]:
    """From each problem's index then to its index now, if it is still there. Copies keep their order."""
    free: dict[int, deque[int]] = defaultdict(deque)
    for index, key in enumerate(now.tolist()):
        free[key].append(index)
    return {index: free[key].popleft() for index, key in enumerate(then.tolist()) if free[key]}


def renumbered(stored: Arrays, fresh: Arrays, places: Mapping[int, int], sizes: tuple[int, int]) -> dict[str, Any]:
    """`fresh` is the state of a run that begins now, and `sizes` are the numbers of problems then and now."""
    arrays = dict(stored)
    buffers = [name.removesuffix("tokens_ends") for name in stored if name.endswith("/tokens_ends")]
    for prefix in buffers:
        records = from_arrays({name.removeprefix(prefix): array for name, array in stored.items()})
        kept = [replace(record, problem=places[record.problem]) for record in records if record.problem in places]
        arrays |= {prefix + name: array for name, array in to_arrays(kept).items()}
    for name in stored.keys() & fresh.keys():
        has_entry_for_each = stored[name].shape[:1] + fresh[name].shape[:1] == sizes
        if has_entry_for_each:
            arrays[name] = fresh[name].copy()
            arrays[name][list(places.values())] = stored[name][list(places)]
    return arrays
