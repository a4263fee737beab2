"""Reading a file of responses, each with its gold and perhaps its prompt."""

import dataclasses
import functools
import itertools
from pathlib import Path

from rollwise.data.columns import PROMPT_TIERS, Row, columns_named, is_blank
from rollwise.data.conversations import read_messages
from rollwise.data.files import read_rows
from rollwise.data.layout import find_layout, read_problem
from rollwise.data.load import is_arrow
from rollwise.data.messages import content_text
from rollwise.data.problem import Message, Problem
from rollwise.data.programming import ProgrammingLayouts
from rollwise.data.readings import settle_golds
from rollwise.data.reasoning import opens_reasoning
from rollwise.data.settings import DataSettings
from rollwise.data.toolcalls import calls_of, in_tags
from rollwise.errors import RollwiseError, blamed
from rollwise.rewards.base import Response

_RESPONSE_COLUMNS = ("response", "completion")
_layout = functools.lru_cache(maxsize=64)(find_layout)


def read_responses(
    path: Path, settings: DataSettings, column: str | None = None, *, chat: bool = False
) -> list[Response]:
    responses = []
    rows = list(read_rows(path, settings))
    settings = settle_golds(rows, settings)
    programming = ProgrammingLayouts(path.parent, settings)
    for where, row in rows:
        if all(map(is_blank, row.values())):
            continue
        with blamed(where):
            response = _read(programming.with_prompt(row), where, settings, column, chat, is_arrow(path))
        problem = dataclasses.replace(response.problem, database=programming.database(row))
        responses.append(dataclasses.replace(response, problem=problem))
    if not responses:
        raise RollwiseError(f"{path} has no rows.")
    return responses


def _read(row: Row, where: str, settings: DataSettings, column: str | None, chat: bool, from_arrow: bool) -> Response:
    names = (column,) if column else _RESPONSE_COLUMNS
    if not (key := next(iter(columns_named(names, row)), None)):
        raise RollwiseError(
            f"there is no column '{names[0]}', only {', '.join(map(str, row))}. Name one with --response."
        )
    value = [row[key]] if isinstance(row[key], dict) and "role" in row[key] else row[key]
    if isinstance(value, list) and value:
        if not isinstance(value[-1], dict):
            raise RollwiseError(f"'{key}' holds a list. Put each response in a row of its own.")
        messages = read_messages(value, settings.ignore, from_arrow)
        assert not isinstance(messages, str)
        value = _as_written(messages[-1])
        chat = True
    problem = _problem({name: cell for name, cell in row.items() if name != key}, where, settings, from_arrow)
    in_reasoning = _is_set(row, "in_reasoning") or _opens_reasoning(problem)
    if chat and isinstance(problem.prompt, str):
        problem = dataclasses.replace(problem, prompt=[{"role": "user", "content": problem.prompt}])
    text = "" if is_blank(value) else str(value)
    return Response(problem, text, truncated=_is_set(row, "truncated"), in_reasoning=in_reasoning)


def _as_written(message: Message) -> str:
    """A reply that a server has split, in the commonest tags."""
    reasoning = f"<think>{message['reasoning_content']}</think>" if "reasoning_content" in message else ""
    return reasoning + content_text(message) + in_tags(calls_of(message))


def _is_set(row: Row, column: str) -> bool:
    return str(row.get(column)).lower() in ("true", "1", "1.0")


def _opens_reasoning(problem: Problem) -> bool:
    if isinstance(problem.prompt, str):
        return opens_reasoning(problem.prompt)
    last = problem.prompt[-1]
    return last["role"] == "assistant" and opens_reasoning(f"Assistant: {content_text(last)}")


def _problem(row: Row, where: str, settings: DataSettings, from_arrow: bool) -> Problem:
    """As in training, but grading can do without a prompt."""
    prompts = _prompt_columns(tuple(row))
    if settings.prompt or settings.template or not all(is_blank(row[name]) for name in prompts):
        return read_problem(row, _layout(tuple(row), settings), where, from_arrow)
    row = row | {"prompt": "none"}
    return dataclasses.replace(read_problem(row, _layout(tuple(row), settings), where, from_arrow), prompt="")


@functools.lru_cache(maxsize=64)
def _prompt_columns(columns: tuple[str, ...]) -> list[str]:
    return columns_named(itertools.chain(*PROMPT_TIERS), columns)
