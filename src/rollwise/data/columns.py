"""The column names that data sets use, and how a name is matched."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError, suggest

Row = dict[str, Any]
Keys = tuple[str, ...]

# The first tier that a row has is the one read. Within a tier, the columns must agree.
PROMPT_TIERS = (
    ("prompt",),
    ("problem", "question", "query", "instruction", "input", "problem_statement", "question_text"),
    ("messages", "conversation", "conversations"),
)


def fold(name: object) -> str:
    """A name without its case, spaces and dashes: `Final Answer`, `finalAnswer` and `final_answer` match."""
    return re.sub(r"[\s_\-\ufeff]+", "", str(name)).casefold()


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column that `name` means, as the data spells it."""
    columns = list(columns)
    if name in columns:
        return name
    return next((column for column in columns if fold(column) == fold(name)), None)


def columns_named(names: Iterable[str], columns: Collection[str]) -> list[str]:
    """Those of the names that the data has, in this order and as it spells them."""
    return [column for name in names if (column := find_column(name, columns))]


def find_path(name: str, columns: Iterable[str]) -> Keys | None:
    """The keys that lead to `name`, which is a column or reaches into one as `column.key`."""
    columns = list(columns)
    if (column := find_column(name, columns)) is not None:
        return (column,)
    head, *rest = name.split(".")
    return None if (column := find_column(head, columns)) is None else (column, *rest)


def pick(row: Mapping[str, Any], path: Keys) -> Any:
    """The value at a path, or None."""
    value = row[path[0]]
    for key in path[1:]:
        value = unpack(value)
        value = value.get(find_column(key, value)) if isinstance(value, Mapping) else None
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(value: Any) -> Any:
    """A tuple, or an array as pandas holds lists, becomes a list. Any other value comes back as it is."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) else value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value  # NaN, which pandas writes for a missing value
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def present_tiers(tiers: Sequence[Sequence[str]], columns: Sequence[str]) -> list[list[Keys]]:
    """Each tier's columns that the data has. `answer` and `Answer` both count, so that they must agree."""
    found = [[keys for name in tier for column in columns if (keys := find_path(name, [column]))] for tier in tiers]
    return [tier for tier in found if tier]


def require_column(name: str, columns: Sequence[str], flag: str) -> Keys:
    if keys := find_path(name, columns):
        return keys
    known = [str(column) for column in columns]
    raise RollwiseError(f"{flag} names '{name}', but the columns are {quoted_names(known)}.{suggest(name, known)}")


def quoted_names(columns: Sequence[str]) -> str:
    return ", ".join(f"{column!r:.40}" for column in columns[:20]) + (", ..." if len(columns) > 20 else "")
