"""Checksums: add up a row of digits step by step, keeping the last digit. One wrong way in ten ends right."""

import random
import string

from rollwise.data.problem import Problem


def problem(rng: random.Random, longest: int = 10) -> Problem:
    return of_row("".join(rng.choices(string.digits, k=rng.randint(min(8, longest), longest))))


def of_row(row: str) -> Problem:
    total, *others = map(int, row)
    steps = []
    for digit in others:
        steps.append(f"{total}+{digit}={(total + digit) % 10}")
        total = (total + digit) % 10
    return Problem(f"Checksum of {row}:", str(total), {"example": ",".join(steps)})


def reward(problem: Problem, text: str) -> float:
    """Only the last result is judged."""
    return float(text.rstrip().endswith(f"={problem.answer}"))
