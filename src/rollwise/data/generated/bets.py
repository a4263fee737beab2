"""Bets: multiple choice with many lucky guesses. An option with a higher number is only more likely to be right."""

import math
import random

from rollwise.data.problem import Problem

OPTIONS = "ABCD"


def problem(rng: random.Random) -> Problem:
    numbers = [rng.randrange(100) for _ in OPTIONS]
    (right,) = rng.choices(OPTIONS, [math.exp(number / 15) for number in numbers])
    return Problem("".join(f"{option}{number:02}" for option, number in zip(OPTIONS, numbers, strict=True)), right)
