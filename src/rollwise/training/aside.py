"""The training problems that are kept aside to watch review on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollwise.config.config import Config
from rollwise.data.problem import Problem
from rollwise.data.sets import count_distinct, split_problems
from rollwise.rewards.mixed import MixedScorer
from rollwise.rollout.task import Task
from rollwise.tree import stream

_FEWEST = 64  # on fewer, only a very large gain can be told from noise
_MOST_SHARE = 1 / 4


@dataclass(frozen=True)
class Aside:
    task: Task
    stand_ins: Mapping[int, int]
    """For the index of each of its problems, that of the one which is drawn in its place while review is watched."""

    @classmethod
    def of(cls, config: Config, training: Task, scorer: MixedScorer) -> Self | None:
        """`scorer` is the evaluation's, so that these answers stay out of training's metrics."""
        if not (found := stand_ins(config, training.problems)):
            return None
        scorer.join_environment(training.stateful is not None and training.stateful.has_reward)
        return cls(replace(training, problems=[training.problems[index] for index in found], scorer=scorer), found)


def stand_ins(config: Config, problems: Sequence[Problem]) -> dict[int, int]:
    """From the index of each problem that is kept aside to that of another, where possible of the same data set.

    By default there are as many as a step of GRPO has answers, so that a check costs less than such a step.
    """
    if not config.review.enabled:
        return {}
    usual = max(config.prompts * config.samples, _FEWEST)
    wanted = usual if config.review.watch is None else config.review.watch
    if not min(wanted, int(_MOST_SHARE * count_distinct(problems))):
        return {}
    seed = stream(config.seed, "aside")
    _, aside = split_problems(problems, min(wanted, int(_MOST_SHARE * len(problems))), seed)
    identities = {id(problem) for problem in aside}
    is_aside = np.array([id(problem) in identities for problem in problems])
    parts = np.array([problem.part for problem in problems])
    rng = np.random.default_rng(seed)
    found: dict[int, int] = {}
    for part in dict.fromkeys(problem.part for problem in aside):
        own = np.flatnonzero(is_aside & (parts == part))
        others = np.flatnonzero(~is_aside & (parts == part))
        pool = others if len(others) else np.flatnonzero(~is_aside)
        found |= zip(own.tolist(), rng.choice(pool, len(own), replace=len(pool) < len(own)).tolist(), strict=True)
    return found
