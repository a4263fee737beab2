"""A step's groups with their advantages, and the weighted terms that the learner gets from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollwise.tree import Advantage, Segment, Term, Tree, is_nonzero

Advantages = dict[Segment, Advantage]
Updates = list[list[Term]]  # the terms of each optimiser step
TrainedSpan = Callable[[Segment], list[Segment]]


@dataclass
class ScoredGroup:
    """One tree's advantages. The loss is the sum of a mean over `fresh` and a mean over `replayed`."""

    tree: Tree
    fresh: Advantages = field(default_factory=dict)
    replayed: Advantages = field(default_factory=dict)
    original: Advantages = field(default_factory=dict)
    """`fresh` as it was before replay and filtering."""

    @property
    def storable(self) -> Advantages:
        """Without answers whose reward failed: the score that stands in for theirs serves one step only."""
        return {answer: advantage for answer, advantage in self.original.items() if not answer.failure}


@dataclass
class Batch:
    trees: list[Tree] = field(default_factory=list)
    """All that were grown, refused ones too."""
    groups: list[ScoredGroup] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """Those that all algorithms share, such as `reward` and `entropy`."""


def has_signal(advantages: Advantages) -> bool:
    return any(map(is_nonzero, advantages.values()))


def token_mean(advantage: Advantage) -> float:
    return float(advantage.mean()) if isinstance(advantage, np.ndarray) else advantage


def weighted_terms(groups: Sequence[ScoredGroup], average: str, max_tokens: int, span: TrainedSpan) -> list[Term]:
    """The terms of one optimiser step. Every denominator is fixed here, before the batch is split."""
    terms: list[Term] = []
    for side in ([group.fresh for group in groups], [group.replayed for group in groups]):
        lengths = {segment: sum(len(part.tokens) for part in span(segment)) for group in side for segment in group}
        tokens = sum(lengths.values())
        for group in side:
            for segment, advantage in group.items():
                length = {"constant": max_tokens, "sum": 1}.get(average, lengths[segment])
                divisor = tokens if average == "token" else len(groups) * len(group) * length
                terms += _terms(span(segment), advantage, 1 / divisor)
    return terms


def _terms(parts: Sequence[Segment], advantage: Advantage, weight: float) -> Iterator[Term]:
    start = 0
    for part in parts:
        end = start + len(part.tokens)
        yield Term(part, advantage[start:end] if isinstance(advantage, np.ndarray) else advantage, weight)
        start = end
