"""GRPO (arXiv 2402.03300): sample a group of answers, and move towards those that scored above the others.

Every algorithm derives from this one, and overrides the hooks in which it differs. They stand in the order of a step.
A step may be abandoned at any point before `remember`, so no earlier hook may change lasting state.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rollwise import settings
from rollwise.algorithms.batch import Advantages, Batch, ScoredGroup
from rollwise.algorithms.rules import load_rule
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.inference.request import Request
from rollwise.learner.objective import TokenBatch, clipped_surrogate
from rollwise.ledger import Ledger
from rollwise.rollout.curriculum import Curriculum
from rollwise.rollout.judge import ScoreLeaves
from rollwise.rollout.task import Task
from rollwise.rollout.writers import writer_for
from rollwise.tree import Advantage, Author, Origin, Segment, Tokens, Tree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Context:
    """What an algorithm is given to work with."""

    config: AlgorithmSettings
    task: Task
    curriculum: Curriculum
    ledger: Ledger


class GRPO:
    """Group relative policy optimisation. Derive from it to write an algorithm of your own."""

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
        self._rule = load_rule(config.credit.rule)

    def draw(self, position: int, count: int) -> Sequence[int]:
        """The indices of the next `count` problems. `position` is how many the run has drawn so far."""
        return self.curriculum.upcoming(position, count)

    async def grow(self, tree: Tree, score: ScoreLeaves) -> None:
        """Sample answers below `tree.root`, and score them."""
        answers = await self.writer.answers(tree, [tree.root] * self.config.samples, self.request)
        await score(tree, answers)

    def advantages(self, tree: Tree, answers: Sequence[Segment]) -> Sequence[Advantage]:
        """For each answer of one group, a number, or an array with a number for each of its tokens."""
        if len(answers) < 2:
            return [0.0]
        rewards = np.array([answer.reward for answer in answers], np.float64)
        lengths = np.array([answer.written for answer in answers])
        return self._rule(rewards, lengths)  # by default (rewards - mean) / standard deviation

    def accepts(self, group: ScoredGroup) -> bool:
        """Whether to train on a group. In place of one that is refused, another problem is drawn."""
        return True

    def revise(self, batch: Batch) -> None:
        """Change advantages in view of the whole batch."""

    def recall(self, batch: Batch) -> None:
        """Bring stored answers back, into each group's `replayed`."""

    def keep(self, advantages: Advantages) -> Advantages:
        """Those of a group's fresh answers that are trained."""
        return advantages

    @staticmethod
    def loss(tokens: TokenBatch, config: AlgorithmSettings) -> Tensor:
        """The loss of each token. Every rank calls it on parts of the batch, so it sees no state."""
        return clipped_surrogate(tokens, config.loss)

    def remember(self, batch: Batch) -> None:
        """Update lasting state, once the step's updates are taken."""

    def metrics(self, batch: Batch) -> dict[str, float]:
        """More columns for the step's line of metrics."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """The lasting state, as numbers and NumPy arrays, for a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what `state_dict` gave."""

    def attach(self, tree: Tree, tokens: Tokens, logprobs: NDArray[np.float32], version: int) -> Segment:
        """No hook: it puts a stored answer under a prompt, for `recall` to add to `replayed`."""
        return Segment(
            np.asarray(tokens, np.int32),
            tree.root,
            Author.POLICY,
            logprobs=np.asarray(logprobs, np.float32),
            temperature=self.request.temperature,
            version=version,
            origin=Origin.REPLAYED,
        )
