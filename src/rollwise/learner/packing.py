"""Splitting the terms of an update into micro-batches that fit a token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rollwise.models.prefixes import alike_together, shared_inputs
from rollwise.tree import Segment, Term

_WORTH_A_PASS = 64  # tokens


@dataclass
class MicroBatch:
    terms: list[Term] = field(default_factory=list)
    segments: dict[Segment, None] = field(default_factory=dict)
    """The terms' segments and all their ancestors, depth first."""
    size: int = 0
    known: int = 0
    """The inputs at the start of every prompt that another pass has computed."""
    last_prompt: Segment | None = None

    def missing(self, term: Term) -> list[Segment]:
        return [segment for segment in term.segment.path() if segment not in self.segments]

    def cost(self, terms: Sequence[Term]) -> int:
        """For terms of one tree."""
        return sum(map(self._cost, {segment for term in terms for segment in self.missing(term)}))

    def add(self, term: Term) -> None:
        for segment in self.missing(term):
            self.segments[segment] = None
            self.size += self._cost(segment)
            if segment.parent is None:
                self.last_prompt = segment
        self.terms.append(term)

    def _cost(self, segment: Segment) -> int:
        if segment.parent is not None:
            return len(segment.tokens)
        return len(segment.tokens) - (shared_inputs(self.last_prompt, segment) if self.last_prompt else self.known)


def micro_batches(terms: Sequence[Term], budget: int, known: int = 0) -> Iterator[MicroBatch]:
    """Every term is in one micro-batch, so an ancestor that is copied into others carries its loss once.

    A tree stays whole if it fits the budget. A single path above the budget has a micro-batch to itself.
    """
    batch = MicroBatch(known=known)
    for tree in depth_first(terms):
        if batch.terms and MicroBatch(known=known).cost(tree) <= budget < batch.size + batch.cost(tree):
            yield batch
            batch = MicroBatch(known=known)
        for term in tree:
            # What lies on the term's own path would only be copied into the next micro-batch.
            if batch.size + (cost := batch.cost([term])) > max(budget, term.segment.end - known) and cost:
                yield batch
                batch = MicroBatch(known=known)
            batch.add(term)
    if batch.terms:
        yield batch


def prefix_length(terms: Sequence[Term]) -> int:
    """The inputs that all the terms' prompts begin with; or 0, if a pass of their own would not pay."""
    first, *_ = roots = list(dict.fromkeys(term.segment.path()[0] for term in terms))
    length = min(shared_inputs(first, root) for root in roots)
    return length if length >= _WORTH_A_PASS else 0


def depth_first(terms: Sequence[Term]) -> Iterator[list[Term]]:
    by_segment: dict[Segment, list[Term]] = {}
    for term in terms:
        by_segment.setdefault(term.segment, []).append(term)
    for root in alike_together(dict.fromkeys(segment.path()[0] for segment in by_segment)):
        yield [term for segment in root.walk() for term in by_segment.get(segment, ())]
