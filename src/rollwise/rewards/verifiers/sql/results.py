"""Whether a query gave a result that the gold query could have given."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Rows = Sequence[Sequence[str]]

_MOST_ORDERS = 5040
_NOT_SYNTAX = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*\]|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_PARENTHESES = re.compile(r"\([^()]*\)")
_ORDER_BY = re.compile(r"\border\s+by\b.*?(?=\blimit\b|;|\Z)", re.IGNORECASE | re.DOTALL)
_OFFSET = re.compile(r"limit\s+(?:(\d+)\s*,|.*\boffset\s+(\d+))", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Expected:
    width: int
    ties: Sequence[tuple[int, Rows]]
    """In order, so many places that these rows may fill in any order. A LIMIT may leave more rows than places."""

    @property
    def length(self) -> int:
        return sum(places for places, _ in self.ties)

    def admits(self, width: int, rows: Rows) -> bool:
        """Columns may come in any order. Repeated rows count."""
        if width != self.width or len(rows) != self.length:
            return False
        # With the number of its tie beside each row, the whole comparison is one of multisets.
        allowed = [(tie, row) for tie, (_, tied) in enumerate(self.ties) for row in tied]
        places = (tie for tie, (count, _) in enumerate(self.ties) for _ in range(count))
        found = list(zip(places, rows, strict=True))
        ours = [_values(allowed, [column]) for column in range(width)]
        theirs = [_values(found, [column]) for column in range(width)]
        fitting = [[column for column in range(width) if theirs[column] <= values] for values in ours]
        if not all(fitting):
            return False
        whole = _values(allowed, range(width))
        orders = itertools.islice(_orders(fitting, list(zip(*rows, strict=True)), []), _MOST_ORDERS)
        return not rows or any(_values(found, order) <= whole for order in orders)


def ordering(query: str) -> tuple[str, int] | None:
    """A query up to the end of its outer ORDER BY, and how many rows it skips. None if it has no order."""
    outline = _NOT_SYNTAX.sub(_blank, query)
    while (outer := _PARENTHESES.sub(_blank, outline)) != outline:
        outline = outer
    if not (order := _ORDER_BY.search(outline)):
        return None
    offset = _OFFSET.match(outline, order.end())
    return query[: order.end()], int(offset[1] or offset[2]) if offset else 0


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _values(rows: Sequence[tuple[int, Sequence[str]]], columns: Sequence[int]) -> Counter[tuple[object, ...]]:
    return Counter((tie, *(row[column] for column in columns)) for tie, row in rows)


def _orders(fitting: Sequence[list[int]], columns: Sequence[object], taken: list[int]) -> Iterator[list[int]]:
    """The orders of the found columns in which each fits its place. Of equal columns, one is tried."""
    if len(taken) == len(fitting):
        yield taken
        return
    free = {columns[column]: column for column in fitting[len(taken)] if column not in taken}
    for column in free.values():
        yield from _orders(fitting, columns, [*taken, column])
