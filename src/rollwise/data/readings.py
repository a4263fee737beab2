"""How to read ambiguous golds, such as `2` among options or `['a', 'b']`. All rows decide it together."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rollwise.data.answers import answer_columns, gold_texts, is_list_column
from rollwise.data.choices import MEANINGS, Choices, choice_columns, is_number, read_choices
from rollwise.data.columns import Row, is_blank, pick
from rollwise.data.golds import holds_several
from rollwise.data.layout import Layout, find_layout
from rollwise.data.settings import DataSettings, Reading
from rollwise.data.spelled import Bracketed, unpack
from rollwise.errors import RollwiseError, blamed

log = logging.getLogger(__name__)

Rows = Sequence[tuple[str, Row]]
RowWithLayout = tuple[str, Row, Layout]


@dataclass(frozen=True, slots=True)
class _Gold:
    where: str
    text: str
    letters: dict[Reading, str]
    """The option that it names, under each reading that fits it."""


def settle_golds(rows: Rows, settings: DataSettings) -> DataSettings:
    """The settings, with `gold_lists` and `gold_is` as these rows call for."""
    if settings.gold_lists is None:
        settings = settings.model_copy(update={"gold_lists": _are_lists(rows, settings)})
    with_options = [each for each in _with_layouts(rows, settings) if each[2].choices or each[2].hidden_choices]
    if settings.gold_is:
        if not with_options:
            log.warning("dataset.gold_is will have no effect on data without options.")
        return settings
    if golds := list(_choice_golds(with_options)):
        return settings.model_copy(update={"gold_is": _reading(golds)})
    if place := next(_index_like_golds(with_options), None):
        log.warning(
            "%s: the answer %s stays a number, since the prompt does not get the row's options. If it is an "
            "option's place, --dataset.gold-is from-0 or from-1 makes it a letter.",
            *(place.where, place.text),
        )
    return settings


def _with_layouts(rows: Rows, settings: DataSettings) -> Iterator[RowWithLayout]:
    @functools.cache
    def layout(columns: tuple[str, ...]) -> Layout:
        # Faults of the layout are reported when the row is read. Grading needs no prompt at all.
        with contextlib.suppress(RollwiseError):
            return find_layout(columns, settings)
        with contextlib.suppress(RollwiseError):
            return Layout(answers=answer_columns(columns, settings), hidden_choices=choice_columns(columns))
        return Layout(answers=())

    return ((where, row, layout(tuple(row))) for where, row in rows)


def _are_lists(rows: Rows, settings: DataSettings) -> bool:
    """Whether a table's `['a', 'b']` is two golds, as pandas saves them, or one, such as a program's output."""
    if not any(isinstance(cell, Bracketed) for _, row in rows for cell in row.values()):
        return False
    first: dict[bool, str] = {}
    for where, row, layout in _with_layouts(rows, settings):
        columns = (keys for tier in layout.answers for keys in tier)
        keys = next((keys for keys in columns if not is_blank(pick(row, keys))), None)
        if keys is None or is_list_column(keys) or (cell := pick(row, keys)) == "[]":
            continue
        with blamed(where):
            is_list = isinstance(cell, Bracketed) and holds_several(unpack(cell))
        first.setdefault(is_list, f"{cell!s:.40} ({where})")
    if len(first) > 1:
        raise RollwiseError(
            f"The answer {first[True]} looks like a list of right answers, but {first[False]} does not. "
            "Say which with --dataset.gold-lists true, or false to keep it as one text."
        )
    if True in first:
        log.warning(
            "Answers such as %s are read as lists of right answers. --dataset.gold-lists false keeps each as one text.",
            first[True],
        )
    return True in first


def _index_like_golds(rows: Iterable[RowWithLayout]) -> Iterator[_Gold]:
    """Golds that look like an option's place, and not like its value."""
    for where, row, layout in rows:
        with contextlib.suppress(RollwiseError):  # a column named `options` may hold anything
            if layout.hidden_choices and (choices := read_choices(row, layout.hidden_choices)):
                numbers = (gold for gold in _golds_of(where, row, layout, choices) if is_number(gold.text))
                yield from (gold for gold in numbers if gold.letters and "text" not in gold.letters)


def _choice_golds(rows: Iterable[RowWithLayout]) -> Iterator[_Gold]:
    for where, row, layout in rows:
        if not layout.choices:
            continue
        with blamed(where):
            choices = read_choices(row, layout.choices)
            golds = list(_golds_of(where, row, layout, choices)) if choices else []
        yield from golds


def _golds_of(where: str, row: Row, layout: Layout, choices: Choices) -> Iterator[_Gold]:
    for tier in layout.answers:
        texts = [text for keys in tier for text in gold_texts(row, keys, layout, choices)]
        yield from (_Gold(where, text, choices.readings(text)) for text in texts)
        if texts:
            return


def _reading(golds: Sequence[_Gold]) -> Reading:
    """The reading that fits all golds; failing that, all numeric golds, since only those are ambiguous."""
    numbers = [gold for gold in golds if is_number(gold.text)]
    if not (fitting := _fitting(golds)):
        golds = [gold for gold in numbers if gold.letters]  # one that fits nothing is refused with its row
        fitting = _fitting(golds)
    if not fitting:
        misfits = {reading: next(gold for gold in golds if reading not in gold.letters) for reading in MEANINGS}
        faults = "; ".join(f"{gold.text} ({gold.where}) is not {MEANINGS[key]}" for key, gold in misfits.items())
        raise RollwiseError(f"The answers name their options in no one way: {faults}. Mend them, or give letters.")
    for gold in golds:
        if len({gold.letters[reading] for reading in fitting}) > 1:
            ways = "; ".join(f"{key} if it is {MEANINGS[key]} ({gold.letters[key]})" for key in fitting)
            raise RollwiseError(
                f"{gold.where}: the answer {gold.text!r:.40} may name several options, and no other row settles it. "
                f"Choose with --dataset.gold-is: {ways}."
            )
    return fitting[0]


def _fitting(golds: Iterable[_Gold]) -> list[Reading]:
    common = set(MEANINGS).intersection(*(gold.letters for gold in golds))
    return [reading for reading in MEANINGS if reading in common]
