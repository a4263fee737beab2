"""Multiple-choice rows: their options as lettered lines, and their gold as a letter."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from rollwise.data.columns import Row, columns_named, find_column, fold, is_blank, pick
from rollwise.data.settings import Reading
from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError

MEANINGS: dict[Reading, str] = {
    "label": "an option's label",
    "text": "an option's text",
    "from-0": "a place counted from 0",
    "from-1": "a place counted from 1",
}

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = LETTERS
    """What the data's gold calls each option. The model always sees letters."""
    places: Sequence[int] = range(len(LETTERS))
    """Where the data has each option, from 0. Blank ones are not shown, but they count."""

    def lines(self) -> str:
        return "\n".join(f"{letter}) {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def readings(self, gold: str) -> dict[Reading, str]:
        """The letter of the option that a gold names, under each reading that fits it."""
        bare = gold.removeprefix("(").rstrip(").")
        places = [Decimal(place) for place in self.places]
        found: dict[Reading, int | None] = {
            "label": _find([gold, _value(bare), bare.upper()], self.labels),
            "text": _find([gold, _value(gold)], self.texts),
            "from-0": _find([_value(bare)], places),
            "from-1": _find([_value(bare)], [place + 1 for place in places]),
        }
        if all(index is None for index in found.values()):
            found = self._loose_readings(gold, bare)
        return {key: LETTERS[index] for key, index in found.items() if index is not None and index < len(self.texts)}

    def _loose_readings(self, gold: str, bare: str) -> dict[Reading, int | None]:
        """In another case, or as the whole line `B) blue`."""
        texts = [text.casefold() for text in self.texts]
        lines = [f"{letter.casefold()}) {text}" for letter, text in zip(LETTERS, texts, strict=False)]
        line = re.sub(r"^\(?(\w)[).:]\s*", r"\1) ", gold.casefold())
        return {
            "label": _find([bare.casefold()], [label.casefold() for label in self.labels]),
            "text": _find([gold.casefold()], texts) if gold.casefold() in texts else _find([line], lines),
        }

    def letter(self, gold: str, reading: Reading | None) -> str:
        """A number is read as the whole file's are. Anything else can only be a label or a text."""
        letters = self.readings(gold)
        if reading in letters:
            return letters[reading]
        if letters and not is_number(gold):
            return next(iter(letters.values()))
        if letters and reading:
            raise RollwiseError(f"the answer {gold!r:.60} is not {MEANINGS[reading]}, as --dataset.gold-is says.")
        if len(agreed := set(letters.values())) == 1:
            return agreed.pop()
        raise RollwiseError(f"the answer {gold!r:.60} names none of the {len(self.texts)} options. Give its letter.")


def is_number(gold: str) -> bool:
    return bool(_NUMBER.fullmatch(gold.removeprefix("(").rstrip(").")))


def _value(name: str | Decimal) -> str | Decimal:
    """2 and 2.0 are one: pandas writes a column of integers as floats once a cell is missing."""
    return Decimal(name) if isinstance(name, str) and _NUMBER.fullmatch(name) else name


def _find(spellings: Sequence[str | Decimal], names: Sequence[str | Decimal]) -> int | None:
    for spelling in spellings:
        known = list(map(_value, names)) if isinstance(spelling, Decimal) else list(names)
        if spelling in known:
            return known.index(spelling)
    return None


def choice_columns(columns: Sequence[str]) -> list[str]:
    """One column that lists the options, or a column for each option, or none."""
    if listing := columns_named(("choices", "options"), columns):
        return listing[:1]
    if wrong := [column for column in columns if re.fullmatch(r"incorrectanswer\d", fold(column))]:
        return [right, *wrong] if (right := find_column("correct_answer", columns)) else []
    for prefix in ("", "option", "choice"):
        found = [find_column(prefix + letter, columns) for letter in LETTERS[:10]]
        if all(found[: 2 if prefix else 4]):  # a, b and c alone are more often a formula's operands
            return [column for column in found if column]
    for prefix in ("option", "choice"):  # WinoGrande
        found = [find_column(f"{prefix}{number}", columns) for number in range(10)]
        if all(found[1:3]):
            return [column for column in found if column]
    return []


def read_choices(row: Row, columns: Sequence[str]) -> Choices | None:
    if len(columns) > 1:
        filled = [column for column in columns if not is_blank(row[column])]
        texts = [str(row[column]).strip() for column in filled]
        if fold(columns[0]) != "correctanswer":
            letters = [column.strip()[-1].upper() for column in filled]
            return Choices(texts, letters, [columns.index(column) for column in filled]) if texts else None
        random.Random("\n".join(texts)).shuffle(texts)  # GPQA lists the right one first
        return Choices(texts, (), ())  # its gold is a text, even where that is "A" or 1
    options = unpack(pick(row, (columns[0],)))
    if is_blank(options):
        return None
    labels: Any = LETTERS
    if isinstance(options, list) and all(isinstance(option, Mapping) and "text" in option for option in options):
        options = _transposed(options)
    if isinstance(options, Mapping) and "text" in options:  # ARC: {"text": [...], "label": [...]}
        labels = options.get("label", LETTERS)
        options = options["text"]
    elif isinstance(options, Mapping):
        labels = list(options)
        options = list(options.values())
    if isinstance(options, str) or not hasattr(options, "__len__") or len(options) > len(LETTERS):
        raise RollwiseError(
            f"'{columns[0]}' should be a list of up to {len(LETTERS)} options. "
            "If it is something else, say what the prompt is with --dataset.template."
        )
    shown = {place: str(text).strip() for place, text in enumerate(options) if not _is_missing(text)}
    names = [str(label) for place, label in enumerate(labels) if place in shown]
    return Choices(_without_letters(list(shown.values())), names, list(shown)) if shown else None


def _is_missing(option: Any) -> bool:
    """Lists are padded to one length with these. An empty list may be a real option."""
    return is_blank(option) and not isinstance(option, list | tuple | dict)


def _transposed(options: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """ARC's own files have a record for each option, and its copy on the Hub a list for each key."""
    shared = [key for key in ("text", "label") if all(key in option for option in options)]
    return {key: [option[key] for option in options] for key in shared}


def _without_letters(texts: list[str]) -> list[str]:
    """`A) 21`, `B) 22` without the letters, which would otherwise show twice."""
    marks = [re.match(rf"\(?{letter}[).:]\s*", text) for letter, text in zip(LETTERS, texts, strict=False)]
    return [mark.string[mark.end() :] for mark in marks if mark] if all(marks) else texts
