"""Our `auto`: sample a group only where a first answer fails, and review the successes that were hard to find.

Each part can be switched on alone. `training/watch.py` ends both where review does not carry over to other problems.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from rollwise.algorithms.batch import Advantages, Batch, Updates
from rollwise.algorithms.buffer import Buffer, Record
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.imitation import likelihood_terms
from rollwise.algorithms.rules import all_equal
from rollwise.algorithms.stages import BufferStage, Growth
from rollwise.rollout.judge import ScoreLeaves
from rollwise.tree import Origin, Segment, Tree, stream

_LEAST_NEED = 0.005  # so that answers which are known by heart still come up now and then


class Auto(GRPO):
    defaults = {"adaptive.enabled": True, "review.enabled": True}


class AdaptiveGroups(Growth):
    """One answer for each prompt, and the rest of its group only if that one could have been better."""

    replaces = ("grow",)

    def __init__(self, algorithm: GRPO) -> None:
        super().__init__(algorithm)
        self._best_reward = -math.inf  # of any correct answer so far

    async def grow(self, tree: Tree, score: ScoreLeaves) -> None:
        (first,) = await self.algorithm.writer.answers(tree, [tree.root], self.algorithm.request)
        await score(tree, [first])
        if first.correct and first.reward is not None and first.reward >= self._best_reward:
            return
        # Only hard prompts get these, so they must not count towards `reward` and `accuracy`.
        request = replace(self.algorithm.request, origin=Origin.ADDED)
        await score(
            tree, await self.algorithm.writer.answers(tree, [tree.root] * (self.config.group_size - 1), request)
        )

    def advantages(self, tree: Tree) -> Advantages:
        return self.group_advantages(tree, tree.group())

    def describe(self, batch: Batch) -> dict[str, float]:
        groups = [[answer.reward for answer in _answers(tree) if answer.reward is not None] for tree in batch.trees]
        return super().describe(batch) | {"frac_reward_zero_std": fmean(map(all_equal, groups))}

    def remember(self, batch: Batch) -> None:
        rewards = [answer.reward or 0 for tree in batch.trees for answer in _successes(tree)]
        self._best_reward = max([self._best_reward, *rewards])

    def metrics(self, batch: Batch) -> dict[str, float]:
        return {"adaptive/answers": fmean(len(_answers(tree)) for tree in batch.trees)}

    def state_dict(self) -> dict[str, Any]:
        return {"adaptive/best_reward": np.array([self._best_reward], np.float64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        (self._best_reward,) = state["adaptive/best_reward"].tolist()


class Review(BufferStage):
    """Keeps each problem's latest right answer, and imitates it the more often, the harder it was to find.

    Only new successes earn reviews. So where nothing new is found, nothing is imitated and no time is spent.
    """

    name = "review"

    def __init__(self, algorithm: GRPO) -> None:
        super().__init__(algorithm)
        count = len(self.task.problems)
        self.buffer = Buffer(1, self.config.replay.max_gb, per_problem=True)
        self._answers_per_update = self.config.review.answers or self.config.prompts
        self._needs = np.zeros(count)
        self._reviews = np.zeros(count, np.int64)  # of the answer that is stored now
        self._earned = 0.0  # reviews that are still to be taken

    def remember(self, batch: Batch) -> None:
        for tree in batch.trees:
            if successes := _successes(tree):
                self._store(tree, max(successes, key=lambda answer: answer.reward or 0))

    def extra_updates(self, step: int) -> Updates:
        size = self._answers_per_update
        most = self.config.review.updates
        count = min(int(self._earned / size), most)
        self._earned = min(self._earned - count * size, most * size + size)
        rng = np.random.default_rng(stream(self.config.seed, "review", step))
        return [likelihood_terms(self.task, self._choose(size, rng), 1 / size) for _ in range(count)]

    def state_dict(self) -> dict[str, Any]:
        own = {"needs": self._needs, "reviews": self._reviews, "earned": np.array([self._earned])}
        return super().state_dict() | self._named(own)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        own = self._own(state)
        self._needs = own["needs"].copy()
        self._reviews = own["reviews"].copy()
        (self._earned,) = own["earned"].tolist()

    def _store(self, tree: Tree, answer: Segment) -> None:
        self.buffer.add(Record.of(tree.problem, {answer: 1.0}))
        self._needs[tree.problem] = need(answer, _answers(tree))
        self._reviews[tree.problem] = 0
        self._earned += self.config.review.rate * self._needs[tree.problem]

    def _choose(self, count: int, rng: np.random.Generator) -> list[Record]:
        """Of different problems. Each review makes the next one of that answer less likely."""
        solved = np.array(self.buffer.problems(), np.int64)
        if not len(solved):
            return []
        weights = (self._needs[solved] + _LEAST_NEED) / (1 + self._reviews[solved])
        chosen = rng.choice(solved, min(count, len(solved)), replace=False, p=weights / weights.sum())
        self._reviews[chosen] += 1
        records = [self.buffer.records(problem)[0] for problem in chosen.tolist()]
        for record in records:
            record.used = True
        return records


def need(answer: Segment, group: Sequence[Segment]) -> float:
    """From 0 to 1, how much a right answer has to teach: the policy seldom writes it, and often fails the problem."""
    probability = math.exp(sum(float(turn.logprobs.sum()) for turn in answer.turns()))
    failures = [not each.correct for each in group if not each.left_out]
    return max(1 - probability, 0) * (sum(failures) + 0.5) / (len(failures) + 1)


def _answers(tree: Tree) -> list[Segment]:
    return tree.group() + tree.leaves(Origin.EXPLORED)


def _successes(tree: Tree) -> list[Segment]:
    """Without answers whose reward failed, since the score that stands in for theirs serves one step only."""
    return [answer for answer in _answers(tree) if answer.correct and answer.reward is not None and not answer.failure]
