"""Which pictures a row has, and where each stands in its prompt. TRL, verl and EasyR1 all differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollwise.data.columns import Row, columns_named, is_blank, pick
from rollwise.data.messages import content_parts, is_picture, part_text, prompt_text
from rollwise.data.pictures import SOURCE_KEYS, Picture
from rollwise.data.problem import Message, Problem
from rollwise.data.settings import DataSettings
from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError, suggest

MARK = "<image>"
_PLACEHOLDER = {"type": "image"}


def picture_columns(columns: Sequence[str], settings: DataSettings) -> list[str]:
    """The columns that may hold a row's pictures, as the data spells them."""
    if (name := settings.pictures) == "none":
        return []
    found = columns_named([name] if name else ["images", "image"], columns)
    if name and not found:
        raise RollwiseError(f"--dataset.pictures names '{name}', which is no column.{suggest(name, map(str, columns))}")
    return found


def find_pictures(problem: Problem, row: Row, columns: Sequence[str], folder: Path, settings: DataSettings) -> Problem:
    """The problem with its pictures. Those within its messages are taken out, so that the prompt stays JSON."""
    if settings.pictures == "none":
        return problem
    prompt = problem.prompt
    listed = _in_columns(row, columns)
    parts = [] if isinstance(prompt, str) else [part for m in prompt for part in content_parts(m) if is_picture(part)]
    within = [part for part in parts if any(part.get(key) is not None for key in SOURCE_KEYS)]
    values = within or listed
    places = len(parts) or prompt_text(prompt).count(MARK)
    if places not in (0, len(values)) and (values or parts or columns):
        raise RollwiseError(f"the prompt has places for {places} picture(s), and the row has {len(values)}.")
    if not values:
        return problem
    if not isinstance(prompt, str) and parts:
        prompt = [_with_placeholders(message) for message in prompt]
    pictures = tuple(Picture.read(value, folder, settings.max_pixels) for value in values)
    return replace(problem, prompt=prompt, pictures=pictures)


def placed(messages: Sequence[Message], count: int) -> list[Message]:
    """Messages as lists of parts, with a placeholder for each picture: where marked, or before the user's text."""
    marked = not any(is_picture(part) for message in messages for part in content_parts(message))
    parted = [message | {"content": list(_split(content_parts(message), marked))} for message in messages]
    if not any(is_picture(part) for message in parted for part in message["content"]):
        first = next((message for message in parted if message["role"] == "user"), parted[0])
        first["content"][:0] = [_PLACEHOLDER] * count
    return parted


def _in_columns(row: Row, columns: Sequence[str]) -> list[Any]:
    for column in columns:
        if not is_blank(value := unpack(pick(row, (column,)))):
            return list(value) if isinstance(value, list | tuple) else [value]
    return []


def _with_placeholders(message: Message) -> Message:
    if not any(map(is_picture, content_parts(message))):
        return message
    return message | {"content": [dict(_PLACEHOLDER) if is_picture(part) else part for part in message["content"]]}


def _split(parts: Sequence[Any], marked: bool) -> Iterator[dict[str, Any]]:
    for part in parts:
        if is_picture(part):
            yield _PLACEHOLDER
        else:
            text = part_text(part)
            for index, piece in enumerate(text.split(MARK) if marked else [text]):
                if index:
                    yield _PLACEHOLDER
                if piece:
                    yield {"type": "text", "text": piece}
