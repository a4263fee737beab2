"""The choices of `replay.strategy`. Each takes a prompt's stored rewards, oldest first, and picks `count` indices."""

from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np

from rollwise.algorithms.rules import Floats

Strategy = Callable[[Floats, int, np.random.Generator], Iterable[int]]


def full(rewards: Floats, count: int, rng: np.random.Generator) -> Iterable[int]:
    return range(len(rewards))


def recency(rewards: Floats, count: int, rng: np.random.Generator) -> Iterable[int]:
    return range(len(rewards) - count, len(rewards))


def reward(rewards: Floats, count: int, rng: np.random.Generator) -> Iterable[int]:
    return np.argsort(-rewards, kind="stable")[:count]


def variance(rewards: Floats, count: int, rng: np.random.Generator) -> Iterable[int]:
    """The subset with the greatest variance is always some lowest and some highest rewards.

    Ties go to the larger sum, then to the older. Whole numbers keep rounding from breaking a tie.
    """
    fractions = [Fraction(value) for value in rewards.tolist()]
    scale = max(fraction.denominator for fraction in fractions)
    exact = [fraction.numerator * (scale // fraction.denominator) for fraction in fractions]
    rising, falling = (np.argsort(sign * rewards, kind="stable").tolist() for sign in (1, -1))

    def ends(low: int) -> list[int]:
        lowest = set(rising[:low])
        return sorted([*lowest, *[index for index in falling if index not in lowest][: count - low]])

    def merit(subset: list[int]) -> tuple[int, int, list[int]]:
        total = sum(exact[index] for index in subset)
        return count * sum(exact[index] ** 2 for index in subset) - total**2, total, [-i for i in subset]

    return max(map(ends, range(count + 1)), key=merit)


def random(rewards: Floats, count: int, rng: np.random.Generator) -> Iterable[int]:
    return rng.choice(len(rewards), count, replace=False)


STRATEGIES: dict[str, Strategy] = {f.__name__: f for f in (full, recency, reward, variance, random)}
