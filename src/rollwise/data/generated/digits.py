"""Digits: write a row of digits in rising order. The prompt is plain text for a pretrained model to continue."""

import random
import string

from rollwise.data.problem import Problem


def problem(rng: random.Random, longest: int = 14) -> Problem:
    """Rows have five digits or more, since shorter ones are few enough to learn by heart."""
    return of_row("".join(rng.choices(string.digits, k=rng.randint(min(5, longest), longest))))


def of_row(row: str) -> Problem:
    return Problem(f"{row} sorted:", "".join(sorted(row)))
