"""Maze: take a chess king from one square to another, around fixed walls. The answer has a square on each line."""

import random

from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError

_BOARD = """
    ..........
    ...#......
    ...#..###.
    ...#......
    ...#......
    ......#...
    .###..#...
    ......#...
    ......#...
    ..........
"""
FILES = "abcdefghij"
_SQUARES = {
    f"{FILES[x]}{y}": (x, y) for y, row in enumerate(_BOARD.split()) for x, mark in enumerate(row) if mark == "."
}
NEIGHBOURS = {
    square: [other for other, (u, v) in _SQUARES.items() if max(abs(u - x), abs(v - y)) == 1]
    for square, (x, y) in _SQUARES.items()
}


def problem(rng: random.Random) -> Problem:
    start, target = rng.sample(list(NEIGHBOURS), 2)
    return between(start, target)


def between(start: str, target: str) -> Problem:
    return Problem(f"from {start} to {target}", None, {"start": start, "target": target})


def state(problem: Problem, text: str) -> str | None:
    """The square reached, or None after an illegal move."""
    at = problem.columns.get("start")
    if at not in NEIGHBOURS or "target" not in problem.columns:
        raise RollwiseError("Maze needs squares in the columns 'start' and 'target', as generated:maze has.")
    for square in text.split():
        if square not in NEIGHBOURS[at]:
            return None
        at = square
    return str(at)


def reward(problem: Problem, text: str) -> float:
    return float(state(problem, text) == problem.columns["target"])
