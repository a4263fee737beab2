"""Problems from wherever the user keeps them."""

import logging
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollwise.data import geometry
from rollwise.data.columns import Row, is_blank
from rollwise.data.files import READERS, extension, read_rows
from rollwise.data.generated import generate, is_generated
from rollwise.data.gym import gym_problems, is_gym
from rollwise.data.hub import read_hub, read_objects
from rollwise.data.layout import Layout, find_layout, read_problem
from rollwise.data.messages import prompt_text
from rollwise.data.multimodal import find_pictures, picture_columns
from rollwise.data.problem import Problem
from rollwise.data.programming import ProgrammingLayouts, without_untested
from rollwise.data.readings import settle_golds
from rollwise.data.sets import fingerprint, overlap, split_problems
from rollwise.data.settings import DataSettings
from rollwise.data.textfiles import too_large
from rollwise.errors import RollwiseError, blamed
from rollwise.plugins import ROWS_IN_PYTHON
from rollwise.settings.backslashes import lost_backslash

__all__ = ["Source", "fingerprint", "load_problems", "overlap", "split_problems"]

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPREADSHEET_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_CODE = re.compile(r'\[?\{\s*"|assert\b|(?i:select)\s')  # tests, or a query
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def load_problems(source: Source, settings: DataSettings, *, default_split: str = "train") -> list[Problem]:
    """Read a file, a folder, a Hub id, `generated:TASK`, a `datasets.Dataset` or a list of dicts."""
    if isinstance(source, str) and source == ROWS_IN_PYTHON:
        raise RollwiseError("That run got these rows from Python. Run its program again, or give them as a file.")
    if is_generated(source):
        return generate(str(source).removeprefix("generated:"), settings, default_split)
    if is_gym(source):
        return gym_problems(str(source), settings, default_split)
    layouts: dict[tuple[str, ...], tuple[Layout, list[str]]] = {}
    problems = []
    folder = _folder(source)
    rows = deque(row for row in source_rows(source, settings, default_split) if not all(map(is_blank, row[1].values())))
    rows = deque(without_untested(rows, settings))
    settings = settle_golds(rows, settings)
    programming = ProgrammingLayouts(folder, settings)
    from_arrow = is_arrow(source)
    while rows:
        where, row = rows.popleft()  # so that rows and problems are never all held at once
        with blamed(where):
            row = programming.with_prompt(row)
            if (columns := tuple(row)) not in layouts:
                layouts[columns] = find_layout(columns, settings), picture_columns(columns, settings)
            layout, image_columns = layouts[columns]
            problem = find_pictures(read_problem(row, layout, where, from_arrow), row, image_columns, folder, settings)
        if database := programming.database(row):
            problem = replace(problem, database=database)
        _check(problem, settings)
        problems.append(problem)
    name = source if isinstance(source, str | os.PathLike) else "The data"
    if not problems:
        raise RollwiseError(f"{name} has no rows.")
    if settings.answer and all(problem.answer is None for problem in problems):
        raise RollwiseError(f"{name} has nothing under '{settings.answer}'. Check --dataset.answer.")
    if shown := next(filter(None, (layout.shown_answer for layout, _ in layouts.values())), None):
        log.warning("The prompts show '%s', which is the gold. Is that meant?", shown)
    _warn_of_suspect_rows(problems)
    return problems


def is_arrow(source: Source) -> bool:
    """Whether Arrow holds the rows, as in Parquet and in all that `datasets` loads."""
    if isinstance(source, str | os.PathLike):
        return extension(Path(source)) not in READERS.keys() - {".parquet"}
    return hasattr(source, "features") or isinstance(source, Mapping)


def _folder(source: Source) -> Path:
    """The folder that the paths of pictures are relative to."""
    if not isinstance(source, str | os.PathLike):
        return Path()
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent
    return path if os.path.isdir(path) else Path()  # noqa: PTH112


def source_rows(source: Source, settings: DataSettings, default_split: str) -> Iterator[tuple[str, Row]]:
    if not isinstance(source, str | os.PathLike):
        return read_objects(source, "the data", settings, default_split)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        for folder in (path, path / (settings.split or default_split)):
            if geometry.holds_problems(folder):
                return geometry.read_problems(folder)
        return read_hub(str(path), settings, default_split)
    is_file = extension(path) in READERS or not _HUB_ID.fullmatch(str(source)) or os.path.lexists(path)
    if isinstance(source, str) and not is_file:
        return read_hub(source, settings, default_split)
    if settings.config or (settings.split and extension(path) != ".json"):
        log.warning("%s is one file, so it is read whole, whatever --dataset.config and .split say.", path.name)
    return read_rows(path, settings)


def _check(problem: Problem, settings: DataSettings) -> None:
    text = prompt_text(problem.prompt) + (problem.answer or "")
    if len(text) > settings.max_row_chars:
        raise too_large(problem.where, settings)
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RollwiseError(f"{problem.where}: {half[0]!a} is half of a character. Mend or remove it.")


def _warn_of_suspect_rows(problems: Sequence[Problem]) -> None:
    unanswered = [problem for problem in problems if problem.answer is None]
    doubts = {
        "no answer, unlike the others": unanswered if len(unanswered) < len(problems) else [],
        "an answer that looks like a worked solution, without \\boxed{} or ####": [
            problem for problem in problems if len(problem.answer or "") > 300 and not _CODE.match(problem.answer or "")
        ],
        "a spreadsheet's error in place of an answer": [
            problem for problem in problems if problem.answer in _SPREADSHEET_ERRORS
        ],
        "a control character where LaTeX had a backslash, which JSON needs doubled": [
            problem for problem in problems if lost_backslash(prompt_text(problem.prompt) + (problem.answer or ""))
        ],
    }
    for doubt, cases in doubts.items():
        if cases:
            log.warning("%d of %d rows have %s (first: %s).", len(cases), len(problems), doubt, cases[0].where)
