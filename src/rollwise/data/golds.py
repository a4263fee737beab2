"""The gold answer in a cell, which may hold it bare, in a list, or at the end of a worked solution."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rollwise.data.boxes import SOLUTION_BOX, read_box
from rollwise.data.columns import as_list, fold, is_blank

_AFTER_HASHES = re.compile(r"(?<!\S)####[ \t]*([^#\s].*)\Z")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*)</answer>\Z", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|and)*")  # not "or", which may restate one answer
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_DOLLAR = re.compile(r"(?<!\\)\$")
# A record with one of these keys only wraps its text, as in SQuAD, TriviaQA, NarrativeQA and KILT.
_BESIDE_A_TEXT = ("answerstart", "aliases", "tokens", "provenance")
_TEXT_KEYS = ("text", "value", "answer", "answertext")
_DROP_KEYS = {"number", "date", "spans", "workerid", "hitid"}


class Parts(str):
    """A gold of several parts, such as two names. An answer gives them all, in any order."""

    parts: tuple[str, ...]


def all_of(parts: Sequence[str]) -> tuple[str, ...]:
    """The one gold that these parts make, or none."""
    distinct = tuple(dict.fromkeys(parts))
    if len(distinct) < 2:
        return distinct
    gold = Parts(", ".join(distinct))
    gold.parts = distinct
    return (gold,)


def read_golds(value: Any, *, parts: bool = False) -> tuple[str, ...]:
    """The right answers. A list of texts holds alternatives, or with `parts` the parts of one answer."""
    if is_blank(value := as_list(value)):
        return ()
    if isinstance(value, str):
        gold = final_answer(value)
        return (gold,) if gold else ()
    if isinstance(value, Mapping):
        golds = _of_record(value)
        return (_as_json(value),) if golds is None else golds
    if not isinstance(value, list):
        return (str(value),)
    if all(map(_names_golds, value)):
        golds = _each(value)
        if parts and golds:  # OlympiadBench: ["$69$,$84$"]
            return (", ".join(_DOLLAR.sub("", gold).removesuffix(".") for gold in golds),)
        return tuple(dict.fromkeys(golds))
    if len(value) > 1:
        return (_as_json(value),)
    golds = read_golds(value[0])
    return golds and (*golds, _as_json(value))  # [3] is a list of one right answer, or a list that is the answer


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def holds_several(value: Any) -> bool:
    """Whether a value has one of the shapes in which data sets list their right answers."""
    if isinstance(value, Mapping):
        return _of_record(value) is not None
    return isinstance(value, list) and all(map(_names_golds, value))


def _names_golds(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, Mapping) and _of_record(item) is not None)


def _each(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(gold for value in values for gold in read_golds(value))


def _of_record(record: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The golds of a record in a known layout. Any other record is itself the answer."""
    cells = {fold(key): as_list(cell) for key, cell in record.items()}
    if cells.keys() == {"target"}:  # Search-R1
        return read_golds(cells["target"])
    if cells.keys() == {"spans", "types"}:
        return _of_typed_spans(cells["spans"] or [], cells["types"] or [])
    if "spans" in cells and cells.keys() <= _DROP_KEYS:
        return _of_drop(cells)
    if cells.keys().isdisjoint(_BESIDE_A_TEXT):
        return None
    if (key := next((key for key in _TEXT_KEYS if key in cells), None)) is None:
        return None
    return tuple(dict.fromkeys(_each([cells[key], cells.get("aliases")])))


def _of_typed_spans(spans: Sequence[Any], types: Sequence[str]) -> tuple[str, ...]:
    """DROP on the Hub. A number or a date is a whole answer, and the spans of text are one together."""
    typed = list(zip_longest(spans, types))
    parts = _each(span for span, kind in typed if kind not in ("number", "date"))
    wholes = _each(span for span, kind in typed if kind in ("number", "date"))
    return tuple(dict.fromkeys((*all_of(parts), *wholes)))


def _of_drop(cells: Mapping[str, Any]) -> tuple[str, ...]:
    """DROP as published: a number, a date or spans. Arrow turns a list of such records into a record of lists."""
    if isinstance(cells.get("number"), list):
        records = [dict(zip(cells, values, strict=False)) for values in zip(*cells.values(), strict=False)]
        return tuple(dict.fromkeys(_each(records)))
    date = cells.get("date")
    day = _each(date.get(key) for key in ("day", "month", "year")) if isinstance(date, Mapping) else ()
    return read_golds(cells.get("number")) or all_of(read_golds(cells["spans"])) or read_golds(" ".join(day))


def final_answer(text: str) -> str:
    """What a worked solution concludes with. A bare answer comes back as it is."""
    text = text.strip()
    if text.endswith("</answer>") and (tagged := _TAGGED.search(text)):
        text = tagged[1].strip()
    if "####" in text and (hashes := _AFTER_HASHES.search(text.rpartition("\n")[2])):
        text = hashes[1].replace(",", "") if _THOUSANDS.fullmatch(hashes[1]) else hashes[1]
    return (_last_boxes(text) or text) if "box" in text else text


def _last_boxes(text: str) -> str:
    """What the last box holds, with the boxes that are listed right before it."""
    contents: list[str] = []
    end = 0
    while opening := SOLUTION_BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, opening.start()):
            contents.clear()
        if (box := read_box(opening, len(text))) is None:
            return ""
        contents.append(box.content.removesuffix(".") if opening[1] else box.content)
        end = box.end + 1 if opening[1] else box.end  # past the space or $ that ends a box without braces
    return ", ".join(dict.fromkeys(filter(None, contents)))
