"""A row of supervised data as a dialogue: its prompt, and the completion whose assistant turns are trained."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.data.columns import PROMPT_TIERS, columns_named, find_column, find_path, fold, is_blank, pick
from rollwise.data.conversations import conversation_columns, declared_only, read_messages, with_columns
from rollwise.data.messages import content_parts, content_text, is_picture, is_trained, prompt_text
from rollwise.data.multimodal import placed
from rollwise.data.problem import Message, Problem
from rollwise.data.reasoning import reasoning_marks
from rollwise.data.settings import ANY_UNKNOWN, DataSettings
from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError, suggest

_COMPLETIONS = ("completion", "output", "response")
_REPLIES = (*_COMPLETIONS, "chosen")
_REASONINGS = ("reasoning_content", "reasoning", "thinking", "complex_cot", "cot")
_CONTEXTS = ("instruction", "input", "context", "passage", "documents")
_SWITCH = re.compile(r"\s*[A-Za-z_/]*\s*")
# With another value than 1, these say that a row is not simply to be imitated: KTO's labels, weights and masks.
_ROW_MARKS = ("label", "kto_tag", "weight", "sample_weight", "loss_weight", "loss_mask", "train")
_REJECTED = ("false", "0", "-1")  # any other `label` is a class, and so is one that the answer gives
_WORD = re.compile(r"-?\w+(?:[.,]\d+)*")


@dataclass(frozen=True, slots=True)
class Dialogue:
    problem: Problem
    """It has the prompt, the tools, and the pictures of prompt and completion."""
    completion: list[Message]


def read_dialogue(problem: Problem, settings: DataSettings) -> Dialogue:
    """A completion beside the prompt, or else a transcript that holds both."""
    row = {name: cell for name, cell in problem.columns.items() if not settings.ignores(name)}
    transcript = None if settings.completion or find_column("completion", row) else _transcript(row, problem, settings)
    if transcript and transcript[-1]["role"] != "assistant" and columns_named(_REPLIES, row):
        transcript = None  # its reply is in that column
    if transcript:
        problem, completion = _split(problem, transcript)
    else:
        completion = declared_only(_completion(row, problem, settings), problem.tools)
        if any(_lists_turns(pick(row, (name,))) for name in conversation_columns(list(row), settings).history):
            # LLaMA-Factory, whose layout this is, trains the answers in Alpaca's `history` too.
            problem, answered = _split(problem, problem.conversation.messages)
            completion = [*answered, *completion]
    _check_completion(completion)
    if ANY_UNKNOWN not in settings.ignore:
        _check_row_marks(row, content_text(completion[-1]))
        if not (settings.prompt or settings.template):
            _check_nothing_is_left(row, [*problem.conversation.messages, *completion])
    if completion[-1]["role"] == "assistant":
        completion[-1] = _with_reasoning(completion[-1], row, settings)
    pictured = [message["role"] for message in completion if any(map(is_picture, content_parts(message)))]
    if settings.pictures != "none" and pictured and ("assistant" in pictured or not (transcript and problem.pictures)):
        raise RollwiseError("pictures are read from the prompt, and from `messages` that are not the assistant's.")
    return Dialogue(problem, completion)


def _split(problem: Problem, messages: Sequence[Message]) -> tuple[Problem, list[Message]]:
    """The problem with the messages before the first reply, and the others. The very first message is no reply."""
    replies = (index for index, message in enumerate(messages) if index and message["role"] == "assistant")
    start = next(replies, len(messages))
    return problem.with_messages(messages[:start]), list(messages[start:])


def _lists_turns(cell: Any) -> bool:
    return isinstance(turns := unpack(cell), list) and bool(turns)


def _check_row_marks(row: dict[str, Any], answer: str) -> None:
    for name in columns_named(_ROW_MARKS, row):
        mark = row[name]
        spelled = str(mark).strip().lower().removesuffix(".0")
        is_class = fold(name) == "label" and (spelled not in _REJECTED or spelled in _WORD.findall(answer.lower()))
        if not (is_blank(mark) or is_class or spelled in ("1", "true")):
            raise RollwiseError(
                f"'{name}' is {mark!r:.40}. If that only describes the row, give --dataset.ignore {name}. If it says "
                "that the row is not to be imitated, remove such rows: sft trains all alike."
            )


def _check_nothing_is_left(row: dict[str, Any], messages: list[Message]) -> None:
    """No reward reads the other columns here, so one that is named like a part of the prompt would be lost."""
    for name in columns_named(_CONTEXTS, row):
        cell = pick(row, (name,))
        if isinstance(unpack(cell), str):
            is_lost = " ".join(cell.split()) not in " ".join(prompt_text(messages).split())
        else:
            is_lost = fold(name) == "documents" and not is_blank(unpack(cell))
        if is_lost:
            raise RollwiseError(
                f"'{name}' is not in the prompt. Put it there with --dataset.template, or leave it out with "
                f"--dataset.ignore {name}."
            )


def _check_completion(completion: list[Message]) -> None:
    if not any(message["role"] == "assistant" for message in completion):
        raise RollwiseError("the assistant writes nothing, so there is nothing to learn. Fill or remove the row.")
    if not (trained := list(filter(is_trained, completion))):
        raise RollwiseError("all of the assistant's turns are marked as not to be trained. Remove the row.")
    for message in trained:
        if not (content_text(message).strip() or message.keys() & {"tool_calls", "reasoning_content"}):
            raise RollwiseError("one of the assistant's turns is empty. Fill it, or give it `weight: 0`.")


def _transcript(row: dict[str, Any], problem: Problem, settings: DataSettings) -> list[Message] | None:
    """With the row's system prompt. The problem's prompt lacks the last reply, and may come from another column."""
    cells = (pick(row, (column,)) for column in columns_named(PROMPT_TIERS[-1], row))
    cell = next((cell for cell in cells if not is_blank(cell)), "")
    if isinstance(messages := read_messages(unpack(cell), settings.ignore, problem.from_arrow), str):
        return None
    whole = with_columns(problem.with_messages(messages), conversation_columns(list(problem.columns), settings))
    messages = list(whole.conversation.messages)
    return placed(messages, len(problem.pictures)) if problem.pictures else messages


def _completion(row: dict[str, Any], problem: Problem, settings: DataSettings) -> list[Message]:
    names = [settings.completion] if settings.completion else _COMPLETIONS
    paths = [path for name in names if (path := find_path(name, row))]
    if not (paths or settings.completion) and (chosen := find_column("chosen", row)):
        raise RollwiseError(
            f"the row is a preference pair, and has no completion. To imitate its preferred reply, give "
            f"--dataset.completion {chosen}."
        )
    if not paths:
        known = [str(name) for name in row]
        raise RollwiseError(
            f"there is no column '{names[0]}' to learn from, among {', '.join(known) or 'none but the prompt'}. "
            f"Name one with --dataset.completion.{suggest(names[0], known)}"
        )
    column = ".".join(paths[0])
    value = pick(row, paths[0])
    if fold(column) != "completion" and any(pick(row, path) != value for path in paths[1:]):
        raise RollwiseError("'output' and 'response' could each be the completion. Choose with --dataset.completion.")
    if is_blank(value):
        raise RollwiseError(f"the completion ('{column}') is empty. Fill or remove the row.")
    is_alpacas_text = isinstance(value, str) and fold(column) in ("output", "response")  # whatever it looks like
    if not (is_alpacas_text or isinstance(value, int | float)):
        value = read_messages([value] if isinstance(value, dict) else value, settings.ignore, problem.from_arrow)
    return value if isinstance(value, list) else [{"role": "assistant", "content": str(value)}]


def _with_reasoning(turn: Message, row: dict[str, Any], settings: DataSettings) -> Message:
    """That of a column, for a turn that has none. One word, such as Nemotron's `on` and `off`, is only a switch."""
    text = content_text(turn)
    if "reasoning_content" in turn or any(reasoning_marks(text)):
        return turn
    for column in columns_named(_REASONINGS, row):
        cell = row[column]
        is_in_prompt = column == settings.prompt or f"{{{column}}}" in (settings.template or "")
        if isinstance(cell, str) and not _SWITCH.fullmatch(cell) and cell.strip() not in text and not is_in_prompt:
            return turn | {"reasoning_content": cell}
    return turn
