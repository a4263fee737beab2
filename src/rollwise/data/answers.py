"""Which columns of a row hold its gold answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollwise.data.choices import Choices
from rollwise.data.columns import Keys, Row, fold, pick, present_tiers, require_column
from rollwise.data.golds import holds_several, read_golds
from rollwise.data.settings import DataSettings, Reading
from rollwise.data.spelled import Bracketed, unpack
from rollwise.errors import RollwiseError

ANSWER_TIERS = (
    ("reward_model.ground_truth",),
    ("final_answer", "ground_truth", "expected_answer", "correct_answer", "gold", "gold_answer"),
    ("answer", "answer_key", "golden_answers", "answers", "target"),
    ("solution",),
    ("label", "reference", "output"),
)
_LIST_COLUMNS = {"finalanswer", "goldenanswers", "answers"}  # a table spells their lists as text


@dataclass(frozen=True, slots=True, kw_only=True)
class GoldLayout:
    answers: Sequence[Sequence[Keys]]
    """Tiers of columns that may hold the gold."""
    gold_is: Reading | None = None
    gold_lists: bool = False


def row_golds(row: Row, layout: GoldLayout, choices: Choices | None) -> tuple[str, ...]:
    for tier in layout.answers:
        found = {keys: golds for keys in tier if (golds := _read(row, keys, layout, choices))}
        if len(set(found.values())) > 1:
            rivals = " and ".join(f"'{'.'.join(keys)}' ({golds[0]:.30})" for keys, golds in found.items())
            raise RollwiseError(f"{rivals} could each be the answer. Choose with --dataset.answer.")
        if found:
            return found.popitem()[1]
    return ()


def _read(row: Row, keys: Keys, layout: GoldLayout, choices: Choices | None) -> tuple[str, ...]:
    golds = gold_texts(row, keys, layout, choices)
    return tuple(dict.fromkeys(choices.letter(gold, layout.gold_is) for gold in golds)) if choices else golds


def gold_texts(row: Row, keys: Keys, layout: GoldLayout, choices: Choices | None) -> tuple[str, ...]:
    """The golds in one column, as the data names them."""
    value = pick(row, keys)
    if isinstance(value, str):
        if choices and value.strip() and value.strip() in choices.texts:
            return (value.strip(),)
        value = _parse_list(value, keys, layout)
    return read_golds(value, parts=isinstance(value, list) and fold(keys[-1]) == "finalanswer")


def _parse_list(text: str, keys: Keys, layout: GoldLayout) -> object:
    """The list of right answers in a text such as `['a', 'b']`. Any other text comes back as it is."""
    if not (layout.gold_lists or is_list_column(keys)):
        return text
    listed = unpack(text)
    if holds_several(listed) and (listed or layout.gold_lists):
        return listed
    is_single = isinstance(text, Bracketed) and isinstance(listed, list) and len(listed) == 1
    return text[1:-1] if is_single and isinstance(listed[0], int | float) else text


def is_list_column(keys: Keys) -> bool:
    return fold(keys[-1]) in _LIST_COLUMNS


def answer_columns(columns: Sequence[str], settings: DataSettings) -> list[list[Keys]]:
    if settings.answer:
        return [[require_column(settings.answer, columns, "--dataset.answer")]]
    # `label` and `output` may be anything, so they never stand in for a blank cell of a better column.
    return present_tiers(ANSWER_TIERS[:-1], columns) or present_tiers(ANSWER_TIERS[-1:], columns)
