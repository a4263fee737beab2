"""A mixture's problems, scorer and order, put together from those of its parts, and what is reported of each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rollwise.config.config import Config
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError, blamed
from rollwise.rewards.mixed import MixedScorer
from rollwise.rewards.scorer import Scorer
from rollwise.rollout.curriculum import Order
from rollwise.rollout.mixed_order import MixedOrder
from rollwise.settings.backslashes import warn_of_backslashes

Problems = tuple[list[Problem], list[Problem]]  # to train on, and held out


def mixed_problems(config: Config, read: Callable[[Config], Problems]) -> Problems:
    """`read` takes each part as a run of its own."""
    problems: list[Problem] = []
    held: list[Problem] = []
    for name, part in config.mixture.items():
        warn_of_backslashes(part.given())
        with blamed(f"mixture.{name}"):
            own, own_held = read(config.of_part(name))
        problems += [replace(problem, part=name) for problem in own]
        held += [replace(problem, part=name) for problem in own_held]
    return problems, held


def mixed_scorer(config: Config, make: Callable[[Config], Scorer]) -> MixedScorer:
    scorers = {}
    for name in config.mixture:
        with blamed(f"mixture.{name}"):
            scorers[name] = make(config.of_part(name))
    return MixedScorer(scorers)


def mixed_order(config: Config, problems: Sequence[Problem], whole: Order) -> MixedOrder:
    sizes = Counter(problem.part for problem in problems)
    if empty := [name for name in config.mixture if not sizes[name]]:
        raise RollwiseError(f"mixture.{empty[0]} has no problem left, since all its prompts are too long.")
    return MixedOrder.of(whole, {name: (sizes[name], part.weight) for name, part in config.mixture.items()})


def describe_parts(config: Config, problems: Sequence[Problem]) -> Iterator[str]:
    sizes = Counter(problem.part for problem in problems)
    total = sum(part.weight for part in config.mixture.values())
    for name, part in config.mixture.items():
        yield f"{name}: {sizes[name]:,} problems, which make {part.weight / total:.0%} of the prompts."
