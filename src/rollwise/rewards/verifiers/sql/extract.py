"""The query in a response."""

import json
import re

from rollwise.rewards.verifiers.fences import code_blocks
from rollwise.rewards.verifiers.markup import TEXT_MACRO, boxes

_DIALECTS = ("sql", "sqlite", "mysql", "postgres", "postgresql", "pgsql", "tsql", "plsql")
_OPENING = r"(?:select\b|with\s++(?:recursive\s++)?\w++\s*+(?:\(|as\s*+\())"
_QUERY = re.compile(rf"(?:\s|--[^\n]*+|/\*.*?\*/)*+{_OPENING}", re.IGNORECASE | re.DOTALL)
_OPENS_LINE = re.compile(rf"^[ \t]*+(?={_OPENING}(?!\s++the\b))", re.IGNORECASE | re.MULTILINE)
_AFTER_LABEL = re.compile(rf"(?:[:>\]]|```sql)[ \t]*+(?={_OPENING}(?!\s++the\b))", re.IGNORECASE)
_IN_JSON = re.compile(
    r'"(?:final_)?(?:sql|query|sql_query|answer)": *+("(?:[^"\\\n]|\\["\\/nrt]|\\u[\da-f]{4})*+")', re.IGNORECASE
)
_PROSE_RESUMES = re.compile(r"\n\n|```|</\w|<\||\[/\w")
_ON_ONE_LINE = re.compile(r"```(?:sql(?:ite)?[ \t]++)?([^`\n]++(?:`[^`\n]++`[^`\n]*+)*+)```", re.IGNORECASE)
_IN_BACKTICKS = re.compile(r"(?<!`)`([^`\n]++)`")
_STATEMENT = re.compile(r"""(?:'[^']*+'|"[^"]*+"|--[^\n]*+|/\*.*?(?:\*/|\Z)|[^;])*+""", re.DOTALL)


def extract_query(text: str, cut: bool = False) -> str:
    """The first statement of the last block or tag that holds a query; in a finished reply, else of a bare query."""
    marked = [
        *(TEXT_MACRO.sub(r"\1", box.content) for box in boxes(text)),
        *(json.loads(value, strict=False) for value in _IN_JSON.findall(text)),
        *_ON_ONE_LINE.findall(text),
        *(block.code for block in code_blocks(text, *_DIALECTS, cut=cut)),
    ]
    candidates = [*([] if cut else _unmarked(text)), *marked]
    queries = [candidate for candidate in candidates if _QUERY.match(candidate)]
    statement = _STATEMENT.match((queries or marked or [""])[-1])
    return statement[0].strip() if statement else ""


def _unmarked(text: str) -> list[str]:
    """The query that opens a line or follows a label such as `SQL:`, or else those in backticks. Capitals win."""
    starts = [start for pattern in (_OPENS_LINE, _AFTER_LABEL) if (start := pattern.search(text))]
    if starts:
        start = min(starts, key=lambda start: (not text[start.end() : start.end() + 4].isupper(), start.end()))
        return _PROSE_RESUMES.split(text[start.end() :], maxsplit=1)[:1]
    return _IN_BACKTICKS.findall(text)
