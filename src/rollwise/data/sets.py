"""Whole sets of problems: duplicates, overlap, held-out splits and fingerprints."""

import hashlib
import json
import os
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.data.messages import prompt_text
from rollwise.data.problem import Message, Problem
from rollwise.errors import RollwiseError

_MIN_CORE_LENGTH = 40  # characters; a shorter text may well be two different problems' data


def duplicates(problems: Sequence[Problem]) -> list[list[int]]:
    """The indices of the problems that share a prompt, for each prompt that occurs more than once."""
    return [group for group in _groups(problems) if len(group) > 1]


def overlap(a: Sequence[Problem], b: Sequence[Problem]) -> int:
    """How many problems of `b` are also in `a`."""
    return len(copies(b, a))


def copies(problems: Sequence[Problem], others: Sequence[Problem], by_row: bool = False) -> list[int]:
    """The places of the problems that are among the others, even where each set wraps them in its own instruction.

    With `by_row`, a prompt that several rows share says nothing, and those rows are told apart by their other columns.
    """
    if not others:
        return []
    shared = {_key(each[group[0]]) for each in (problems, others) for group in duplicates(each)} if by_row else set()
    known = set().union(*_comparable_forms(others, shared))
    return [place for place, forms in enumerate(_comparable_forms(problems, shared)) if not known.isdisjoint(forms)]


def question(prompt: str | list[Message]) -> str:
    """What is asked last, without the turns before it."""
    asked = prompt if isinstance(prompt, str) else [message for message in prompt if message["role"] == "user"][-1:]
    return " ".join(prompt_text(asked).split())


def split_problems(
    problems: Sequence[Problem], held_out: int | float, seed: int, by_wording: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """Set aside a count or a share, in the original order. Copies of a prompt stay on one side.

    With `by_wording`, so do prompts that differ only in numbers, case, spaces and punctuation.
    """
    if held_out < 0 or (held_out > 1 and held_out % 1):
        raise RollwiseError(f"Cannot hold out {held_out} problems. Give a count, or a share below 1.")
    if held_out == 0:
        return list(problems), []
    wanted = max(1, round(held_out * len(problems))) if held_out < 1 else int(held_out)
    groups = _groups(problems, _wording if by_wording else _key)
    if wanted >= len(problems) or len(groups) < 2:
        raise RollwiseError(
            f"Holding out {wanted:,} of {len(problems):,} problems ({len(groups):,} different) leaves none "
            "to train on. Hold out fewer, or give more data."
        )
    random.Random(seed).shuffle(groups)
    held: set[int] = set()
    for group in groups:
        if len(held) + len(group) <= wanted:
            held.update(group)
    held = held or set(groups[0])
    train = [problem for index, problem in enumerate(problems) if index not in held]
    return train, [problems[index] for index in sorted(held)]


def fingerprint(problems: Sequence[Problem]) -> str:
    """A hash of all that training can see of the problems, in their order, wherever they were read from."""
    digest = hashlib.sha256()
    encode = json.JSONEncoder(sort_keys=True, default=_stable).encode
    for problem in problems:
        digest.update(encode([problem.whole_prompt, problem.answer, problem.alternatives, problem.columns]).encode())
        if problem.tools or problem.template_args:
            digest.update(encode([problem.tools, problem.template_args]).encode())
        digest.update((problem.picture_digests + problem.part).encode())
    return digest.hexdigest()[:16]


def problem_keys(problems: Sequence[Problem]) -> NDArray[np.int64]:
    """Equal for problems that are asked and scored alike."""
    return np.array([int(fingerprint([problem]), 16) for problem in problems], np.uint64).view(np.int64)


def _key(problem: Problem) -> str:
    return " ".join(prompt_text(problem.whole_prompt, system=False).split())


def _wording(problem: Problem) -> str:
    return "".join(filter(str.isalpha, _key(problem))).casefold()


def _groups(problems: Sequence[Problem], key: Callable[[Problem], str] = _key) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, problem in enumerate(problems):
        groups.setdefault(key(problem) + problem.picture_digests, []).append(index)
    return list(groups.values())


def _comparable_forms(problems: Sequence[Problem], shared: Collection[str]) -> Iterator[set[tuple[str | None, ...]]]:
    """Each prompt with its pictures: whole, and without its instruction. What is short needs the same gold too."""
    for problem, cores in zip(problems, _cores(problems), strict=True):
        key = _key(problem)
        pictures = problem.picture_digests
        if key in shared:
            row = json.dumps(dict(problem.columns), sort_keys=True, default=_stable)
            yield {(key, pictures, row)} if problem.columns else set()
            continue
        forms: set[tuple[str | None, ...]] = {(key, pictures)}
        forms |= {(core, pictures) for core in cores if len(core) >= _MIN_CORE_LENGTH}
        if problem.answer is not None:
            from_columns = " ".join(" ".join(problem.pieces[1::2]).split())
            forms |= {(text, pictures, problem.answer) for text in (key, from_columns, *cores) if text}
        yield forms


def _cores(problems: Sequence[Problem]) -> list[set[str]]:
    """Each prompt without the words that all begin and end with: all of the problems, and all from its source."""
    keys = [_key(problem) for problem in problems]
    sources: dict[tuple[str, str], list[int]] = {}
    for place, problem in enumerate(problems):
        sources.setdefault((problem.part, str(problem.columns.get("data_source"))), []).append(place)
    cores: list[set[str]] = [set() for _ in problems]
    for places in (range(len(problems)), *sources.values()):
        start = _common_words_length([keys[place] for place in places])
        end = _common_words_length([keys[place][::-1] for place in places])
        for place in places:
            cores[place].add(keys[place][start : len(keys[place]) - end])
    return cores


def _common_words_length(texts: list[str]) -> int:
    return os.path.commonprefix(texts).rfind(" ") + 1  # noqa: RUF071 (these are texts, not paths)


def _stable(value: Any) -> Any:
    """What stands for a value that JSON lacks. Unlike `repr`, it holds no address and no hash order."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes) or hasattr(value, "tobytes"):
        return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    return type(value).__name__ if " at 0x" in str(value) else str(value)


def count_distinct(problems: Sequence[Problem]) -> int:
    return len(problems) - sum(len(copies) - 1 for copies in duplicates(problems))
