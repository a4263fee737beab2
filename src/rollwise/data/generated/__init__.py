"""Tasks that need no download, named as `generated:TASK[,KEY=NUMBER...]`.

A task is a module of this package, which is imported only once it is asked for, and a line of `TASKS`. Its functions:

    problem(rng, **options)  one problem. The options are whole numbers with defaults, and perhaps `split`.
    reward(problem, text)    for `--reward TASK`, where no other verifier can judge a solution
    state(problem, text)     for `--graph.state TASK`: a key for where an unfinished solution has got to
    corpus()                 for `--search.corpus generated:TASK`: rows with a title and a text
"""

import importlib
import inspect
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError, suggest
from rollwise.settings.limits import PROBLEMS, check_limit

FunctionName = Literal["problem", "reward", "state", "corpus"]

TASKS: dict[str, tuple[FunctionName, ...]] = {
    "words": ("problem",),
    "stories": ("problem",),
    "countdown": ("problem", "reward", "state"),
    "routes": ("problem", "reward", "state"),
    "lookup": ("problem", "corpus"),
    "shapes": ("problem",),
    "ships": ("problem", "corpus"),
    "functions": ("problem",),
    "sums": ("problem",),
    "maze": ("problem", "reward", "state"),
    "sorting": ("problem",),
    "digits": ("problem",),
    "checksums": ("problem", "reward"),
    "bets": ("problem",),
}
_UNSET = DataSettings()


def is_generated(source: object) -> bool:
    return isinstance(source, str) and source.startswith("generated:")


def tasks_with(function: FunctionName) -> list[str]:
    return [task for task, functions in TASKS.items() if function in functions]


def task_function(task: str, function: FunctionName) -> Callable[..., Any]:
    found: Callable[..., Any] = getattr(importlib.import_module(f"{__name__}.{task}"), function)
    return found


def generate(spec: str, settings: DataSettings = _UNSET, default_split: str = "train") -> list[Problem]:
    """Up to `count` different problems: fewer only where the task has no more."""
    name, *pairs = (part.strip() for part in spec.split(","))
    if name not in TASKS:
        raise RollwiseError(f"There is no generated task '{name}'.{suggest(name, TASKS)} There are {', '.join(TASKS)}.")
    draw = task_function(name, "problem")
    parameters = list(inspect.signature(draw).parameters)[1:]
    known = ["count", "seed", *(parameter for parameter in parameters if parameter != "split")]
    options: dict[str, Any] = {}
    if "split" in parameters:
        options["split"] = settings.split or default_split
        settings = settings.model_copy(update={"split": None})
    settings.warn_unread(f"generated:{spec}")
    for key, _, value in (pair.partition("=") for pair in pairs):
        least = {"seed": 0, "count": 1}.get(key, 2)
        if key not in known or not value.isdecimal() or int(value) < least:
            raise RollwiseError(
                f"generated:{name} cannot take '{key}={value}'. Its options are whole numbers: {', '.join(known)}."
            )
        options[key] = int(value)

    count = options.pop("count", 2048)
    rng = random.Random(options.pop("seed", 0))
    check_limit(f"The count of generated:{name}", count, PROBLEMS)
    problems: dict[str, Problem] = {}
    for _ in range(20 * count):
        problem = draw(rng, **options)
        problems.setdefault(problem.identity, problem)
        if len(problems) == count:
            break
    return [
        replace(problem, where=f"generated:{name}, problem {number}")
        for number, problem in enumerate(problems.values(), 1)
    ]
