"""Which pictures a row has, and where each stands in its prompt. TRL, verl and EasyR1 all differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollwise.errors import RollwiseError, suggest
from rollwise.tasks.columns import Row, find_column, is_blank, pick, unpack
from rollwise.tasks.messages import prompt_text
from rollwise.tasks.pictures import HOLDERS, Picture
from rollwise.tasks.problem import Message, Problem
from rollwise.tasks.settings import DataSettings

MARK = "<image>"
_PLACE = {"type": "image"}


def illustrate(problem: Problem, row: Row, folder: Path, settings: DataSettings) -> Problem:
    """The problem with its pictures. Those within its messages are taken out, so that the prompt stays JSON."""
    if settings.pictures == "none":
        return problem
    prompt, listed = problem.prompt, _listed(row, settings.pictures)
    parts = [] if isinstance(prompt, str) else [part for m in prompt for part in _parts(m) if _is_picture(part)]
    within = [part for part in parts if any(part.get(key) is not None for key in HOLDERS)]
    values = within or listed
    places = len(parts) or prompt_text(prompt).count(MARK)
    named = settings.pictures or any(find_column(name, row) for name in ("images", "image"))
    if places not in (0, len(values)) and (values or parts or named):
        raise RollwiseError(f"the prompt has places for {places} picture(s), and the row has {len(values)}.")
    if not values:
        return problem
    if not isinstance(prompt, str) and parts:
        prompt = [_emptied(message) for message in prompt]
    pictures = tuple(Picture.read(value, folder, settings.max_pixels) for value in values)
    return replace(problem, prompt=prompt, pictures=pictures)


def placed(messages: Sequence[Message], count: int) -> list[Message]:
    """Messages in parts, with a place for each picture: as marked, or else before the user's first words."""
    marked = not any(_is_picture(part) for message in messages for part in _parts(message))
    parted = [message | {"content": list(_split(_parts(message), marked))} for message in messages]
    if not any(_is_picture(part) for message in parted for part in message["content"]):
        first = next((message for message in parted if message["role"] == "user"), parted[0])
        first["content"][:0] = [_PLACE] * count
    return parted


def _listed(row: Row, name: str | None) -> list[Any]:
    columns = [column for each in ([name] if name else ["images", "image"]) if (column := find_column(each, row))]
    if name and not columns:
        raise RollwiseError(f"--dataset.pictures names '{name}', which is no column.{suggest(name, map(str, row))}")
    for column in columns:
        if not is_blank(value := unpack(pick(row, (column,)))):
            return list(value) if isinstance(value, list | tuple) else [value]
    return []


def _parts(message: Message) -> list[Any]:
    content = message.get("content", "")
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _emptied(message: Message) -> Message:
    if not any(map(_is_picture, _parts(message))):
        return message
    return message | {"content": [dict(_PLACE) if _is_picture(part) else part for part in message["content"]]}


def _split(parts: Sequence[Any], marked: bool) -> Iterator[dict[str, Any]]:
    for part in parts:
        if _is_picture(part):
            yield _PLACE
        elif isinstance(part, Mapping) and part.get("type", "text") != "text":
            raise RollwiseError(f"the prompt has a part of type '{part['type']}'; only text and pictures are read.")
        else:
            text = (part.get("text") or "") if isinstance(part, Mapping) else str(part)
            for index, piece in enumerate(text.split(MARK) if marked else [text]):
                yield from [_PLACE] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)
