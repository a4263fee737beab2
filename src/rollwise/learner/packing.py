"""Splitting the terms of an update into micro-batches that fit a token budget."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rollwise.models.prefixes import alike_together, shared_inputs
from rollwise.tree import Segment, Term

_WORTH_A_PASS = 64  # tokens
_RECOMPUTED = 4 / 3  # a backward pass costs two forward ones


@dataclass
class MicroBatch:
    terms: list[Term] = field(default_factory=list)
    """In the order of `depth_first`."""
    size: int = 0
    """The inputs of all their paths, where each leaves out what it shares with the one before."""
    known: int = 0
    """The inputs at the start of every prompt that another pass has computed."""

    def cost(self, terms: Sequence[Term]) -> int:
        """What they would add to its size."""
        segments = [term.segment for term in (*self.terms[-1:], *terms)]
        shared = sum(itertools.starmap(shared_inputs, itertools.pairwise(segments)))
        return sum(term.segment.end - 1 for term in terms) - shared - (0 if self.terms else self.known)


def cheapest_split(terms: Sequence[Term], budget: int, recomputed_budget: int, known: int = 0) -> list[MicroBatch]:
    """A batch above the budget computes its layers twice, which may cost less than a long prompt in each of many."""

    def work(batches: Sequence[MicroBatch]) -> float:
        return sum(batch.size * (_RECOMPUTED if batch.size > budget else 1) for batch in batches)

    kept = list(micro_batches(terms, budget, known))
    if len(kept) == 1 or recomputed_budget <= budget:
        return kept
    return min(kept, list(micro_batches(terms, recomputed_budget, known)), key=work)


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
            cost = batch.cost([term])
            alone = term.segment.end - 1 - known
            # What lies on the term's own path would only be copied into the next micro-batch.
            if cost and batch.size + cost > max(budget, alone):
                yield batch
                batch = MicroBatch(known=known)
                cost = alone
            batch.terms.append(term)
            batch.size += cost
    if batch.terms:
        yield batch


def prefix_length(terms: Sequence[Term]) -> int:
    """The inputs that all the terms' prompts begin with; or 0, if their own pass would not pay or needs pictures."""
    first, *_ = roots = list(dict.fromkeys(term.segment.path()[0] for term in terms))
    length = min(shared_inputs(first, root) for root in roots)
    return length if length >= _WORTH_A_PASS and not first.images else 0


def depth_first(terms: Sequence[Term]) -> Iterator[list[Term]]:
    """The terms of each tree, in the order of its trie: answers that begin alike are neighbours."""
    by_segment: dict[Segment, list[Term]] = {}
    for term in terms:
        by_segment.setdefault(term.segment, []).append(term)
    for tree in alike_together(by_segment):
        yield [term for segment in tree for term in by_segment[segment]]
