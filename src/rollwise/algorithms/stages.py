"""The two kinds of part that a method has besides its algorithm: one growth, and any number of stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rollwise.algorithms.batch import Advantages, Batch, ScoredGroup, Updates, weighted_terms
from rollwise.algorithms.buffer import Buffer
from rollwise.algorithms.checks import checked_advantages
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.metrics import answer_metrics, signal_metrics
from rollwise.errors import RollwiseError
from rollwise.rollout.judge import ScoreLeaves
from rollwise.tree import Origin, Segment, Term, Tree

FrozenLogprobs = Callable[[str, Sequence[Segment]], list[NDArray[np.float32]]]  # the engine's, by a model's name


class Part:
    """What it learns in a run changes only in `remember`, and a checkpoint holds it."""

    def __init__(self, algorithm: GRPO) -> None:
        self.algorithm = algorithm
        self.config = algorithm.config
        self.task = algorithm.task

    def group_advantages(self, tree: Tree, leaves: Sequence[Segment]) -> Advantages:
        """Ask the algorithm about those of the leaves that have a reward."""
        answers = [leaf for leaf in leaves if leaf.reward is not None]
        rewards = [answer.reward for answer in answers]
        advantages = checked_advantages(answers, self.algorithm.advantages(tree, answers)) if answers else {}
        if rewards != [answer.reward for answer in answers]:
            raise RollwiseError("advantages changed an answer's `reward`, which metrics and buffers rely on.")
        return advantages

    def remember(self, batch: Batch) -> None: ...

    def metrics(self, batch: Batch) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Growth(Part):
    """The shape of a tree, and its credit. This one is a single group, as the algorithm's own `grow` samples it."""

    replaces: ClassVar[Sequence[str]] = ()
    """The algorithm's hooks that it never calls."""

    async def grow(self, tree: Tree, score: ScoreLeaves) -> None:
        await self.algorithm.grow(tree, score)

    def advantages(self, tree: Tree) -> Advantages:
        return self.group_advantages(tree, tree.leaves())

    def trained_span(self, segment: Segment) -> list[Segment]:
        """The segments that one advantage trains: a whole answer, which for an agent is all of its turns."""
        return segment.turns()

    def terms(self, groups: Sequence[ScoredGroup]) -> list[Term]:
        """Of one optimiser step. By default the mean is over an answer's tokens, then its group, then the groups."""
        return weighted_terms(groups, self.config.credit.average, self.config.max_tokens, self.trained_span)

    def discarded_tokens(self, batch: Batch) -> int:
        origins = [origin for origin in Origin if origin is not Origin.REPLAYED]
        grown = [edge for tree in batch.trees for origin in origins for edge in tree.edges(origin)]
        kept = [part for group in batch.groups for segment in group.fresh for part in self.trained_span(segment)]
        return sum(len(segment.tokens) for segment in grown) - sum(len(segment.tokens) for segment in kept)

    def describe(self, batch: Batch) -> dict[str, float]:
        """The metrics that all methods share."""
        return answer_metrics(batch.trees, self.task.environment is not None) | signal_metrics(batch)


class Stage(Part):
    """What `NAME.enabled` adds to any algorithm. It overrides the hooks at which it acts, and calls no other stage."""

    async def grow_more(self, tree: Tree, score: ScoreLeaves) -> None:
        """After the growth."""

    def more_advantages(self, tree: Tree) -> Advantages:
        """Of the answers that `grow_more` added."""
        return {}

    def accepts(self, group: ScoredGroup) -> bool:
        return True

    def recall(self, batch: Batch) -> None: ...

    def keep(self, advantages: Advantages) -> Advantages:
        return advantages

    def consult(self, batch: Batch, frozen_logprobs: FrozenLogprobs) -> None:
        """Change the advantages of the answers that are kept, by what another model makes of them."""

    def more_terms(self, update: int) -> list[Term]:
        """For the optimiser step of this index."""
        return []

    def extra_updates(self, step: int) -> Updates:
        """Optimiser steps of its own, which follow `remember`."""
        return []


class BufferStage(Stage):
    """A stage that keeps answers from one step to the next. Its buffer is reported and saved under its name."""

    name: ClassVar[str]
    buffer: Buffer

    def metrics(self, batch: Batch) -> dict[str, float]:
        return self._named(self.buffer.metrics())

    def state_dict(self) -> dict[str, Any]:
        return self._named(self.buffer.state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.buffer.restore(self._own(state))

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self.name}/{key}": value for key, value in values.items()}

    def _own(self, state: Mapping[str, Any]) -> dict[str, Any]:
        prefix = f"{self.name}/"
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
