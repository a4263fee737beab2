"""Reading and writing a stored JSON document, which carries the version of its format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic

from rollwise.errors import RollwiseError, check_format
from rollwise.storage.files import atomically


class DamagedError(RollwiseError):
    """A stored file is not as it was written."""


def read_record(path: Path, known: int, shape: type[pydantic.BaseModel] | None = None) -> dict[str, Any]:
    """A JSON file of a known format, that has at least what `shape` asks for."""
    record = read_json(path)
    check_format(path, record["format"], known)
    if shape:
        with damage_in(path):
            shape.model_validate(record)
    return record


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object that states its format, whichever that is."""
    try:
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            raise ValueError("it states no format")
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is missing or damaged: {error}.") from error
    return record


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(record, indent=1) + "\n", "utf-8")


@contextmanager
def damage_in(path: Path) -> Iterator[None]:
    """For code that takes a stored document apart, and fails where that has not the shape that it was written in."""
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")]))
        raise DamagedError(f"{path} is damaged: {cause}.") from error
    except KeyError as error:
        raise DamagedError(f"{path} is damaged: {error} is missing.") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error
