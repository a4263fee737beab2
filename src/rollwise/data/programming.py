"""The layouts of MBPP, LiveCodeBench, APPS and Spider, whose prompts are put together from several columns."""

import contextlib
import logging
import os
import re
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

from rollwise.data.answers import answer_columns
from rollwise.data.columns import PROMPT_TIERS, Row, is_blank, pick
from rollwise.data.settings import DataSettings
from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError

log = logging.getLogger(__name__)

PYTHON_INSTRUCTION = "Answer with the whole code in one ```python block."

_SPIDER_FOLDERS = ("database", "test_database")
_NO_INPUTS = re.compile(r'\s*(?:\{\}|null)\s*$|\{(?:"fn_name": "\w*", )?"inputs": ?\[\]')


class ProgrammingLayouts:
    """Finds the prompts and the databases of one source's rows. Its own folder is `folder`."""

    def __init__(self, folder: Path, settings: DataSettings) -> None:
        self._settings = settings
        named = settings.databases
        self._folders = [Path(named)] if named else [folder / name for name in _SPIDER_FOLDERS]
        self._schemas: dict[Path, str] = {}

    def database(self, row: Row) -> Path | None:
        """The file that the column `db_id` names, if there is one."""
        name = row.get("db_id")
        if is_blank(name) or Path(str(name)).name != str(name):
            return None
        places = (place / f"{name}.sqlite" for folder in self._folders for place in (folder / str(name), folder))
        return next((place.resolve() for place in places if os.path.isfile(place)), None)  # noqa: PTH113

    def with_prompt(self, row: Row) -> Row:
        """The row with a `prompt`, if it has one of the layouts and the user has not said what the prompt is."""
        if self._settings.prompt or self._settings.template:
            return row
        if "prompt" in row:
            return row | {"prompt": _mbpp(row, "prompt")} if _is_sanitised_mbpp(row) else row
        if row.keys() >= {"text", "test_list"}:
            return row | {"prompt": _mbpp(row, "text")}
        if row.keys() >= {"question_content", "public_test_cases"}:
            return row | {"prompt": _livecodebench(row)}
        if ("starter_code" in row or "input_output" in row) and (prompt := _with_start(row)):
            return row | {"prompt": prompt}
        if row.keys() >= {"db_id", "question", "query"}:
            return {"answer": row["query"]} | row | {"prompt": self._spider(row)}
        return row

    def _spider(self, row: Row) -> str:
        if (database := self.database(row)) is None:
            name = row["db_id"]
            raise RollwiseError(
                f"there is no database {self._folders[0]}/{name}/{name}.sqlite. "
                "Name the folder that holds the databases with --dataset.databases."
            )
        if database not in self._schemas:
            self._schemas[database] = _schema(database)
        question = _text(row, "question")
        return f"{self._schemas[database]}\n\n{question}\n\nAnswer with one SQLite query in a ```sql block."


def without_untested(rows: Iterable[tuple[str, Row]], settings: DataSettings) -> list[tuple[str, Row]]:
    """APPS and TACO list problems that have no tests. With no other gold either, nothing can judge their answers."""
    rows = list(rows)
    untested = {where for where, row in rows if "input_output" in row and _has_no_gold(row, settings)}
    if not untested or len(untested) == len(rows):
        return rows
    first = next(where for where, _ in rows if where in untested)
    log.warning("Left out %d of %d rows, which have no tests (first: %s).", len(untested), len(rows), first)
    return [(where, row) for where, row in rows if where not in untested]


def _has_no_gold(row: Row, settings: DataSettings) -> bool:
    tests = row["input_output"]
    if isinstance(tests, Mapping):
        is_empty = all(is_blank(cell) for key, cell in tests.items() if key != "fn_name")
    else:
        is_empty = is_blank(tests) or bool(_NO_INPUTS.match(str(tests)))
    if not is_empty or not is_blank(row.get(settings.completion or "completion")):
        return False
    others = (keys for tier in answer_columns(tuple(row), settings) for keys in tier if keys != ("input_output",))
    return all(is_blank(pick(row, keys)) for keys in others)


def _is_sanitised_mbpp(row: Row) -> bool:
    return row.keys() >= {"code", "test_list"} and isinstance(row["prompt"], str) and "assert" not in row["prompt"]


def _mbpp(row: Row, column: str) -> str:
    """The tests are all that names the function, so the benchmark shows them."""
    tests = unpack(row["test_list"]) or ""
    shown = "\n".join(map(str, tests)) if isinstance(tests, list) else tests
    return f"{_text(row, column)} It should pass these tests:\n\n{shown}\n\n{PYTHON_INSTRUCTION}"


def _livecodebench(row: Row) -> str:
    if is_blank(row.get("starter_code")):
        form = "Read from standard input, and write to standard output."
    else:
        form = _start(row)
    return f"{_text(row, 'question_content')}\n\n{form}\n\n{PYTHON_INSTRUCTION}"


def _with_start(row: Row) -> str | None:
    """The question, with the code to start from or the function's name, where its text does not give that."""
    asked = [row[name] for name in PROMPT_TIERS[1] if isinstance(row.get(name), str) and row[name].strip()]
    if len(asked) != 1:
        return None
    question = asked[0].strip()
    if not is_blank(row.get("starter_code")):
        is_shown = _text(row, "starter_code") in question
        return None if is_shown else f"{question}\n\n{_start(row)}\n\n{PYTHON_INSTRUCTION}"
    tests = row.get("input_output")
    tests = unpack(tests) if isinstance(tests, str) and "fn_name" in tests else tests
    name = tests.get("fn_name") if isinstance(tests, Mapping) else None
    if not name or str(name) in question:
        return None
    return f"{question}\n\nName the function `{name}`.\n\n{PYTHON_INSTRUCTION}"


def _start(row: Row) -> str:
    return f"Start from this code:\n\n```python\n{_text(row, 'starter_code')}\n```"


def _text(row: Row, column: str) -> str:
    if is_blank(row[column]):
        raise RollwiseError(f"the prompt ('{column}') is empty. Fill or remove the row.")
    return str(row[column]).strip()


def _schema(database: Path) -> str:
    tables = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
    try:
        with contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            return "\n".join(f"{statement};" for (statement,) in connection.execute(tables))
    except sqlite3.Error as error:
        raise RollwiseError(f"{database} cannot be read as a SQLite database: {error}.") from error
