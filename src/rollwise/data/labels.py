"""What is stored of a problem beside each response, so that responses can be grouped without reading the data again."""

from collections.abc import Mapping
from typing import Any

from rollwise.data.problem import Problem

_LONGEST = 80  # characters. A longer value is a text, and names no group.


def labels(problem: Problem) -> dict[str, Any]:
    """`columns` holds its short values, also those within a record such as verl's `extra_info`; `part` its data set."""
    flat: dict[str, Any] = {}
    for name, value in problem.columns.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[str(name)] = value
    scalars = {name: str(value) for name, value in flat.items() if isinstance(value, str | int | float)}
    columns = {name: value for name, value in scalars.items() if len(value) <= _LONGEST}
    return {"part": problem.part, "columns": columns} if problem.part else {"columns": columns}
