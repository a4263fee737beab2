"""Countdown: combine all the given numbers to reach the target, one operation a line."""

import random
from collections.abc import Sequence

from rollwise.data.generated.lines import Step, apply, steps, write
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError


def problem(rng: random.Random, numbers: int = 4, largest: int = 12) -> Problem:
    given = sorted(rng.randint(1, largest) for _ in range(numbers))
    route = random_route(rng, given)
    target = route[-1][3]
    columns = {"numbers": given, "target": target, "example": write(route)}
    return Problem(f"make {target} from {' '.join(map(str, given))}", None, columns)


def random_route(rng: random.Random, numbers: Sequence[int]) -> list[Step]:
    """Legal operations until one number is left. Products stay below 100."""
    left = list(numbers)
    route = []
    while len(left) > 1:
        rng.shuffle(left)
        a = left[0]
        sign = rng.choice("+-*/")
        b = left[1]
        if (result := apply(a, sign, b)) is not None and (sign != "*" or result < 100):
            route.append((a, sign, b, result))
            left[:2] = [result]
    return route


def state(problem: Problem, text: str) -> tuple[int, ...] | None:
    """The numbers that remain, or None after an illegal line."""
    if not {"numbers", "target"} <= problem.columns.keys():
        raise RollwiseError("Countdown needs the columns 'numbers' and 'target', as generated:countdown has.")
    left = list(problem.columns["numbers"])
    for step in steps(text):
        if step is None:
            return None
        for number in (step[0], step[2]):
            if number not in left:
                return None
            left.remove(number)
        left.append(step[3])
    return tuple(sorted(left))


def reward(problem: Problem, text: str) -> float:
    return float(state(problem, text) == (problem.columns["target"],))
