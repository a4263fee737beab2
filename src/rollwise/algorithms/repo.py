"""RePO (arXiv 2506.09340): when a prompt comes round again, its earlier answers are trained beside the fresh ones."""

import numpy as np

from rollwise.algorithms.batch import Batch, ScoredGroup
from rollwise.algorithms.buffer import Buffer, Record
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.retrieval import STRATEGIES
from rollwise.algorithms.stages import BufferStage
from rollwise.errors import RollwiseError
from rollwise.plugins import guarded, resolve
from rollwise.tree import Origin, Tree


class RePO(GRPO):
    defaults = {"replay.enabled": True}


class Replay(BufferStage):
    """A record is one answer. For a graph it is a whole tree, whose advantages stay as they were."""

    name = "replay"

    def __init__(self, algorithm: GRPO) -> None:
        super().__init__(algorithm)
        replay = self.config.replay
        self._whole_trees = self.config.graph.enabled
        per_visit = 1 if self._whole_trees else self.config.samples
        self._retrieved = replay.samples or per_visit
        self._strategy = guarded(resolve(replay.strategy, STRATEGIES), "replay.strategy")
        self._recalled: list[Record] = []
        capacity = replay.capacity or 2 * max(per_visit, self._retrieved)
        self.buffer = Buffer(capacity, replay.max_gb, per_problem=True)

    def recall(self, batch: Batch) -> None:
        self._recalled = []
        for group in batch.groups:
            records = self._retrieve(group.tree)
            self._recalled += records
            self._graft(group, records)

    def remember(self, batch: Batch) -> None:
        for record in self._recalled:
            record.used = True
        self.buffer.extend([record for group in batch.groups for record in self._to_replay(group)])

    def _retrieve(self, tree: Tree) -> list[Record]:
        stored = self.buffer.records(tree.problem)
        if not stored or tree.visit < self.config.replay.start_epoch:
            return []
        rewards = np.array([record.reward for record in stored])
        count = min(self._retrieved, len(stored))
        picks = sorted(self._strategy(rewards, count, np.random.default_rng(tree.root.key)))
        in_range = all(isinstance(index, int | np.integer) and 0 <= index < len(stored) for index in picks)
        if not in_range or len(set(picks)) < len(picks):
            raise RollwiseError(f"replay.strategy must give different indices below {len(stored)}, not {picks}.")
        return [stored[index] for index in picks]

    def _graft(self, group: ScoredGroup, records: list[Record]) -> None:
        """Attach records under the group's prompt, and give them advantages."""
        frozen = {segment: value for record in records for segment, value in record.graft(group.tree.root).items()}
        if self._whole_trees:
            group.replayed = frozen
        elif self.config.replay.advantages == "split":
            group.replayed = self.group_advantages(group.tree, list(frozen))
        elif frozen:
            for answer, advantage in self.group_advantages(group.tree, [*group.tree.leaves(), *frozen]).items():
                side = group.replayed if answer.origin is Origin.REPLAYED else group.fresh
                side[answer] = advantage

    def _to_replay(self, group: ScoredGroup) -> list[Record]:
        """Every answer of the group, right or wrong, and what exploration got right."""
        problem = group.tree.problem
        storable = group.storable
        if self._whole_trees:  # a failure's score has gone into every edge
            return [Record.of(problem, storable)] if storable and len(storable) == len(group.original) else []
        kept = [answer for answer in storable if answer.origin is not Origin.EXPLORED or answer.correct]
        return [Record.of(problem, {answer: storable[answer]}) for answer in kept]
