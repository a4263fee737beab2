"""The query in a response."""

import contextlib
import json
import re
import sqlite3
from collections.abc import Sequence

from rollwise.rewards.verifiers.fences import Block, code_blocks
from rollwise.rewards.verifiers.markup import TEXT_MACRO, boxes

_DIALECTS = ("sql", "sqlite", "mysql", "postgres", "postgresql", "pgsql", "tsql", "plsql")
_NAME = r"""(?:\w++|"[^"\n]++"|`[^`\n]++`|\[[^]\n]++\])"""
_OPENING = rf"(?:select\b|with\s++(?:recursive\s++)?{_NAME}\s*+(?:\(|as\s*+(?:(?:not\s++)?materialized\s*+)?\())"
_COMMENTS = r"(?:\s|--[^\n]*+|/\*.*?\*/)*+"
_QUERY = re.compile(rf"{_COMMENTS}{_OPENING}", re.IGNORECASE | re.DOTALL)
_ASIDE = re.compile(
    rf"""{_COMMENTS}(?: \Z | [^a-z(]                                                  # a comment, or a result
    | [^\n]*+\n[-+|= ]{{3}}                                                           # a result under its header
    | (?:create|alter|drop|insert|update|delete|pragma|explain|analyze|vacuum)\b      # another kind of statement
    | (?:from|where|group|having|order|limit|(?:\w++\ ){{0,2}}join|on|and|or)\b )     # a clause""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_FAULTY_QUERY = re.compile(r"\W*+(?:sel|with\b).*?\bfrom\b", re.IGNORECASE | re.DOTALL)
_OPENS_LINE = re.compile(rf"^[ \t]*+(?={_OPENING}(?!\s++the\b))", re.IGNORECASE | re.MULTILINE)
_AFTER_LABEL = re.compile(rf"(?:[:>\]]|```sql)[ \t]*+(?={_OPENING}(?!\s++the\b))", re.IGNORECASE)
_IN_JSON = re.compile(
    r'"(?:final_)?(?:sql|query|sql_query|answer)": *+("(?:[^"\\\n]|\\["\\/nrt]|\\u[\da-f]{4})*+")', re.IGNORECASE
)
_MARKUP = re.compile(r"```|</\w|<\||\[/\w")
_PROSE = re.compile(
    r"""--[^\n]*+ | /\*.*?(?:\*/|\Z) | '[^']*+'             # what these hold is no prose
    | (?P<start> \.(?=\s++[A-Z][a-z]*+[\s,:.'!]|\s*+\Z)     # a full stop
      | \n\n(?=(?:And|Or|[*-])\ [a-z]) )                    # a paragraph that SQLite could take for a condition""",
    re.DOTALL | re.VERBOSE,
)
_CLAUSES = "from|where|group|having|order|limit|join|inner|left|on|and|or|union|except|intersect"
_GOES_ON = re.compile(rf"\s*+(?:[,)]|(?:{_CLAUSES}|{_CLAUSES.upper()})\b)|\n[ \t]*+(?!SELECT|WITH)[A-Z]{{3,}} ")
_MOST_LINES = 200
_ON_ONE_LINE = re.compile(r"```(sql(?:ite)?[ \t]++)?([^`\n]++(?:`[^`\n]++`[^`\n]*+)*+)```", re.IGNORECASE)
_IN_BACKTICKS = re.compile(r"(?<!`)`([^`\n]++)`")
_STATEMENT = re.compile(r"""(?:'[^']*+'|"[^"]*+"|--[^\n]*+|/\*.*?(?:\*/|\Z)|[^;])*+""", re.DOTALL)


def extract_query(text: str, cut: bool = False) -> str:
    """The first statement of the last block that is meant as a query; in a finished reply, else of a bare query."""
    marked = _marked(text, cut)
    bare = [] if cut else list(filter(_QUERY.match, _unmarked(text)))
    fallbacks = bare or [block.code for block in marked] or [""]
    meant = (block.code for block in reversed(marked) if _is_meant_as_query(block, marked))
    return _first_statement(next(meant, fallbacks[-1]))


def _first_statement(text: str) -> str:
    statement = _STATEMENT.match(text)
    return statement[0].strip() if statement else ""


def _marked(text: str, cut: bool) -> list[Block]:
    blocks = code_blocks(text, *_DIALECTS, cut=cut)
    blocks += [Block(TEXT_MACRO.sub(r"\1", box.content), box.start, is_named=False) for box in boxes(text)]
    blocks += [Block(json.loads(it[1], strict=False), it.start(), is_named=False) for it in _IN_JSON.finditer(text)]
    blocks += [Block(it[2], it.start(), is_named=bool(it[1])) for it in _ON_ONE_LINE.finditer(text)]
    return sorted(blocks, key=lambda block: block.rank)


def _is_meant_as_query(block: Block, blocks: Sequence[Block]) -> bool:
    """A faulty query counts too, or a draft would be graded in its place. A block without a name may be an output."""
    if _QUERY.match(block.code):
        return True
    if not block.is_named:
        return bool(_FAULTY_QUERY.match(block.code))
    if _ASIDE.match(block.code):
        return False
    excerpt = block.code.strip()
    return not any(excerpt in other.code for other in blocks if other.start < block.start)


def _unmarked(text: str) -> list[str]:
    """The query that opens a line or follows a label such as `SQL:`, or else those in backticks. Capitals win."""
    starts = [start for pattern in (_OPENS_LINE, _AFTER_LABEL) if (start := pattern.search(text))]
    if starts:
        start = min(starts, key=lambda start: (not text[start.end() : start.end() + 4].isupper(), start.end()))
        rest = _MARKUP.split(text[start.end() :], maxsplit=1)[0]
        return [_without_prose(_first_statement(rest))]
    return _IN_BACKTICKS.findall(text)


def _without_prose(text: str) -> str:
    """The most lines that are a whole query, up to any sure sign of prose. A faulty clause stays in it."""
    stops = [found.start() for found in _PROSE.finditer(text) if found["start"]][:_MOST_LINES]
    line_ends = [end.start() for end in re.finditer(r"\n|\Z", text)][:_MOST_LINES]
    with contextlib.closing(sqlite3.connect(":memory:")) as parser:
        parser.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
        ends = (end for end in (*stops, *reversed(line_ends)) if _parses(parser, text[:end]))
        end = next(ends, len(text))
    return text if _GOES_ON.match(text, end) else text[:end]


def _parses(parser: sqlite3.Connection, query: str) -> bool:
    """SQLite asks for leave once it has parsed a statement. It never gets it here, so nothing runs."""
    try:
        parser.execute(query)
    except (sqlite3.Error, ValueError) as error:
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH
    return False
