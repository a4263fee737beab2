"""On-policy distillation: the policy writes the answers, and a frozen teacher grades every token of them.

A token's advantage is the teacher's log-prob less the policy's. In expectation, that follows the gradient of the
reverse KL divergence at each position that the policy visits.
"""

import numpy as np

from rollwise.algorithms.batch import Advantages, Batch
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.metrics import signal_metrics
from rollwise.algorithms.stages import FrozenLogprobs, Growth, Stage
from rollwise.tree import Tree


class Distill(GRPO):
    defaults = {"distill.enabled": True, "credit.average": "token"}


class UnscoredGroup(Growth):
    """For a teacher alone. No reward is asked, so every answer starts without an advantage."""

    def advantages(self, tree: Tree) -> Advantages:
        return {answer: 0.0 for answer in tree.leaves() if answer.written}


class Distillation(Stage):
    """Adds the teacher's advantages to those of fresh answers. Stored ones are off-policy, and keep the reward's."""

    def __init__(self, algorithm: GRPO, growth: Growth) -> None:
        super().__init__(algorithm)
        self._span = growth.trained_span

    def consult(self, batch: Batch, frozen_logprobs: FrozenLogprobs) -> None:
        settings = self.config.distill
        assert settings.teacher is not None
        turns = [turn for group in batch.groups for answer in group.fresh for turn in self._span(answer)]
        if not turns:
            return
        with self.algorithm.ledger.timed("teacher"):
            logprobs = frozen_logprobs(settings.teacher, turns)
        log_ratios = {turn: teachers - turn.logprobs for turn, teachers in zip(turns, logprobs, strict=True)}
        for group in batch.groups:
            for answer in group.fresh:
                own = np.concatenate([log_ratios[turn] for turn in self._span(answer)], dtype=np.float64)
                group.fresh[answer] = group.fresh[answer] + settings.weight * own
        batch.metrics |= signal_metrics(batch)
        batch.metrics["distill/kl"] = -float(np.concatenate(list(log_ratios.values())).mean())
