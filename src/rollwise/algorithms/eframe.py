"""EFRame (arXiv 2506.22200): explore where all answers failed, filter what was found, and rehearse the best of it.

Each of its three parts can be switched on alone.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollwise.algorithms.batch import Advantages, Batch, ScoredGroup, Updates, token_mean
from rollwise.algorithms.buffer import Buffer, Record
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.settings import EntropySettings
from rollwise.algorithms.stages import BufferStage, Growth, Stage
from rollwise.errors import RollwiseError
from rollwise.rollout.judge import ScoreLeaves
from rollwise.tree import Advantage, Finish, Origin, Segment, Tree, is_nonzero, stream

CATEGORIES = ("regular", "no_signal", "high_quality", "low_quality")
KEPT = ("regular", "high_quality")
_RESET_STEPS = 15  # a steady error doubles the controller's response in this many steps


def category(answer: Segment, advantage: Advantage, rule: str) -> str:
    """By EFRame's paper or by its code, which differ."""
    mean = token_mean(advantage)
    if rule == "code" and answer.finish is Finish.LENGTH and mean > 0:
        return "low_quality"
    if answer.origin is not Origin.EXPLORED:
        return "regular" if is_nonzero(advantage) else "no_signal"
    good = abs(mean) > 1 if rule == "code" else mean > 0 and answer.correct
    return "high_quality" if good else "low_quality"


def filtered(advantages: Advantages, rule: str) -> Advantages:
    """What stays is not normalised again."""
    return {answer: value for answer, value in advantages.items() if category(answer, value, rule) in KEPT}


class EFRame(GRPO):
    defaults = {"explore.enabled": True, "filter.enabled": True, "rehearse.enabled": True, "credit.average": "token"}


@dataclass
class EntropyController:
    """Holds `entropy.target` by the temperature of exploration and the volume of rehearsal.

    It is a proportional-integral rule with one output, `level`.
    At 0 the settings apply as given. Towards 1, exploration is at its hottest and nothing is rehearsed;
    towards -1, exploration is at its coolest and rehearsal at its largest.
    """

    settings: EntropySettings
    usual_temperature: float
    integral: float = 0.0
    level: float = 0.0

    @property
    def temperature(self) -> float:
        coolest, hottest = self.settings.temperatures
        usual = min(max(self.usual_temperature, coolest), hottest) if self.settings.target else self.usual_temperature
        return float(np.interp(self.level, (-1, 0, 1), (coolest, usual, hottest)))

    @property
    def volume(self) -> float:
        return float(np.interp(self.level, (-1, 0, 1), (self.settings.max_volume, 1, 0)))

    def metrics(self) -> dict[str, float]:
        if not self.settings.target:
            return {}
        return {"entropy/control": self.level, "explore/temperature": self.temperature, "rehearse/volume": self.volume}

    def observe(self, entropy: float) -> None:
        if self.settings.target:
            error = max(1 - entropy / self.settings.target, -1)
            wanted = self.integral + self.settings.gain * error
            self.level = min(max(wanted, -1), 1)
            if self.level == wanted:  # summing errors at a bound would only delay the way back
                self.integral += self.settings.gain * error / _RESET_STEPS


