"""The hooks of an algorithm, and the order in which a step calls them. `grpo.py` fills in the essential ones."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rollwise import settings
from rollwise.algorithms.batch import Advantages, Batch, ScoredGroup
from rollwise.algorithms.checks import check_groups, checked_advantages
from rollwise.algorithms.metrics import answer_metrics, signal_metrics
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.errors import RollwiseError
from rollwise.inference.request import Request
from rollwise.learner.objective import TokenBatch
from rollwise.ledger import Ledger
from rollwise.rollout.curriculum import Curriculum
from rollwise.rollout.growth import grow
from rollwise.rollout.judge import Score
from rollwise.rollout.task import Task
from rollwise.rollout.writers import writer_for
from rollwise.tree import Advantage, Author, Origin, Segment, Term, Tokens, Tree, stream

if TYPE_CHECKING:
    from torch import Tensor

    from rollwise.inference.sampler import Sampler

Updates = list[list[Term]]  # the terms of each optimiser step


@dataclass(frozen=True)
class Context:
    """What an algorithm is given to work with."""

    config: AlgorithmSettings
    task: Task
    curriculum: Curriculum
    ledger: Ledger


class Algorithm(ABC):
    """A step may be abandoned at any point before `remember`, so no earlier hook may change lasting state."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of the run that this algorithm implies, under their dotted keys. A recipe or a flag overrides them."""

    class Settings(settings.Settings):
        """Its own settings, which a run gives as `algorithm.NAME`."""

    def __init__(self, context: Context) -> None:
        self.config = config = context.config
        self.settings: Any = self.Settings.checked(config.algorithm)
        self.task = context.task
        self.curriculum = context.curriculum
        self.ledger = context.ledger
        self.writer = writer_for(self.task, self.ledger)
        self.request = Request(config.sampling.temperature, config.max_tokens, config.sampling.stop)

    # The hooks, in the order of a step.

    def draw(self, position: int, count: int) -> Sequence[int]:
        """The indices of the next `count` problems. `position` is how many the run has drawn so far."""
        return self.curriculum.upcoming(position, count)

    @abstractmethod
    async def grow(self, tree: Tree, score: Score) -> None:
        """Sample answers below `tree.root`, and score them."""

    @abstractmethod
    def advantages(self, tree: Tree, answers: Sequence[Segment]) -> Sequence[Advantage]:
        """For each answer of one group, a number, or an array with a number for each of its tokens."""

    def tree_advantages(self, tree: Tree) -> Advantages:
        """The advantages of a whole tree. By default its answers are one group."""
        return self.group_advantages(tree, tree.leaves())

    def accepts(self, group: ScoredGroup) -> bool:
        """Whether to train on a group. In place of one that is refused, another problem is drawn."""
        return True

    def revise(self, batch: Batch) -> None:  # noqa: B027
        """Change advantages in view of the whole batch."""

    def recall(self, batch: Batch) -> None:  # noqa: B027
        """Bring stored answers back, into each group's `replayed`."""

    def keep(self, advantages: Advantages) -> Advantages:
        """Those of a group's fresh answers that are trained."""
        return advantages

    def updates(self, batch: Batch, step: int) -> Updates:
        """The terms of each optimiser step. A mini-batch holds whole groups, which keeps prefixes shared."""
        return [self.loss_terms(groups) for groups in self._mini_batches(batch, step)]

    @abstractmethod
    def loss_terms(self, groups: Sequence[ScoredGroup]) -> list[Term]:
        """Each trained segment of one optimiser step, with its advantage and the weight of its tokens in the loss."""

    @staticmethod
    @abstractmethod
    def loss(tokens: TokenBatch, config: AlgorithmSettings) -> Tensor:
        """The loss of each token. Every rank calls it on parts of the batch, so it sees no state."""

    def remember(self, batch: Batch) -> None:  # noqa: B027
        """Update lasting state, once the step's updates are taken."""

    def extra_updates(self, step: int) -> Updates:
        """Optimiser steps that follow `remember`."""
        return []

    def metrics(self, batch: Batch) -> dict[str, float]:
        """More columns for the step's line of metrics."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """The lasting state, as numbers and NumPy arrays, for a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up what `state_dict` gave."""

    # What hooks and the training loop call.

    def group_advantages(self, tree: Tree, leaves: Sequence[Segment]) -> Advantages:
        """Ask `advantages` about the leaves that have a reward."""
        answers = [leaf for leaf in leaves if leaf.reward is not None]
        rewards = [answer.reward for answer in answers]
        advantages = checked_advantages(answers, self.advantages(tree, answers)) if answers else {}
        if rewards != [answer.reward for answer in answers]:
            raise RollwiseError("advantages changed an answer's `reward`, which metrics and buffers rely on.")
        return advantages

    def attach(self, tree: Tree, tokens: Tokens, logprobs: NDArray[np.float32], version: int) -> Segment:
        """A stored answer under a prompt, for `recall` to put into `replayed`."""
        return Segment(
            np.asarray(tokens, np.int32),
            tree.root,
            Author.POLICY,
            logprobs=np.asarray(logprobs, np.float32),
            temperature=self.request.temperature,
            version=version,
            origin=Origin.REPLAYED,
        )

    def trained_span(self, segment: Segment) -> list[Segment]:
        """The segments that one advantage trains: a whole answer, which for an agent is all of its turns."""
        return segment.turns()

    def roll_out(self, sampler: Sampler, draw: Callable[[int], list[Tree]], score: Score) -> Batch:
        """A step's trees, grown and scored, with what is replayed and without what is filtered."""
        batch = self._sample(sampler, draw, score)
        if self.revise(batch) is not None:  # type: ignore[func-returns-value]
            raise RollwiseError("revise must change each group's `fresh` in place, and return nothing.")
        for group in batch.groups:
            group.original = dict(group.fresh)
        self.recall(batch)
        for group in batch.groups:
            group.fresh = self.keep(group.fresh)
        check_groups(batch.groups, self.trained_span)
        self._count_discarded(batch)
        batch.metrics = answer_metrics(batch.trees, self.task.environment is not None) | signal_metrics(batch)
        return batch

    def _sample(self, sampler: Sampler, draw: Callable[[int], list[Tree]], score: Score) -> Batch:
        wanted = self.config.problems_per_step
        most = math.ceil(wanted * self.config.resample.limit)
        batch = Batch()
        while len(batch.groups) < wanted and len(batch.trees) < most:
            accepted_share = (len(batch.groups) + 1) / (len(batch.trees) + 1)  # a hopeful estimate
            needed = math.ceil((wanted - len(batch.groups)) / accepted_share)
            trees = draw(min(needed, wanted, most - len(batch.trees)))
            if not trees:
                break
            with self.ledger.timed("sample"):
                grow(sampler, [self.grow(tree, score) for tree in trees])
            if not any(leaf.parts or leaf.reward is not None for tree in trees for leaf in tree.leaves()):
                raise RollwiseError("grow scored no answer. End it with `await score(tree, answers)`.")
            batch.trees += trees
            batch.groups += filter(self.accepts, [ScoredGroup(tree, self.tree_advantages(tree)) for tree in trees])
        del batch.groups[wanted:]
        return batch

    def _count_discarded(self, batch: Batch) -> None:
        origins = [origin for origin in Origin if origin is not Origin.REPLAYED]
        grown = [edge for tree in batch.trees for origin in origins for edge in tree.edges(origin)]
        kept = [part for group in batch.groups for segment in group.fresh for part in self.trained_span(segment)]
        self.ledger.add("tokens/discarded", sum(len(s.tokens) for s in grown) - sum(len(s.tokens) for s in kept))

    def _mini_batches(self, batch: Batch, step: int) -> Iterator[list[ScoredGroup]]:
        groups = [group for group in batch.groups if group.fresh or group.replayed]
        rng = np.random.default_rng(stream(self.config.seed, "batches", step))
        for _ in range(self.config.optim.passes):
            for part in np.array_split(rng.permutation(len(groups)), self.config.optim.mini_batches):
                yield [groups[index] for index in sorted(part)]
