"""Which pages a decode step reads for which rows, so that a page that rows share is read once for them all.

A row's path is cut into parts: short runs of pages, all of which the same rows read. A task is a run with its
readers. The kernel computes each part's attention by itself, and then merges the parts of each row.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollwise.backends.kv_cache import KVCache, PageTables

Indices = NDArray[np.int64]

RUN = 8  # pages of a part: short enough that one long row fills a GPU, and long enough that its result is small


class Reads(NamedTuple):
    bounds: Indices
    """[3]: where the tasks of several readers begin, where those of one do, and where they end."""
    tasks: Indices
    """[tasks, 4]: a range of `pages`, and a range of `readers`."""
    pages: Indices
    """[pages of all paths, 3]: a page, the position of its first token, and its fill."""
    readers: Indices
    """[parts, 2]: a row, and the number of its part."""
    parts: Indices
    """[rows + 1]: where each row's numbers begin."""


def plan_reads(cache: KVCache, paths: PageTables, rows: int, most_readers: int) -> Reads:
    """Of the `rows`, those after the last path are spare."""
    lengths = np.array([len(path) for path in paths], np.int64)
    page = np.fromiter(itertools.chain.from_iterable(paths), np.int64)
    row = np.repeat(np.arange(len(paths)), lengths)

    # Paths form trees, so along a path the readers change exactly where their number does.
    starts = np.flatnonzero(_rank(row, np.bincount(page)[page]) % RUN == 0)
    ends = np.append(starts[1:], len(page))

    # Parts that begin with the same page are the same run.
    part = np.argsort(page[starts], kind="stable")
    firsts = np.flatnonzero(_rank(page[starts[part]]) % most_readers == 0)
    lasts = np.append(firsts[1:], len(part))[: len(firsts)]
    tasks = np.column_stack([starts[part[firsts]], ends[part[firsts]], firsts, lasts])
    alone = lasts - firsts == 1
    order = np.lexsort((tasks[:, 0] - tasks[:, 1], alone))  # the longest first, so that all programs end together
    return Reads(
        bounds=np.array([0, (~alone).sum(), len(tasks)]),
        tasks=tasks[order],
        pages=np.column_stack([page, cache.page_start[page], cache.page_fill[page]]),
        readers=np.column_stack([row[starts[part]], part]),
        parts=np.searchsorted(row[starts], np.arange(rows + 1)),
    )


def _rank(*columns: Indices) -> Indices:
    """Each element's place in its stretch of neighbours that are equal in all columns."""
    index = np.arange(len(columns[0]))
    begins = np.any([np.diff(column, prepend=-1) != 0 for column in columns], axis=0)
    return index - np.maximum.accumulate(index * begins)
