"""Runs in a process of its own, as text: queries that can only read."""

import json
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

Row = tuple[str, ...]

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
# Opening a virtual table, such as json_each, prepares writes that are never run. `query_only` stops any that is.
_WRITING = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
_PRAGMAS = ("data_version", "page_size")  # full-text and R-tree tables read these
_DIGITS = 12  # the order of a sum changes the last ones


def print_rows() -> None:
    request = json.load(sys.stdin)
    cursor = _connect(request["database"]).execute(request["query"])
    if cursor.description is None:
        raise ValueError("it is not a query")
    rows = cursor.fetchall() if request["most"] is None else cursor.fetchmany(request["most"])
    print(json.dumps({"width": len(cursor.description), "rows": list(_spelled_rows(rows))}))


def print_ties() -> None:
    """The runs of tied rows that reach into the places from `start` to `stop`: how many places each has, and its rows.

    The query ends with its ORDER BY. It is run with ties broken upwards and downwards, and a run of ties ends where
    both have given the same rows.
    """
    request = json.load(sys.stdin)
    database = _connect(request["database"])
    results = []
    for direction in ("ASC", "DESC"):
        breakers = "".join(f", {column + 1} COLLATE BINARY {direction}" for column in range(request["width"]))
        results.append(_spelled_rows(database.execute(f"{request['query']}\n{breakers}")))
    ties = []
    rows: list[Row] = []
    surplus: Counter[Row] = Counter()
    for end, (upwards, downwards) in enumerate(zip(*results, strict=True), 1):
        rows.append(upwards)
        for row, change in ((upwards, 1), (downwards, -1)):
            surplus[row] += change
            if not surplus[row]:
                del surplus[row]
        if surplus:
            continue
        places = min(end, request["stop"]) - max(end - len(rows), request["start"])
        if places > 0:
            ties.append((places, rows))
        if end >= request["stop"]:
            break
        rows = []
    print(json.dumps(ties))


def _connect(uri: str) -> sqlite3.Connection:
    database = sqlite3.connect(f"{uri}?mode=ro", uri=True)
    database.text_factory = lambda text: text.decode(errors="replace")  # some of Spider's text is not UTF-8
    database.execute("PRAGMA temp_store = MEMORY")
    database.execute("PRAGMA query_only = ON")
    database.set_authorizer(_authorize)
    return database


def _authorize(action: int, name: str | None, *_: str | None) -> int:
    is_allowed = action in _READING + _WRITING or (action == sqlite3.SQLITE_PRAGMA and name in _PRAGMAS)
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _spelled_rows(rows: Iterable[Iterable[object]]) -> Iterator[Row]:
    return (tuple(map(_spelled, row)) for row in rows)


def _spelled(value: object) -> str:
    """Equal for equal values, such as 2 and 2.0."""
    if isinstance(value, float):
        rounded = value if value.is_integer() else float(f"{value:.{_DIGITS}g}")
        return repr(int(rounded) if rounded.is_integer() else rounded)
    return repr(value)
