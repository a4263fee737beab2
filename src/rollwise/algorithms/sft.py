"""Supervised fine-tuning, as a warm start: raise the likelihood of what the assistant wrote in each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rollwise.algorithms.batch import Advantages, Batch, ScoredGroup
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.algorithms.stages import Growth
from rollwise.learner.objective import TokenBatch
from rollwise.rollout.demonstrations import SupervisedTask
from rollwise.tree import Segment, Term, Tree

if TYPE_CHECKING:
    from torch import Tensor


class SFT(GRPO):
    defaults = {"samples": 1, "credit.average": "token"}

    @staticmethod
    def loss(tokens: TokenBatch, config: AlgorithmSettings) -> Tensor:
        return -tokens.logprobs


class Demonstrations(Growth):
    """Nothing is sampled or scored. A group is one row's turns, each with an advantage of 1."""

    task: SupervisedTask

    def advantages(self, tree: Tree) -> Advantages:
        return dict.fromkeys(self.task.demonstrations[tree.problem].turns(self.task.prompter), 1.0)

    def trained_span(self, segment: Segment) -> list[Segment]:
        return [segment]

    def terms(self, groups: Sequence[ScoredGroup]) -> list[Term]:
        return [replace(term, imitated=True) for term in super().terms(groups)]

    def discarded_tokens(self, batch: Batch) -> int:
        return 0

    def describe(self, batch: Batch) -> dict[str, float]:
        return {"reward": math.nan}
