"""Rows of CSV and TSV files, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rollwise.data.answers import ANSWER_TIERS
from rollwise.data.columns import PROMPT_TIERS, Row, columns_named, fold
from rollwise.data.headers import find_header
from rollwise.data.settings import DataSettings
from rollwise.data.spelled import Bracketed
from rollwise.data.template import template_fields
from rollwise.data.textfiles import read_lines, too_large
from rollwise.data.totals import is_total
from rollwise.errors import RollwiseError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,\d+")


def read_csv(path: Path, settings: DataSettings) -> Iterator[tuple[str, Row]]:
    # csv's limit holds for the whole process, so never lower it. `_records` checks max_row_chars.
    csv.field_size_limit(max(csv.field_size_limit(), min(settings.max_row_chars + 1, 2**31 - 1)))
    known = _known_names(settings)
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS
    if (found := find_header(read_lines(path, settings), delimiters, known)) is None:
        return
    skipped, delimiter = found
    lines = read_lines(path, settings)
    if title := "".join(itertools.islice(lines, skipped)).strip(f"{_DELIMITERS} \n"):
        log.warning("%s: the header is on line %d; skipped %.60r above it.", path.name, skipped + 1, title)
    records = _records(lines, delimiter, path.name, skipped, settings)
    where, header = next(records, ("", []))
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise RollwiseError(f"{where}: two columns are named '{repeated[0]}'. Rename one.")
    width = max((index for index, name in enumerate(header, 1) if name), default=0)
    needed = max((index for index, name in enumerate(header, 1) if fold(name) in known), default=width)
    check_commas = delimiter == ";"
    prompt_at = _prompt_place(header, settings)
    has_only_words = True  # in a list of words, "total" is one more
    for where, cells in records:
        if cells == header:
            log.warning("%s: skipped a repeat of the header.", where)
            continue
        prompt = cells[prompt_at] if prompt_at < len(cells) else ""
        if is_total(cells, prompt):
            if not (prompt and has_only_words):
                log.warning("%s: skipped %.60r, which sums up the other rows.", where, delimiter.join(cells))
                continue
            log.warning("%s: '%s' is read as a problem. If that row sums up the others, remove it.", where, prompt)
        has_only_words = has_only_words and prompt.isascii() and prompt.isalpha()
        if len(cells) < needed or any(cells[width:]):
            raise RollwiseError(
                f"{where}: the header has {width} columns, but this row has {len(cells)}. "
                f"Give it a cell for each, and quote any that holds {delimiter!r} or a line break."
            )
        row = {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}
        row |= {name: Bracketed(cell) for name, cell in row.items() if cell.startswith(("[", "{"))}
        if check_commas and (number := _decimal_comma(row, known)):
            log.warning("%s: '%s' is kept as written. If that is a decimal comma, use a point.", where, number)
            check_commas = False  # one warning is enough
        yield where, row


def _prompt_place(header: list[str], settings: DataSettings) -> int:
    """Where the prompt's column is, or else the first."""
    names = [settings.prompt, *template_fields(settings.template or ""), *itertools.chain(*PROMPT_TIERS)]
    return next(map(header.index, columns_named(filter(None, names), header)), 0)


def _known_names(settings: DataSettings) -> set[str]:
    usual = itertools.chain(*PROMPT_TIERS, *ANSWER_TIERS, ["response"])
    named = [settings.prompt, settings.answer, *template_fields(settings.template or "")]
    return {fold(name) for name in (*usual, *named) if name}


def _records(
    lines: Iterator[str], delimiter: str, name: str, skipped: int, settings: DataSettings
) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row that is not blank, with the line on which the row begins."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            if sum(map(len, cells)) > settings.max_row_chars:
                raise too_large(where, settings)
            if any(cells := [cell.strip() for cell in cells]):
                yield where, cells
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise RollwiseError(
            f"{where}: a quoted cell is not closed properly ({error}). "
            'A cell that begins with a quote must end with one, and quotes inside it are doubled ("").'
        ) from None


def _decimal_comma(row: Row, known: set[str]) -> str | None:
    numbers = (cell for name, cell in row.items() if _DECIMAL_COMMA.fullmatch(cell) and fold(name) in known)
    return next(numbers, None)
