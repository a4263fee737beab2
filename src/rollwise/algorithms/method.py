"""A method as a run holds it: an algorithm, a growth and stages, which it asks in that order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwise.algorithms.batch import Batch, ScoredGroup, Updates
from rollwise.algorithms.checks import check_groups, checked_problems
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.own import StateWatch
from rollwise.algorithms.stages import FrozenLogprobs, Growth, Part, Stage
from rollwise.errors import RollwiseError
from rollwise.rollout.growth import grow
from rollwise.rollout.judge import ScoreLeaves
from rollwise.tree import Tree, stream

if TYPE_CHECKING:
    from rollwise.inference.sampler import Sampler


class Method:
    def __init__(self, algorithm: GRPO, growth: Growth, stages: Sequence[Stage]) -> None:
        self.algorithm = algorithm
        self.growth = growth
        self.stages = stages
        self._config = algorithm.config
        self._ledger = algorithm.ledger
        self._parts: list[GRPO | Part] = [algorithm, growth, *stages]
        self._selectors: list[GRPO | Stage] = [algorithm, *stages]
        self._watch = StateWatch(algorithm)

    def new_batch(self) -> Batch:
        self._watch.begin_step()
        return Batch()

    def draw(self, batch: Batch, position: int, left: float) -> list[int]:
        """Problems for the groups that the batch lacks; none once it is full, or `resample.limit` is reached.

        The run has drawn `position` so far, and may draw `left` more.
        """
        wanted = self._config.problems_per_step
        most = math.ceil(wanted * self._config.resample.limit)
        accepted_share = (len(batch.groups) + 1) / (len(batch.trees) + 1)  # a hopeful estimate
        needed = math.ceil((wanted - len(batch.groups)) / accepted_share)
        count = int(min(needed, wanted, most - len(batch.trees), left))
        if count <= 0:
            return []
        return checked_problems(self.algorithm.draw(position, count), count, len(self.algorithm.task.problems))

    def grow(self, trees: Sequence[Tree], sampler: Sampler, score: ScoreLeaves) -> None:
        """All trees side by side. Each has its leaves scored when it needs to know how they did."""
        if self._config.supervised:
            return
        with self._ledger.timed("sample"):
            grow(sampler, [self._grow_one(tree, score) for tree in trees])
        is_scored = any(leaf.parts or leaf.reward is not None for tree in trees for leaf in tree.leaves())
        if not (is_scored or self._config.teacher_only):
            raise RollwiseError("grow scored no answer. End it with `await score(tree, answers)`.")

    def credit(self, batch: Batch, trees: Sequence[Tree]) -> None:
        """Give the trees' answers their advantages, and add the groups that all parts accept to the batch."""
        groups = [ScoredGroup(tree, self.growth.advantages(tree)) for tree in trees]
        for group in groups:
            for stage in self.stages:
                group.fresh |= stage.more_advantages(group.tree)
        batch.trees += trees
        batch.groups += [group for group in groups if all(part.accepts(group) for part in reversed(self._selectors))]
        del batch.groups[self._config.problems_per_step :]

    def revise(self, batch: Batch) -> None:
        if self.algorithm.revise(batch) is not None:  # type: ignore[func-returns-value]
            raise RollwiseError("revise must change each group's `fresh` in place, and return nothing.")
        for group in batch.groups:
            group.original = dict(group.fresh)

    def replay(self, batch: Batch) -> None:
        for part in self._selectors:
            part.recall(batch)

    def filter(self, batch: Batch) -> None:
        """After it the batch is what will be trained, and has its metrics."""
        for part in self._selectors:
            for group in batch.groups:
                group.fresh = part.keep(group.fresh)
        check_groups(batch.groups, self.growth.trained_span)
        self._ledger.add("tokens/discarded", self.growth.discarded_tokens(batch))
        batch.metrics = self.growth.describe(batch)

    def consult(self, batch: Batch, frozen_logprobs: FrozenLogprobs) -> None:
        """It comes last, so that filters and buffers go by the reward alone."""
        for stage in self.stages:
            stage.consult(batch, frozen_logprobs)

    def updates(self, batch: Batch, step: int) -> Updates:
        """The terms of each optimiser step."""
        updates = [self.growth.terms(groups) for groups in self._mini_batches(batch, step)]
        for index, terms in enumerate(updates):
            for stage in self.stages:
                terms += stage.more_terms(index)
        return updates

    def remember(self, batch: Batch) -> None:
        self._watch.check_unchanged()
        self.algorithm.curriculum.observe(batch.trees)
        self._watch.remember(batch)
        for part in (self.growth, *self.stages):
            part.remember(batch)

    def extra_updates(self, step: int) -> Updates:
        return [terms for stage in self.stages for terms in stage.extra_updates(step)]

    def metrics(self, batch: Batch) -> dict[str, float]:
        return {name: value for part in self._parts for name, value in part.metrics(batch).items()}

    def state_dict(self) -> dict[str, Any]:
        own = {name: value for part in self._parts for name, value in part.state_dict().items()}
        return own | self._watch.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watch.load_state_dict(state)
        for part in self._parts:
            part.load_state_dict(state)

    async def _grow_one(self, tree: Tree, score: ScoreLeaves) -> None:
        await self.growth.grow(tree, score)
        for stage in self.stages:
            await stage.grow_more(tree, score)

    def _mini_batches(self, batch: Batch, step: int) -> Iterator[list[ScoredGroup]]:
        """Each holds whole groups, which keeps prefixes shared."""
        groups = [group for group in batch.groups if group.fresh or group.replayed]
        rng = np.random.default_rng(stream(self._config.seed, "batches", step))
        for _ in range(self._config.optim.passes):
            for part in np.array_split(rng.permutation(len(groups)), self._config.optim.mini_batches):
                yield [groups[index] for index in sorted(part)]
