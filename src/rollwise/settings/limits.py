"""Upper limits on settings, far above real use. Beyond them a run would only exhaust memory or overflow."""

import math
from dataclasses import dataclass

from rollwise.errors import RollwiseError
from rollwise.settings import Settings

GROUP = 2**16  # answers to one prompt
STEP = 2**22  # answers in one step
PROCESSES = 2**10
PROBLEMS = 10**7  # that are generated
PROMPTS = 2**20
TOKENS = 2**24
SEEDS = 2**64 - 1
AMOUNT = 10**9  # of time, memory or epochs

_ANY_COUNT = 10**18


@dataclass(frozen=True)
class Limit:
    """A field's mark. It is no constraint of its type, since stored settings are read whatever their size."""

    most: int


def check_limits(settings: Settings) -> None:
    limits = settings.marked(Limit)
    for key, value in settings.values().items():
        if isinstance(value, int | float):
            otherwise = _ANY_COUNT if isinstance(value, int) else math.inf
            check_limit(key, value, limits[key].most if key in limits else otherwise)


def check_limit(name: str, value: float, most: float) -> None:
    if value > most:
        shown = f"{value:,.0f}" if value < 10**30 else "so large"
        raise RollwiseError(f"{name} cannot be {shown}: the limit is {most:,}.")
