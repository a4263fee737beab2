"""Which columns of a row hold its gold answers."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollwise.data.choices import Choices
from rollwise.data.columns import Keys, Row, fold, pick, present_tiers, require_column
from rollwise.data.golds import all_of, holds_several, read_golds
from rollwise.data.settings import DataSettings, Reading
from rollwise.data.spelled import Bracketed, unpack
from rollwise.errors import RollwiseError

ANSWER_TIERS = (
    ("reward_model.ground_truth",),
    ("final_answer", "ground_truth", "expected_answer", "correct_answer", "gold", "gold_answer"),
    ("answer", "answer_key", "golden_answers", "answers", "answers_spans", "target"),
    ("solution",),
    ("label", "reference", "output"),
)
_ALIASES = re.compile(
    r"(?:answer|gold|o)?alias(?:es)?|answer(?:alternatives|variants)"
    r"|(?:alt|alternate|alternative|acceptable|accepted|equivalent|validated)answers?|correctanswers"
)
# Beside one of PopQA's columns, `possible_answers` are aliases. Elsewhere they may be options, of which one is right.
_POPQA = {"subj", "prop", "obj", "saliases", "oaliases", "spop", "opop", "swikititle"}
_USUAL = {fold(name.rpartition(".")[2]) for tier in ANSWER_TIERS for name in tier} | {"bestanswer", "spans"}
# A table spells the lists of these columns as text.
_LIST_COLUMNS = {"finalanswer", "goldenanswers", "answers", "answersspans", "spans", "possibleanswers"}


@dataclass(frozen=True, slots=True, kw_only=True)
class GoldLayout:
    answers: Sequence[Sequence[Keys]]
    """Tiers of columns that may hold the gold."""
    gold_is: Reading | None = None
    gold_lists: bool = False


def row_golds(row: Row, layout: GoldLayout, choices: Choices | None) -> tuple[str, ...]:
    for tier in layout.answers:
        found = {keys: golds for keys in tier if (golds := _golds_or_letters(row, keys, layout, choices))}
        if len(set(found.values())) > 1:
            rivals = " and ".join(f"'{'.'.join(keys)}' ({golds[0]:.30})" for keys, golds in found.items())
            raise RollwiseError(f"{rivals} could each be the answer. Choose with --dataset.answer.")
        if found:
            keys, golds = found.popitem()
            return golds if choices else tuple(dict.fromkeys((*golds, *_aliases(row, keys))))
    return ()


def _aliases(row: Row, keys: Keys) -> list[str]:
    """Other right answers, from a column such as `answer_aliases` beside a usual column of golds."""
    if fold(keys[-1]) not in _USUAL:
        return []
    records = [row, pick(row, keys[:-1])] if len(keys) > 1 else [row]
    records = [record for record in records if isinstance(record, Mapping)]
    cells = [unpack(record[name]) for record in records for name in _alias_columns(tuple(record))]
    listed = [cell if isinstance(cell, list) else [cell] for cell in cells]
    return [alias for cell in listed for item in cell for alias in read_golds(item)]


@functools.lru_cache(maxsize=64)
def _alias_columns(columns: tuple[str, ...]) -> list[str]:
    is_popqa = not _POPQA.isdisjoint(map(fold, columns))
    return [
        name for name in columns if _ALIASES.fullmatch(fold(name)) or (is_popqa and fold(name) == "possibleanswers")
    ]


def _golds_or_letters(row: Row, keys: Keys, layout: GoldLayout, choices: Choices | None) -> tuple[str, ...]:
    golds = gold_texts(row, keys, layout, choices)
    return tuple(dict.fromkeys(choices.letter(gold, layout.gold_is) for gold in golds)) if choices else golds


def gold_texts(row: Row, keys: Keys, layout: GoldLayout, choices: Choices | None) -> tuple[str, ...]:
    """The golds in one column, as the data names them."""
    value = pick(row, keys)
    if isinstance(value, str):
        if choices and value.strip() and value.strip() in choices.texts:
            return (value.strip(),)
        value = _parse_list(value, keys, layout)
    if _holds_parts(row, keys):
        return _as_parts(row, keys, unpack(value))
    return read_golds(value, parts=isinstance(value, list) and fold(keys[-1]) == "finalanswer")


def _holds_parts(row: Row, keys: Keys) -> bool:
    """Whether a list is the parts of one answer, as in DROP and TAT-QA."""
    return fold(keys[-1]) == "spans" or str(row.get("answer_type")) in ("multi-span", "multi_span")


def _as_parts(row: Row, keys: Keys, value: object) -> tuple[str, ...]:
    record = unpack(pick(row, keys[:-1])) if len(keys) > 1 else None
    if isinstance(record, Mapping) and holds_several(record):  # it says which spans are whole answers
        return read_golds(record)
    if not isinstance(value, list):
        return read_golds(value)
    return all_of([gold for part in value for gold in read_golds(part)[:1]])


def _parse_list(text: str, keys: Keys, layout: GoldLayout) -> object:
    """The list of right answers in a text such as `['a', 'b']`. Any other text comes back as it is."""
    if not (layout.gold_lists or is_list_column(keys)):
        return text
    listed = unpack(text)
    if holds_several(listed) and (listed or layout.gold_lists):
        return listed
    is_single = isinstance(text, Bracketed) and isinstance(listed, list) and len(listed) == 1
    return listed if is_single and isinstance(listed[0], int | float) else text


def is_list_column(keys: Keys) -> bool:
    return fold(keys[-1]) in _LIST_COLUMNS


def answer_columns(columns: Sequence[str], settings: DataSettings) -> list[list[Keys]]:
    if settings.answer:
        return [[require_column(settings.answer, columns, "--dataset.answer")]]
    # `label` and `output` may be anything, so they never stand in for a blank cell of a better column.
    return present_tiers(ANSWER_TIERS[:-1], columns) or present_tiers(ANSWER_TIERS[-1:], columns)
