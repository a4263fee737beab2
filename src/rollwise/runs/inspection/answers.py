"""Reading a run's stored responses, and finding in each the answer that it states."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from rollwise.data.messages import prompt_text
from rollwise.data.reasoning import split_reasoning
from rollwise.rewards.verifiers.extract import final_answers, statements
from rollwise.rewards.verifiers.markup import answer_tags, boxes
from rollwise.rewards.verifiers.numeric import read_number
from rollwise.storage.files import Journal
from rollwise.storage.rows import Row, is_response, is_sample

PART = "data set"
"""The column that holds the name of a mixture's part or of a held-out set."""
PIECE = re.compile(r"(?:(?<![\w)\]])-)?\d+|[^\W\d_]+")
"""A number or a word. The minus of `-5` belongs to it, and those of `2024-05-17` do not."""

_MOST_SAMPLES = 400


@dataclass(frozen=True)
class Answer:
    """One response, which stands for all that were sampled for its problem."""

    prompt: str
    gold: str | None
    response: str
    stated: str
    """The part of the response that compares with the gold."""
    reward: float | None
    correct: bool
    """Of several samples, whether at least half are."""
    accuracy: float
    truncated: bool
    failed: bool
    calls: int | None
    columns: dict[str, str] | None
    """None where the release that stored it kept none."""


def read_evaluation(path: Path) -> dict[int, Answer]:
    """By the problem's index. Responses without a verdict are left out, as they are from the accuracy."""
    verdicts: dict[int, list[bool]] = defaultdict(list)
    first_with: dict[tuple[int, bool], Row] = {}
    for row in Journal(path, _is_readable):
        if "correct" in row and _is_judged(row):
            del row["token_ids"]
            verdicts[row["index"]].append(bool(row["correct"]))
            first_with.setdefault((row["index"], bool(row["correct"])), row)
    accuracies = {index: fmean(own) for index, own in sorted(verdicts.items())}
    return {index: _answer(first_with[index, share >= 0.5], share) for index, share in accuracies.items()}


def read_samples(samples: Journal, first_step: int) -> list[Answer]:
    """The latest logged answer to each training problem, from that step on."""
    recent = takewhile(lambda row: row["step"] >= first_step, samples.backwards())
    latest: dict[tuple[str, Any], Row] = {}
    for row in filter(_is_judged, islice(recent, _MOST_SAMPLES)):
        latest.setdefault((prompt_text(row["prompt"]), str(row.get("problem"))), row)
    return [_answer(row, float(bool(row["correct"]))) for row in latest.values()]


def reply_of(response: str, in_reasoning: bool = False) -> str:
    return split_reasoning(response, in_reasoning)[1].strip()


def stated_answer(reply: str, gold: str | None, truncated: bool = False, extracted: str | None = None) -> str:
    """`extracted` is a built-in reward's reading. It is normalised, so it serves only where the gold is one value."""
    is_number = gold is not None and read_number(gold) is not None
    if extracted and (is_number or PIECE.fullmatch(gold or "")):
        return extracted
    if is_number:
        return ", ".join(final_answers(reply, truncated)) or reply
    marked = answer_tags(reply) or boxes(reply) or statements(reply)[:1]
    text = marked[-1].content if marked else reply
    return _series_like(gold or "", text) or text


def _series_like(gold: str, text: str) -> str | None:
    """Where the gold is a series of numbers, such as a date or a list, the text's longest with the same separators."""
    pieces = PIECE.findall(gold)
    if len(pieces) < 2 or any(piece.isalpha() for piece in pieces):
        return None
    opening, *separators, closing = PIECE.split(gold)
    separator = "|".join(map(re.escape, sorted(set(separators))))
    number = r"(?<!\d)(?:(?<![\w)\]])-)?\d++"
    series = rf"(?:{re.escape(opening)})?{number}(?:(?:{separator}){number})+(?:{re.escape(closing)})?"
    found: list[str] = re.findall(series, text)
    return max(reversed(found), key=len, default=None)


def _is_readable(row: Row) -> bool:
    """A response that is not scored yet has no verdict, and is not damaged."""
    return is_response(row) and is_sample({"step": 0, "reward": None, "correct": None, **row})


def _is_judged(row: Row) -> bool:
    return not (_has_failed(row) and row.get("reward") is None)


def _has_failed(row: Row) -> bool:
    return bool(row.get("failed") or row.get("failure"))


def _answer(row: Row, accuracy: float) -> Answer:
    gold = None if row.get("answer") is None else str(row["answer"])
    truncated = bool(row.get("truncated"))
    reply = reply_of(row["response"], bool(row.get("in_reasoning")))
    return Answer(
        prompt=prompt_text(row["prompt"]),
        gold=gold,
        response=row["response"],
        stated=stated_answer(reply, gold, truncated, str(row.get("extracted") or "")),
        reward=row.get("reward"),
        correct=bool(row["correct"]),
        accuracy=accuracy,
        truncated=truncated,
        failed=_has_failed(row),
        calls=row.get("calls"),
        columns=_columns(row),
    )


def _columns(row: Row) -> dict[str, str] | None:
    if not isinstance(row.get("columns"), Mapping):
        return None
    part = {PART: row["part"]} if row.get("part") else {}
    return {name: str(value) for name, value in (row["columns"] | part).items()}
