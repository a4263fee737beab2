"""`attempts.jsonl`, which says how each group of answers went, and the training problems that it shows unsolved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.data.messages import prompt_text
from rollwise.data.sets import fingerprint
from rollwise.rollout.task import Task
from rollwise.runs.inspection.quoting import shortened
from rollwise.storage.rows import Row
from rollwise.tree import Segment

_LONGEST = 300  # characters of each text, since a long run has a line for every problem of every step
_COUNTS = {"step": int, "problem": str, "answers": int, "right": int}
_TEXTS = {"prompt": str, "answer": str | None, "response": str}


@dataclass(frozen=True)
class Unsolved:
    prompt: str
    gold: str | None
    response: str
    """The best paid of its latest group."""
    answers: int
    step: int
    """The latest that drew it."""


@dataclass(frozen=True)
class Training:
    first_step: int
    drawn: int
    """How many different problems."""
    unsolved: list[Unsolved]
    """The most often tried first, and of those the latest."""


def attempt(task: Task, step: int, index: int, leaves: Sequence[Segment]) -> dict[str, Any]:
    """The line for one group. It names the problem by its content, since a later release may number them otherwise."""
    problem = task.problems[index]
    right = sum(bool(leaf.correct) for leaf in leaves)
    row = {"step": step, "problem": fingerprint([problem]), "answers": len(leaves), "right": right}
    if right:
        return row
    best = max(leaves, key=lambda leaf: leaf.reward or 0)
    return row | {
        "prompt": shortened(prompt_text(problem.prompt, system=False), _LONGEST),
        "answer": problem.answer and shortened(problem.answer, _LONGEST),
        "response": shortened(task.transcript(best), _LONGEST),
    }


def is_attempt(row: Row) -> bool:
    kinds: dict[str, Any] = _COUNTS if row.get("right") else {**_COUNTS, **_TEXTS}
    return all(key in row and isinstance(row[key], kind) for key, kind in kinds.items())


def read_attempts(rows: Iterable[Row]) -> Training | None:
    first_step = None
    solved = set()
    unsolved: dict[str, Unsolved] = {}
    for row in rows:
        first_step = first_step or row["step"]
        problem = row["problem"]
        earlier = unsolved.pop(problem, None)
        if row["right"]:
            solved.add(problem)
        if problem not in solved:
            answers = row["answers"] + (earlier.answers if earlier else 0)
            unsolved[problem] = Unsolved(row["prompt"], row["answer"], row["response"], answers, row["step"])
    if first_step is None:
        return None
    in_order = sorted(unsolved.values(), key=lambda each: (each.answers, each.step), reverse=True)
    return Training(first_step, len(solved) + len(unsolved), in_order)
