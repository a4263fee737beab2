"""Whether a run will last until its replay or its rehearsal begins."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.registry import find
from rollwise.config.config import Config
from rollwise.errors import RollwiseError
from rollwise.rollout.curriculum import Curriculum
from rollwise.training.progress import Budget

log = logging.getLogger(__name__)

_SAMPLED_DRAWS = 10_000
USUAL_LENGTH = 0.5  # of max_tokens. A plan does not count on answers that are shorter on average.


@dataclass(frozen=True)
class _Start:
    """When a stage first has something to train on."""

    stage: str
    step: int
    remedy: str
    longest_answers: float
    """The mean length of answers up to which the budget lasts until then. Below 1, it never does."""

    def __str__(self) -> str:
        if self.longest_answers < 1:
            return f"0% of this run will {self.stage}: it ends before step {self.step:,}. {self.remedy}"
        return (
            f"This run will {self.stage} only from step {self.step:,}, and its budget lasts that long only if answers "
            f"have at most {self.longest_answers:,.0f} tokens on average. {self.remedy}"
        )


def replay_outlook(config: Config, curriculum: Curriculum, budget: Budget) -> Iterator[str]:
    """What share of the run will replay. A run that may end too soon gets a warning instead."""
    for start in _starts(config, curriculum, budget):
        if start.longest_answers < config.max_tokens:
            log.warning("%s", start)
        elif start.stage == "replay":
            yield _replay_in_words(config, curriculum, budget, start.step)


def check_arm(config: Config, curriculum: Curriculum, budget: Budget, *, dry_run: bool) -> None:
    """An arm that ends before its stage begins would put another method's results under its name."""
    shortest = max(USUAL_LENGTH * config.max_tokens, 1) if dry_run else 1
    for start in _starts(config, curriculum, budget):
        if start.longest_answers < shortest:
            raise RollwiseError(str(start))
        if start.longest_answers < config.max_tokens:
            log.warning("%s", start)


def _starts(config: Config, curriculum: Curriculum, budget: Budget) -> Iterator[_Start]:
    if config.rehearse.enabled:
        step = config.rehearse.every
        yield _Start("rehearse", step, "Lower rehearse.every.", _longest_answers(config, budget, step))
    if replays_in_order(config):
        most_per_step = config.problems_per_step * (config.resample.limit if config.resample.enabled else 1)
        first = curriculum.draws_before(replayed_visit(config))
        step = max(int(first / most_per_step) + 1, 2)
        remedy = "Set order.revisit to bring prompts back within that many steps, or train for longer."
        longest = _longest_answers(config, budget, step, first) if first < budget.draws else 0
        yield _Start("replay", step, remedy, longest)


def _longest_answers(config: Config, budget: Budget, step: int, first_draw: int = 0) -> float:
    """A run takes a step if its budget was not spent by the steps before."""
    per_step = config.problems_per_step
    if step > (budget.most_steps(per_step) or math.inf):
        return 0
    draws = max(step - 1, first_draw // per_step) * per_step
    fewest_answers = draws if config.adaptive.enabled or config.graph.enabled else draws * config.samples
    return min(budget.tokens, budget.compute) / fewest_answers if draws else math.inf


def replays_in_order(config: Config) -> bool:
    """Whether the run replays, and draws its problems in the curriculum's order."""
    return config.replay.enabled and find(config.method).draw is GRPO.draw


def replayed_visit(config: Config) -> int:
    return max(2, config.replay.start_epoch)


def _replay_in_words(config: Config, curriculum: Curriculum, budget: Budget, first_step: int) -> str:
    steps = budget.most_steps(config.problems_per_step)
    if steps is None:
        return f"Replay starts at step {first_step:,}, if the budget lasts that long."
    count = int(min(steps * config.problems_per_step, budget.draws))
    draws = np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLED_DRAWS), replace=False))
    share = fmean(curriculum.at(drawn)[1] >= replayed_visit(config) for drawn in draws.tolist())
    return f"{share:.0%} of this run's prompts will have earlier answers to replay."
