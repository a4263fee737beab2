"""The sampler's recurrent and convolutional states: one for each running row, and snapshots that children start from.

A state can be as large as the keys and values of a thousand tokens, so not every entry keeps one. Where one is missing,
the inputs since the nearest snapshot are prefilled again.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from rollwise.backends.transfer import upload

if TYPE_CHECKING:
    from rollwise.backends.kv_cache import Entry

_ZEROS = 0  # the slot of the state before any input
FEWEST_SLOTS = 4  # that one, a row's, and two that take turns along its path


class StateCache:
    def __init__(self, pools: Sequence[Tensor]) -> None:
        """Each layer's pool is [slots, ...], in float32."""
        self.pools = pools
        for pool in pools:
            pool[_ZEROS] = 0
        self._free = list(range(1, len(pools[0])))  # a heap, since a CPU's memory is taken only as it is used
        self._slots: dict[Entry, int] = {}  # of the state after its inputs, the longest unused first
        self.most_rows = (len(self._free) - 1) * 2 // 3
        """The other slots are left for snapshots."""

    def slot(self, entry: Entry | None) -> int:
        """Of the state at its end."""
        while entry is not None and entry not in self._slots:
            assert not len(entry.inputs)
            entry = entry.parent
        return _ZEROS if entry is None else self._slots[entry]

    def forget(self, entry: Entry) -> None:
        heapq.heappush(self._free, self._slots.pop(entry))

    def restore(self, rows: Sequence[Entry], unread: Collection[Entry]) -> Iterator[list[Entry]]:
        """Give each row its state. The caller prefills each list of entries, in order, before it takes the next.

        The `unread` entries, which lie on the rows' paths and have no keys and values yet, are among those.
        """
        unread = set(unread)
        starting = [row for row in rows if row not in self._slots or (unread and not unread.isdisjoint(row.path()))]
        held = set(rows)
        needed = held.union(row.parent for row in starting if row.parent)
        for entry in [entry for entry in self._slots if not entry.claims and entry not in needed]:
            self.forget(entry)

        awaited = {row: self._missing(row, unread)[0] for row in starting}  # the snapshots that they will start from
        entries: list[Entry] = []
        for place, row in enumerate(starting):
            del awaited[row]
            snapshot, missing = self._missing(row, unread)
            for entry in missing:
                if not self._take(entry, snapshot, held, awaited.values()):
                    yield from self._fill(entries)
                    self._demote_earlier_turns(starting[:place])
                    entries = []
                    held = set(rows)
                    if not self._take(entry, snapshot, held, awaited.values()):
                        self._take(entry, snapshot, held, ())
                entries.append(entry)
                unread.discard(entry)
                snapshot = entry
        yield from self._fill(entries)
        self._demote_earlier_turns(starting)
        for row in rows:  # so that one which ends has the newest snapshot
            self._slots[row] = self._slots.pop(row)

    def _demote_earlier_turns(self, rows: Sequence[Entry]) -> None:
        """They seldom get more children, so their states give way before the latest turn's and the prompt's."""
        earlier: set[Entry] = set()
        for row in rows:
            turns = [entry for entry in row.path()[:-1] if entry.claims and entry.segment.parent]
            earlier.update(turns[:-1])
        if earlier:
            self._slots = dict(sorted(self._slots.items(), key=lambda item: item[0] not in earlier))

    def _missing(self, row: Entry, unread: Collection[Entry]) -> tuple[Entry | None, list[Entry]]:
        """The deepest entry with a state that nothing unread precedes, and those after it."""
        path = [entry for entry in row.path() if len(entry.inputs) or entry is row]
        known = next((place for place, entry in enumerate(path) if entry in unread), len(path))
        while known and path[known - 1] not in self._slots:
            known -= 1
        return path[known - 1] if known else None, path[known:]

    def _take(self, entry: Entry, snapshot: Entry | None, held: set[Entry], spared: Iterable[Entry | None]) -> bool:
        """Find a slot for the entry, and hold it and the snapshot's. False if all slots are held or spared."""
        if snapshot is not None:
            held.add(snapshot)
            self._slots[snapshot] = self._slots.pop(snapshot)
        if entry not in self._slots:
            if not self._free:
                kept = held.union(spared)
                if (oldest := next((own for own in self._slots if own not in kept), None)) is None:
                    return False
                self.forget(oldest)
            self._slots[entry] = heapq.heappop(self._free)
        held.add(entry)
        return True

    def _fill(self, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
        """A row that has read nothing yet gets a copy of its parent's state."""
        yield [entry for entry in entries if len(entry.inputs)]
        if copies := [(self.slot(entry.parent), self.slot(entry)) for entry in entries if not len(entry.inputs)]:
            sources, targets = upload(np.array(copies), self.pools[0].device).T
            for pool in self.pools:
                pool[targets] = pool[sources]
