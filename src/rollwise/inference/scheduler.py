"""The built-in sampler: continuous batching over a cache that holds each segment once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rollwise.backends.base import Policy, Runner
from rollwise.backends.kv_cache import PAGE, Span, pages_for, spans_of
from rollwise.errors import RollwiseError
from rollwise.inference.prefix_tree import PrefixTree
from rollwise.inference.sampler import SampledSequence, Sampler
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.tree import Finish, Segment


class TreeSampler(Sampler):
    def __init__(self, policy: Policy, truncation: Truncation, ledger: Ledger) -> None:
        super().__init__(policy, truncation, ledger)
        self._running: dict[SampledSequence, list[int]] = {}  # the pages of each sequence's path; oldest sequence first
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
            self._waiting.clear()

    def step(self) -> list[Segment]:
        self._admit()
        counts = self._make_room()
        sequences = list(self._running)
        self._advance(sequences, counts)
        finished = [sequence for sequence in sequences if sequence.segment.finish]
        for sequence in finished:
            self._retire(sequence)
        return [sequence.segment for sequence in finished]

    def _admit(self) -> None:
        """Start waiting sequences, in order, while there is a spare page for every running one."""
        cache = self._runner.cache
        spans: list[Span] = []
        while self._waiting and len(self._running) < self.policy.settings.max_rows:
            sequence = self._waiting[0]
            path = self._path(sequence)
            lengths = [max(segment.end - 1, 0) - segment.input_start for segment in path]
            needed = sum(map(cache.cost, path[:-1], lengths)) + pages_for(lengths[-1] + 1)
            if needed + len(self._running) > cache.available:
                if self._running:
                    break
                raise RollwiseError(
                    f"The cache holds {cache.capacity * PAGE} tokens, and one answer with its prompt needs "
                    f"more than that. Raise engine.cache_gb, or lower max_tokens."
                )
            entries = [cache.pin(segment) for segment in path]  # all first, lest one evict another
            for depth, (segment, entry) in enumerate(zip(path, entries, strict=True)):
                if entry.length < lengths[depth]:
                    cache.append(entry, lengths[depth])
                    spans += spans_of(segment, entries[: depth + 1])
            self._running[self._waiting.popleft()] = [page for entry in entries for page in entry.pages]
        self._prefill(spans)

    def _path(self, sequence: SampledSequence) -> list[Segment]:
        return self._prefixes.path(sequence.segment, (other.segment for other in self._waiting))

    def _prefill(self, spans: Sequence[Span]) -> None:
        start = count = 0
        for end, span in enumerate(spans, 1):
            count += len(span.tokens)
            if count >= self._runner.prefill_tokens or end == len(spans):
                self._runner.prefill(spans[start:end])
                self.ledger.add("tokens/prefilled", count)
                start = end
                count = 0

    def _advance(self, sequences: Sequence[SampledSequence], counts: Sequence[int]) -> None:
        """Have the runner draw tokens for each sequence, and drop any that follow its end."""
        cache = self._runner.cache
        draws = self._runner.advance(sequences, list(self._running.values()), counts, self.truncation)
        for sequence, drawn in zip(sequences, draws, strict=True):
            for kept, own in enumerate(drawn, 1):
                self._append(sequence, *own)
                if sequence.segment.finish:
                    cache.take_back(cache.entries[sequence.segment], len(drawn) - kept)
                    break

    def _make_room(self) -> list[int]:
        """Give each running sequence slots for its next tokens, and say how many. Without one, the youngest wait."""
        cache = self._runner.cache
        stride = self.stride
        counts = []
        for sequence, pages in list(self._running.items()):
            if sequence not in self._running:
                break
            entry = cache.entries[sequence.segment]
            spare = -entry.length % PAGE
            while not spare and not cache.available and sequence in self._running:
                self._preempt(next(reversed(self._running)))
            if sequence in self._running:
                counts.append(min(stride, sequence.left, spare + PAGE * cache.available))
                cache.append(entry, counts[-1])
                if counts[-1] > spare:
                    pages.append(entry.pages[-1])
        if not self._running:
            self._admit()  # says why the last sequence does not fit
        return counts

    def _preempt(self, sequence: SampledSequence) -> None:
        sequence.publish()
        self._retire(sequence)
        self._waiting.appendleft(sequence)
        self.ledger.add("evictions", 1)

    def _retire(self, sequence: SampledSequence) -> None:
        del self._running[sequence]
        for segment in reversed(self._path(sequence)):
            self._runner.cache.unpin(segment)
        if sequence.segment.finish is not Finish.EDGE and not sequence.request.continued:
            self._runner.cache.drop(sequence.segment)
