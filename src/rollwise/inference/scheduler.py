"""The built-in sampler: continuous batching, in which answers that agree so far are one row with one set of pages."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from rollwise.backends.base import Policy, Runner
from rollwise.backends.kv_cache import PAGE, Entry, pages_for, spans_of
from rollwise.backends.sampling import Drawn
from rollwise.errors import RollwiseError
from rollwise.inference.prefix_tree import PrefixTree
from rollwise.inference.sampler import SampledSequence, Sampler
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.tree import Finish, Segment

_FIRST_BURST = 2  # tokens


@dataclass(eq=False, slots=True)
class _Row:
    """Sequences whose next tokens have one distribution. Each draws from it with its own key."""

    sequences: list[SampledSequence]
    entry: Entry
    """What they have read since the row began."""
    pages: list[int] = field(default_factory=list)
    """Of its whole path, while it runs."""


class TreeSampler(Sampler):
    def __init__(self, policy: Policy, truncation: Truncation, ledger: Ledger) -> None:
        super().__init__(policy, truncation, ledger)
        self._running: list[_Row] = []  # oldest first, so that relatives are neighbours
        self._queued: deque[_Row] = deque()
        self._unstarted: dict[Hashable, _Row] = {}  # the queued rows that a new sequence can join
        self._runner: Runner
        self._prefixes: PrefixTree

    @property
    def stride(self) -> int:
        return self._runner.stride

    @contextmanager
    def session(self) -> Iterator[None]:
        runner = self.policy.backend.runner(self.policy)  # anew, since a resumed run goes back to its own kernels
        assert runner is not None
        self._runner = runner
        self._prefixes = PrefixTree()
        try:
            with self._runner.session(self.ledger):
                yield
        finally:
            self._running.clear()
            self._queued.clear()
            self._unstarted.clear()
            self._waiting.clear()

    def step(self) -> list[Segment]:
        self._queue()
        self._admit()
        counts = self._make_room()
        rows = self._running
        drafts = [row.sequences for row in rows]
        draws = iter(self._runner.advance(drafts, [row.pages for row in rows], counts, self.truncation))
        self.ledger.add("tokens/decoded", sum(counts))
        finished: list[Segment] = []
        self._running = []
        for row in rows:
            self._write(row, [next(draws) for _ in row.sequences])
            finished += [sequence.segment for sequence in row.sequences if sequence.segment.finish]
            self._running += self._successors(row)
        while len(self._running) > self._most_rows:
            self._suspend_youngest()
        return finished

    @property
    def _most_rows(self) -> int:
        states = self._runner.cache.states
        return min(self.width, states.most_rows) if states else self.width

    def _queue(self) -> None:
        """Put each new sequence into a row."""
        self._prefixes.add_prompts(sequence.segment.path()[0] for sequence in self._waiting)
        while self._waiting:
            sequence = self._waiting.popleft()
            assert sequence.segment.parent is not None
            above = self._prefixes.tip(sequence.segment.parent)
            key = (above, _next_read(sequence))
            if key not in self._unstarted:
                self._unstarted[key] = _Row([], Entry(sequence.segment, above, claims=0))
                _claim(self._unstarted[key].entry, 1)
                self._queued.append(self._unstarted[key])
            self._unstarted[key].sequences.append(sequence)

    def _admit(self) -> None:
        """Start queued rows, in order, while there is a spare page for every running one.

        A row that starts counts once for each of its sequences, since they may part at once.
        """
        cache = self._runner.cache
        unread: list[Entry] = []
        expected = len(self._running)
        while self._queued and expected < self._most_rows:
            row = self._queued[0]
            needed = self._pages_to_start(row)
            if self._running and needed + expected + len(row.sequences) - 1 > cache.available:
                break
            if needed > cache.available:
                self._join_path(row)
            path = row.entry.path()
            for entry in path:  # all first, lest one evict another
                cache.pin(entry)
            _claim(row.entry, -1)
            for entry in path:
                if entry.length < len(entry.inputs):
                    cache.append(entry, len(entry.inputs))
                    unread.append(entry)
            row.pages = [page for entry in path for page in entry.pages]
            self._running.append(self._queued.popleft())
            self._unstarted.pop((row.entry.parent, _next_read(row.sequences[0])), None)
            expected += len(row.sequences)
        for entries in cache.to_prefill([row.entry for row in self._running], unread):
            self._prefill(entries)

    def _pages_to_start(self, row: _Row) -> int:
        *above, own = row.entry.path()
        return sum(map(self._runner.cache.cost, above)) + pages_for(len(own.inputs) + 1)

    def _join_path(self, row: _Row) -> None:
        """Each entry begins a page, so a path that does not fit the cache may still do so as a single entry."""
        cache = self._runner.cache
        self._unstarted.pop((row.entry.parent, _next_read(row.sequences[0])), None)
        row.entry = Entry(row.entry.segment, None, np.concatenate([entry.inputs for entry in row.entry.path()]))
        if self._pages_to_start(row) > cache.available:
            raise RollwiseError(
                f"The cache holds {cache.capacity * PAGE} tokens, and one answer with its prompt needs "
                f"more than that. Raise engine.cache_gb, or lower max_tokens."
            )

    def _prefill(self, entries: Sequence[Entry]) -> None:
        spans = [span for entry in entries for span in spans_of(entry)]
        start = count = 0
        for end, span in enumerate(spans, 1):
            count += len(span.tokens)
            if count >= self._runner.prefill_tokens or end == len(spans):
                self._runner.prefill(spans[start:end])
                self.ledger.add("tokens/prefilled", count)
                start = end
                count = 0

    def _make_room(self) -> list[int]:
        """Give each running row slots for its next tokens, and say how many. Without one, the youngest wait."""
        cache = self._runner.cache
        burst = self._burst()
        counts: list[int] = []
        while len(counts) < len(self._running):
            row = self._running[len(counts)]
            spare = -row.entry.length % PAGE
            if not spare and not cache.available:
                self._suspend_youngest()
                self.ledger.add("evictions", 1)
                if not self._running:
                    self._admit()
                continue
            left = min(sequence.left for sequence in row.sequences)
            counts.append(min(burst, left, spare + PAGE * cache.available))
            cache.append(row.entry, counts[-1])
            if counts[-1] > spare:
                row.pages.append(row.entry.pages[-1])
        return counts

    def _burst(self) -> int:
        """A row that splits loses the rest of its burst. Most split early, so bursts begin short, and double."""
        if self.stride == 1 or all(len(row.sequences) == 1 for row in self._running):
            return self.stride
        longest = max(len(row.sequences[0].tokens) for row in self._running)
        return min(self.stride, max(longest, _FIRST_BURST))

    def _write(self, row: _Row, draws: Sequence[Sequence[Drawn]]) -> None:
        """Keep the draws of each sequence up to where one of them ends, or differs from the others."""
        first = row.sequences[0]
        read = []
        for step in zip(*draws, strict=True):
            read.append(first.last)
            is_over = False
            for sequence, drawn in zip(row.sequences, step, strict=True):
                self._append(sequence, *drawn)
                is_over |= sequence.segment.finish is not None or sequence.last != first.last
            if is_over:
                break
        row.entry.inputs = np.concatenate([row.entry.inputs, read], dtype=np.int32)

    def _successors(self, row: _Row) -> list[_Row]:
        """The rows in which its unfinished sequences go on."""
        cache = self._runner.cache
        entry = row.entry
        lost = entry.length - len(entry.inputs)
        if lost:
            held = len(entry.pages)
            cache.take_back(entry, lost)
            row.pages[-held:] = entry.pages
            if cache.states:  # it has read those tokens too
                cache.states.forget(entry)
        groups: dict[Hashable, list[SampledSequence]] = {}
        is_forked = False
        for sequence in row.sequences:
            if not sequence.segment.finish:
                groups.setdefault(_next_read(sequence), []).append(sequence)
            elif sequence.segment.finish is Finish.EDGE or sequence.request.continued:
                self._prefixes.add(sequence.segment, entry)
                _claim(entry, 1)
                is_forked = True
        if len(groups) == 1 and not is_forked:
            (row.sequences,) = groups.values()
            return [row]

        successors = []
        for group in groups.values():
            # Where a split costs more of a burst than merging has saved, the sequences go on alone.
            has_paid = len(entry.inputs) * len(group) > lost
            for sequences in [group] if has_paid else [[sequence] for sequence in group]:
                successors.append(_Row(sequences, Entry(sequences[0].segment, entry, claims=0), row.pages.copy()))
                for above in successors[-1].entry.path():
                    cache.pin(above)
        self._unpin(row)
        return successors

    def _suspend_youngest(self) -> None:
        self._queued.appendleft(row := self._running.pop())
        _claim(row.entry, 1)
        self._unpin(row)

    def _unpin(self, row: _Row) -> None:
        for entry in reversed(row.entry.path()):
            self._runner.cache.unpin(entry)


def _claim(tip: Entry, change: int) -> None:
    """A queued row claims its path, and so does a segment that may get children."""
    for entry in tip.path():
        entry.claims += change


def _next_read(sequence: SampledSequence) -> Hashable:
    """After the same inputs, sequences that are alike in this have the same distribution, and the same log-probs."""
    return sequence.last, sequence.temperature, sequence.segment.temperature
