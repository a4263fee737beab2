"""Routes: get from one number to another by +1, -1 and *2, one operation a line. Routes differ in length."""

import random

from rollwise.data.generated.lines import Step, steps, write
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError

MOVES = (("+", 1), ("-", 1), ("*", 2))


def problem(rng: random.Random, largest: int = 20) -> Problem:
    start, target = sorted(rng.sample(range(1, largest + 1), 2))
    columns = {"start": start, "target": target, "example": write(random_route(rng, start, target))}
    return Problem(f"from {start} to {target}", None, columns)


def random_route(rng: random.Random, at: int, target: int) -> list[Step]:
    """A route that gets there, often not by the shortest way."""
    route = []
    while at != target:
        step = (at, "+", 1, at + 1) if at < target else (at, "-", 1, at - 1)
        if at > 1 and 2 * at <= target + 1 and rng.random() < 0.5:
            step = (at, "*", 2, 2 * at)
        route.append(step)
        at = step[3]
    return route


def state(problem: Problem, text: str) -> int | None:
    """The number reached, or None after an illegal line."""
    if not {"start", "target"} <= problem.columns.keys():
        raise RollwiseError("Routes needs the columns 'start' and 'target', as generated:routes has.")
    at = int(problem.columns["start"])
    for step in steps(text):
        if step is None or step[0] != at or step[1:3] not in MOVES:
            return None
        at = step[3]
    return at


def reward(problem: Problem, text: str) -> float:
    return float(state(problem, text) == problem.columns["target"])
