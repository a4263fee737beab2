"""Imitation: every step also raises the likelihood of right answers that were found for other prompts."""

from collections.abc import Sequence

import numpy as np

from rollwise.algorithms.batch import Batch, ScoredGroup
from rollwise.algorithms.buffer import Buffer, Record
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.stages import BufferStage
from rollwise.rollout.task import Task
from rollwise.tree import Term, stream

_PER_PROMPT = 6


def likelihood_terms(task: Task, records: Sequence[Record], weight: float) -> list[Term]:
    """Each stored answer adds `weight` times the mean of its tokens' plain likelihood."""
    answers = [answer for record in records for answer in record.graft(task.new_tree(record.problem).root)]
    return [Term(turn, 1.0, weight / answer.written, imitated=True) for answer in answers for turn in answer.turns()]


class Imitation(BufferStage):
    """Keeps each problem's different right answers. A rare one is drawn as often as a common one."""

    name = "imitate"

    def __init__(self, algorithm: GRPO) -> None:
        super().__init__(algorithm)
        imitate = self.config.imitate
        self._imitated_per_step = imitate.answers or _PER_PROMPT * self.config.prompts
        self._imitated: list[Record] = []
        self.buffer = Buffer(imitate.capacity, self.config.replay.max_gb, per_problem=True)

    def recall(self, batch: Batch) -> None:
        """One answer each for some of the problems that have been solved."""
        solved = self.buffer.problems()
        rng = np.random.default_rng(stream(batch.trees[0].root.key, "imitate"))
        chosen = rng.choice(len(solved), min(self._imitated_per_step, len(solved)), replace=False)
        stored = [self.buffer.records(solved[index]) for index in chosen]
        self._imitated = [records[rng.integers(len(records))] for records in stored]

    def more_terms(self, update: int) -> list[Term]:
        """While few problems are solved, each weighs no more than it will later."""
        parts = self.config.optim.mini_batches
        weight = parts / self._imitated_per_step
        return likelihood_terms(self.task, self._imitated[update % parts :: parts], weight)

    def remember(self, batch: Batch) -> None:
        for record in self._imitated:
            record.used = True
        self.buffer.extend([record for group in batch.groups for record in self._new_solutions(group)])

    def _new_solutions(self, group: ScoredGroup) -> list[Record]:
        problem = group.tree.problem
        known = {record.tokens.tobytes() for record in self.buffer.records(problem)}
        records = [Record.of(problem, {answer: 1.0}) for answer in group.storable if answer.correct]
        distinct = {record.tokens.tobytes(): record for record in records}
        return [record for tokens, record in distinct.items() if tokens not in known]
