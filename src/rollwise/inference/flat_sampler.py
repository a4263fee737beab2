"""The sampler for a backend that keeps no state between segments."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from rollwise.backends.flat import generate
from rollwise.backends.sampling import draw_rows
from rollwise.inference.sampler import Sampler
from rollwise.tree import Segment


class FlatSampler(Sampler):
    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._waiting.clear()

    def step(self) -> list[Segment]:
        # Siblings go together: they need no padding, which recurrent layers would read.
        sequences = [self._waiting.popleft()]
        parent = sequences[0].segment.parent
        assert parent is not None
        while self._waiting and self._waiting[0].segment.parent is parent and len(sequences) < self.width:
            sequences.append(self._waiting.popleft())

        def advance(logits: Tensor) -> None:
            live = {place: sequence for place, sequence in enumerate(sequences) if not sequence.segment.finish}
            draws = draw_rows([[sequence] for sequence in live.values()], logits[list(live)], self.truncation)
            self.ledger.add("tokens/decoded", len(sequences))  # `generate` keeps the finished ones too
            for sequence, drawn in zip(live.values(), draws, strict=True):
                self._append(sequence, *drawn)

        self.ledger.add("tokens/prefilled", len(sequences) * parent.end)
        generate(self.policy, parent, sequences, max(sequence.room for sequence in sequences), advance)
        return [sequence.segment for sequence in sequences]
