"""The gold answer in a cell, which may hold it bare, in a list, or at the end of a worked solution."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollwise.tasks.columns import is_blank

_AFTER_HASHES = re.compile(r"(?<!\S)####[ \t]*([^#\s].*)\Z")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*)</answer>\Z", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_DOLLAR = re.compile(r"(?<!\\)\$")


def read_golds(value: Any, *, parts: bool = False) -> tuple[str, ...]:
    """The right answers, best first. A list of texts holds alternatives, or with `parts` one answer's parts."""
    if is_blank(value):
        return ()
    if isinstance(value, str):
        gold = final_answer(value)
        return (gold,) if gold else ()
    if isinstance(value, Mapping):
        # Search-R1, SQuAD and TriviaQA, in that order.
        if keys := [key for key in ("target", "text", "value", "aliases") if key in value]:
            known = len(value) == 1 or "answer_start" in value or "aliases" in value
            if known:
                return tuple(dict.fromkeys(gold for key in keys for gold in read_golds(value[key])))
    elif hasattr(value, "tolist"):
        return read_golds(value.tolist(), parts=parts)
    elif not isinstance(value, list | tuple):
        return (str(value),)
    elif len(value) == 1 or all(isinstance(item, str) for item in value):
        golds = [gold for item in value for gold in read_golds(item)]
        if parts and golds:  # OlympiadBench: ["$69$,$84$"]
            return (", ".join(_DOLLAR.sub("", gold).removesuffix(".") for gold in golds),)
        return tuple(dict.fromkeys(golds))
    return (json.dumps(value, ensure_ascii=False, default=str),)


def final_answer(text: str) -> str:
    """What a worked solution concludes with. A bare answer comes back as it is."""
    text = text.strip()
    if text.endswith("</answer>") and (tagged := _TAGGED.search(text)):
        text = tagged[1].strip()
    if "####" in text and (hashes := _AFTER_HASHES.search(text.rpartition("\n")[2])):
        text = hashes[1].replace(",", "") if _THOUSANDS.fullmatch(hashes[1]) else hashes[1]
    return _last_box(text) or text if "box" in text else text


def _last_box(text: str) -> str | None:
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    box, depth = boxes[-1], 1
    if box[1]:
        return box[1].removesuffix(".")
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[box.end() : brace.start()].strip()
    return None