class Monitor(Stage):
    """It comes with any of the three: it counts each category, and feeds the entropy controller."""

    def __init__(self, algorithm: GRPO) -> None:
        super().__init__(algorithm)
        self.controller = EntropyController(self.config.entropy, self.config.explore.temperature)

    def remember(self, batch: Batch) -> None:
        self.controller.observe(batch.metrics["entropy"])

    def metrics(self, batch: Batch) -> dict[str, float]:
        rule = self.config.filter.rule
        counts = Counter(category(*pair, rule) for group in batch.groups for pair in group.original.items())
        own: dict[str, float] = {f"samples/{name}": counts[name] for name in CATEGORIES}
        own["prompts/hard"] = sum(group.tree.is_hard for group in batch.groups)
        own["prompts/rescued"] = sum(_is_rescued(group.tree) for group in batch.groups)
        return own | self.controller.metrics()

    def state_dict(self) -> dict[str, Any]:
        return {"controller": np.array([self.controller.integral, self.controller.level])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.controller.integral, self.controller.level = state["controller"].tolist()


class Exploration(Stage):
    """A second, larger and hotter group for a prompt that has no correct answer, whatever its rewards."""

    def __init__(self, algorithm: GRPO, controller: EntropyController) -> None:
        super().__init__(algorithm)
        self.controller = controller

    async def grow_more(self, tree: Tree, score: ScoreLeaves) -> None:
        if not tree.is_hard:
            return
        # Scored at their own temperature, hot samples would not move entropy, and the controller needs them to.
        scored_at = self.algorithm.request.temperature if self.config.entropy.target else None
        temperature = self.controller.temperature
        hot = replace(self.algorithm.request, temperature=temperature, origin=Origin.EXPLORED, scored_at=scored_at)
        count = self.config.explore.samples or 4 * self.config.samples
        await score(tree, await self.algorithm.writer.answers(tree, [tree.root] * count, hot))

    def more_advantages(self, tree: Tree) -> Advantages:
        return self.group_advantages(tree, tree.leaves(Origin.EXPLORED))


class Filter(Stage):
    """Of the explored answers, only those of high quality are trained."""

    def keep(self, advantages: Advantages) -> Advantages:
        return filtered(advantages, self.config.filter.rule)


class Rehearsal(BufferStage):
    """Periodic updates on one queue of high-quality answers, whose advantages and log-probs are frozen."""

    name = "rehearse"

    def __init__(self, algorithm: GRPO, growth: Growth, controller: EntropyController) -> None:
        super().__init__(algorithm)
        self._growth = growth
        self.controller = controller
        capacity = self.config.rehearse.capacity or 2 * self.config.prompts * self.config.samples
        self.buffer = Buffer(capacity, self.config.replay.max_gb, per_problem=False)

    def remember(self, batch: Batch) -> None:
        for group in batch.groups:
            worthy = [pair for pair in group.storable.items() if self._is_worth_rehearsing(*pair)]
            self.buffer.extend([Record.of(group.tree.problem, dict([pair])) for pair in worthy])

    def extra_updates(self, step: int) -> Updates:
        """Each is as large as a mini-batch of fresh answers."""
        config = self.config
        records = self._due(step)
        count = math.ceil(len(records) * config.optim.mini_batches / (config.prompts * config.samples))
        return [self._growth.terms(self._as_groups(records[first::count])) for first in range(count)]

    def _is_worth_rehearsing(self, answer: Segment, advantage: Advantage) -> bool:
        if isinstance(advantage, np.ndarray):
            raise RollwiseError("rehearse stores one advantage for an answer, and this method has one for each token.")
        rule = self.config.filter.rule
        if rule == "code":
            return abs(advantage) > 1 and category(answer, advantage, rule) in KEPT
        if self.config.explore.enabled:
            return category(answer, advantage, rule) == "high_quality"
        return answer.correct and advantage > 1  # without exploration, the first round's rare successes

    def _due(self, step: int) -> list[Record]:
        """The shuffled records of this step's rehearsal, if it has one. The controller may ask for repeats."""
        stored = self.buffer.records()
        if step % self.config.rehearse.every or not stored:
            return []
        count = min(round(self.controller.volume * len(stored)), self.config.rehearse.limit or math.inf)
        order = np.random.default_rng(stream(self.config.seed, "rehearse", step)).permutation(len(stored))
        return [stored[index] for index in np.resize(order, int(count))]

    def _as_groups(self, records: Sequence[Record]) -> list[ScoredGroup]:
        """One for each record. Records of one problem share their prompt."""
        trees = {problem: self.task.new_tree(problem) for problem in dict.fromkeys(r.problem for r in records)}
        for record in records:
            record.used = True
        return [ScoredGroup(trees[r.problem], replayed=r.graft(trees[r.problem].root)) for r in records]


def _is_rescued(tree: Tree) -> bool:
    return any(leaf.correct for leaf in tree.leaves(Origin.EXPLORED))
