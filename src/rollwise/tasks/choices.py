"""Multiple-choice rows: their options as lettered lines, and their gold as a letter."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from rollwise.errors import RollwiseError
from rollwise.tasks.columns import Row, find_column, fold, is_blank, pick, unpack


@dataclass(frozen=True, slots=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = LETTERS
    """What the data's gold calls each option. The model always sees letters."""

    def lines(self) -> str:
        return "\n".join(f"{letter}) {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def letter(self, gold: Any) -> str:
        """The letter of a gold that is an option's label, its text, or an integer that counts from 0."""
        text, labels = str(gold).strip(), list(self.labels[: len(self.texts)])
        if type(gold) is int and text not in labels and 0 <= gold < len(self.texts):
            return LETTERS[gold]
        for name, names in ((text, labels), (text, self.texts), (text.strip("().").upper(), labels)):
            if name in names:
                return LETTERS[names.index(name)]
        raise RollwiseError(
            f"the answer {gold!r:.60} names none of the {len(self.texts)} options. "
            "Give its letter, its text, or its index from 0 as an integer."
        )


def choice_columns(columns: Sequence[str]) -> list[str]:
    """One column that lists the options, or a column for each option, or none."""
    for name in ("choices", "options"):
        if column := find_column(name, columns):
            return [column]
    if wrong := [column for column in columns if re.fullmatch(r"incorrectanswer\d", fold(column))]:
        return [right, *wrong] if (right := find_column("correct_answer", columns)) else []
    for prefix in ("", "option", "choice"):
        found = [find_column(prefix + letter, columns) for letter in LETTERS[:10]]
        if all(found[: 2 if prefix else 4]):  # a, b and c alone are more often a formula's operands
            return [column for column in found if column]
    return []


def read_choices(row: Row, columns: Sequence[str]) -> Choices | None:
    if len(columns) > 1:
        filled = [column for column in columns if not is_blank(row[column])]
        texts = [str(row[column]).strip() for column in filled]
        if fold(columns[0]) != "correctanswer":
            return Choices(texts, [column.strip()[-1].upper() for column in filled]) if texts else None
        random.Random("\n".join(texts)).shuffle(texts)  # GPQA lists the right one first
        return Choices(texts, [""] * len(texts))  # its gold is a text, even where that is "A"
    options = unpack(pick(row, (columns[0],)))
    if is_blank(options):
        return None
    labels: Any = LETTERS
    if isinstance(options, Mapping) and "text" in options:  # ARC: {"text": [...], "label": [...]}
        labels, options = options.get("label", LETTERS), options["text"]
    elif isinstance(options, Mapping):
        labels, options = list(options), list(options.values())
    if isinstance(options, str) or not hasattr(options, "__len__") or len(options) > len(LETTERS):
        raise RollwiseError(
            f"'{columns[0]}' should be a list of up to {len(LETTERS)} options. "
            "If it is something else, say what the prompt is with --dataset.template."
        )
    return Choices(_unlettered([str(text).strip() for text in options]), [str(label) for label in labels])


def _unlettered(texts: list[str]) -> list[str]:
    """`A) 21`, `B) 22` without the letters, which would otherwise show twice."""
    marks = [re.match(rf"\(?{letter}[).:]\s*", text) for letter, text in zip(LETTERS, texts, strict=False)]
    return [mark.string[mark.end() :] for mark in marks if mark] if all(marks) else texts
