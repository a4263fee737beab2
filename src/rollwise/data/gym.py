"""Reasoning Gym's tasks, named as `reasoning-gym:TASK[,KEY=VALUE...]`."""

import dataclasses
import os
import pickle
import re
import subprocess
import sys
import typing
from typing import Any

import pydantic

from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError, import_extra, suggest
from rollwise.settings.limits import PROBLEMS, check_limit

NAME = "reasoning-gym"  # of the source, its reward and its extra

_OUTER_COMMA = re.compile(r",(?![^\[]*\])")
_BY_HASH_ORDER = {
    "isomorphic_strings",
    "knight_swap",
    "list_functions",
    "polynomial_multiplication",
    "ransom_note",
    "word_ladder",
}
_DRAW = """
import pickle, sys
pipe, sys.stdout = sys.stdout.buffer, sys.stderr
import reasoning_gym
task, options = pickle.load(sys.stdin.buffer)
pickle.dump(list(reasoning_gym.create_dataset(task, **options)), pipe)
"""


def is_gym(source: object) -> bool:
    return isinstance(source, str) and source.startswith(f"{NAME}:")


def default_reward(source: object) -> str:
    return NAME if is_gym(source) else "math"


def gym_tasks() -> dict[str, tuple[type, type]]:
    """By name, each task's class and that of its options."""
    return dict(import_extra("reasoning_gym.factory", NAME).DATASETS)


def gym_problems(source: str, settings: DataSettings, default_split: str) -> list[Problem]:
    task, *pairs = (part.strip() for part in _OUTER_COMMA.split(source.removeprefix(f"{NAME}:")))
    if task not in gym_tasks():
        raise RollwiseError(f"Reasoning Gym has no task '{task}'.{suggest(task, gym_tasks())}")
    if (split := settings.split or default_split) not in ("train", "test"):
        raise RollwiseError(f"{source} has no split '{split}'. It has train and test.")
    settings.model_copy(update={"split": None}).warn_unread(source)
    options = _options(task, pairs)
    count = options.pop("count", 2048)
    check_limit(f"The count of {source}", count, PROBLEMS)
    seed = options.pop("seed", 0)
    if split == "test":  # a problem is drawn from the seed plus its index, so a nearby seed gives nearly the same ones
        seed += PROBLEMS
    try:
        entries = _entries(task, {"size": count, "seed": seed, **options})
    except Exception as error:  # its tasks refuse options by assertions, and in many other ways
        raise RollwiseError(f"Reasoning Gym cannot make {source}: {error!r}") from error
    return [
        Problem(
            entry["question"],
            None if entry["answer"] is None else str(entry["answer"]),
            {**entry, "data_source": task, "task_options": options},
            f"{NAME}:{task}, problem {number}",
        )
        for number, entry in enumerate(entries, 1)
    ]


def _entries(task: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    """A task that goes through sets is drawn under a fixed hash seed, so that each process has the same problems."""
    if task not in _BY_HASH_ORDER or os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return list(import_extra("reasoning_gym", NAME).create_dataset(task, **options))
    done = subprocess.run(
        [sys.executable, "-P", "-c", _DRAW],
        input=pickle.dumps((task, options)),
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return list(pickle.loads(done.stdout))


def _options(task: str, pairs: list[str]) -> dict[str, Any]:
    config = gym_tasks()[task][1]
    hints = typing.get_type_hints(config)
    kinds = {field.name: hints[field.name] for field in dataclasses.fields(config) if field.name != "size"}
    kinds |= {"count": pydantic.PositiveInt, "seed": pydantic.NonNegativeInt}
    options = {}
    for key, _, value in (map(str.strip, pair.partition("=")) for pair in pairs):
        if key not in kinds:
            raise RollwiseError(f"{NAME}:{task} has no option '{key}'. It has {', '.join(kinds)}.")
        try:
            options[key] = pydantic.TypeAdapter(kinds[key]).validate_python(unpack(value))
        except pydantic.ValidationError as error:
            raise RollwiseError(f"{NAME}:{task} cannot take {key}={value}: {error.errors()[0]['msg']}.") from None
    return options
