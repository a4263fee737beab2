"""All the ways to say how a wrong answer differs from its gold, from the most exact to the most general.

Answers with one mistake get the same words at some level, which is how `mistakes.py` groups them. An answer and a gold
are compared as numbers, and as series: of their numbers and words, or of the characters where there is only one.
"""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from fractions import Fraction
from itertools import permutations

from rollwise.rewards.verifiers.numeric import read_number
from rollwise.runs.inspection.answers import PIECE, Answer, reply_of
from rollwise.runs.inspection.quoting import quoted

CUT_OFF = "is cut off at the length limit"
NO_CALL = "comes without a tool call"
COPIED = "is copied from the prompt"
HABITS = (CUT_OFF, NO_CALL, COPIED)
"""On some tasks, right answers are like this too."""

_LONGEST_SERIES = 200  # aligning two takes quadratic time
_SHORTEST_SPELLED = 3  # characters. Shorter answers share most of theirs by chance.
_MOST_OPERANDS = 4  # among more numbers, some pair gives any result by chance
_FACTORS = (2, 10, 100, 1000)
_OPERATIONS = {"sum": operator.add, "difference": operator.sub, "product": operator.mul, "quotient": operator.truediv}


def differences(answer: Answer) -> list[str]:
    """Each completes the sentence "The answer ..."."""
    if answer.failed:
        return ["makes the reward fail"]
    found = []
    if not answer.stated:
        found.append("is all reasoning" if answer.response.strip() else "is empty")
    elif answer.gold is None:
        found.append(f"is {quoted(answer.stated)}")
    else:
        found += _from_gold(answer, answer.gold)
    if answer.gold is None and answer.reward:
        found.append(f"gets a reward of {answer.reward:.3g}")
    return list(dict.fromkeys([*found, *habits(answer)]))


def habits(answer: Answer) -> Iterator[str]:
    if _holds(_values(answer.prompt), _values(answer.stated)):
        yield COPIED
    if answer.calls == 0:
        yield NO_CALL
    if answer.truncated:
        yield CUT_OFF


def agrees(answer: Answer, gold: str) -> bool:
    """Whether it states the gold or opens with it, in any spelling. To name the gold among other values is not to."""
    wanted = _values(gold)
    given = _values(answer.stated)
    if not wanted:
        return answer.stated == gold.strip()
    if (number := _number(gold)) is not None and number == _number(answer.stated):
        return True
    opens = _values(reply_of(answer.response))[: len(wanted)] == wanted
    return opens or given[-len(wanted) :] == wanted


def form(text: str) -> str:
    """`17 May 2024` is `99 a 9999`."""
    return re.sub(r"\d", "9", re.sub(r"[^\W\d_]+", "a", text))


def _from_gold(answer: Answer, gold: str) -> Iterator[str]:
    stated = answer.stated
    given = _values(stated)
    wanted = _values(gold)
    if stated == gold.strip() or (wanted and given == wanted):
        yield from _in_writing(answer, gold.strip())
        return
    yield f"is {quoted(stated)} where the gold is {quoted(gold)}"
    value = _number(stated)
    gold_value = _number(gold)
    if value is not None and gold_value is not None:
        yield from _as_numbers(value, gold_value, answer.prompt)
    if len(wanted) > 1:
        yield from _as_series(_pieces(stated), _pieces(gold), "part")
    elif len(given) <= 1 and len(gold) >= _SHORTEST_SPELLED:
        yield from _as_series(list(stated.casefold()), list(gold.casefold()), "character")
    if len(given) > len(wanted) and _holds(given, wanted):
        yield "has the gold, with more around it"
    yield f"is {quoted(stated)}"
    is_series_of_numbers = len(wanted) > 1 and gold_value is None and not any(map(str.isalpha, gold))
    if is_series_of_numbers and _marks(stated) != _marks(gold):
        yield f"has the form {quoted(form(stated))}"
        yield "is not in the gold's form"
    if gold_value is not None and value is None:
        yield "states no single number"


def _in_writing(answer: Answer, gold: str) -> Iterator[str]:
    """For an answer that has the gold's numbers and words."""
    stated = answer.stated
    if stated == gold:
        is_alone = reply_of(answer.response) == gold
        yield "equals the gold, but counts as wrong" if is_alone else "has the gold, with more around it"
    elif stated.casefold() == gold.casefold():
        yield "differs only in upper and lower case"
    elif _pieces(stated) != _pieces(gold):
        yield "differs in leading zeros"
    else:
        yield f"has the form {quoted(form(stated))}"
        yield "differs only in spaces or punctuation"


def _as_numbers(value: Fraction, gold: Fraction, prompt: str) -> Iterator[str]:
    if value == gold:
        yield "is the gold's number, written in another way"
        return
    if value == -gold:
        yield "has the wrong sign"
    for factor in _FACTORS:
        if value == gold * factor:
            yield f"is {factor} times the gold"
        if value * factor == gold:
            yield f"is the gold divided by {factor}"
    yield from _offset("is", value - gold)
    if gold.denominator > 1 and abs(value - gold) < 1 and value.denominator == 1:
        yield "is rounded to a whole number"
    operands = [Fraction(number) for number in re.findall(r"\d{1,30}(?:\.\d{1,30})?", prompt)]
    pairs = [(a, b) for a, b in permutations(operands, 2) if b] if len(operands) <= _MOST_OPERANDS else []
    for name, operation in _OPERATIONS.items():
        results = {operation(a, b) for a, b in pairs}
        if value in results and gold not in results:
            yield f"is the {name} of two numbers in the prompt"


def _offset(verb: str, offset: Fraction) -> Iterator[str]:
    size = abs(offset)
    if size < 10**9:
        yield f"{verb} too {'high' if offset > 0 else 'low'} by {float(size):g}"
    if size == 1:
        yield f"{verb} off by one"


def _as_series(given: Sequence[str], wanted: Sequence[str], unit: str) -> Iterator[str]:
    if not given or max(len(given), len(wanted)) > _LONGEST_SERIES:
        return
    ours = [_unpadded(piece) for piece in given]
    theirs = [_unpadded(piece) for piece in wanted]
    if len(ours) == len(theirs):
        places = [place for place in range(len(ours)) if ours[place] != theirs[place]]
        if len(places) == 1:
            yield from _one_replaced(given, wanted, places[0], unit)
        if places and sorted(ours) == sorted(theirs):
            yield from _reordered(ours, theirs, places, unit)
        elif len(places) == 2 and unit == "part":
            yield from (f"has {quoted(given[place])} as {_place(place, len(ours), unit)}" for place in places)
        return
    edits = SequenceMatcher(None, theirs, ours, autojunk=False).get_opcodes()
    joiner = " " if unit == "part" else ""
    if Counter(ours) < Counter(theirs):
        dropped = [wanted[start:end] for kind, start, end, _, _ in edits if kind == "delete"]
        yield from (f"leaves out {quoted(joiner.join(pieces))}" for pieces in dropped)
        if set(ours) == set(theirs):
            yield f"leaves out {unit}s that the gold repeats"
        if ours == theirs[: len(ours)]:
            yield "stops before the gold's end"
        if ours == theirs[-len(ours) :]:
            yield "lacks the gold's beginning"
        yield f"leaves out {unit}s of the gold"
    if Counter(ours) > Counter(theirs):
        added = [given[start:end] for kind, _, _, start, end in edits if kind == "insert"]
        yield from (f"adds {quoted(joiner.join(pieces))}" for pieces in added)
        if set(ours) == set(theirs):
            yield f"repeats {unit}s of the gold"
        yield f"adds {unit}s to the gold"
    for kind, start, end, given_start, given_end in edits:
        if kind == "replace" and len(edits) > 1:
            replacement = quoted(joiner.join(given[given_start:given_end]))
            yield f"has {replacement} for {quoted(joiner.join(wanted[start:end]))}"


def _one_replaced(given: Sequence[str], wanted: Sequence[str], place: int, unit: str) -> Iterator[str]:
    ours = given[place]
    theirs = wanted[place]
    named = _place(place, len(wanted), unit)
    yield f"has {quoted(ours)} for {quoted(theirs)}"
    yield f"has {quoted(ours)} as {named}"
    yield f"is wrong in {named}, where the gold has {quoted(theirs)}"
    if unit == "part":
        for other, piece in enumerate(given):
            if other != place and _unpadded(piece) == _unpadded(ours):
                yield f"repeats {_place(other, len(wanted), unit)} as {named}"
        if (value := _number(ours)) is not None and (gold_value := _number(theirs)) is not None:
            yield from _offset(f"has {named}", value - gold_value)
    yield f"is wrong only in {named}"


def _reordered(ours: list[str], theirs: list[str], places: Sequence[int], unit: str) -> Iterator[str]:
    if len(places) == 2:
        first, second = (_place(place, len(ours), unit) for place in places)
        yield f"swaps {first} and {second}"
    if ours == theirs[::-1]:
        yield "is the gold backwards"
    yield f"has the right {unit}s in another order"


def _place(place: int, length: int, unit: str) -> str:
    """The last has its own name, so that it is the same place in series of any length."""
    return f"the last {unit}" if place == length - 1 else f"{unit} {place + 1}"


def _pieces(text: str) -> list[str]:
    return PIECE.findall(text.casefold())


def _values(text: str) -> list[str]:
    return [_unpadded(piece) for piece in _pieces(text)]


def _unpadded(piece: str) -> str:
    return piece.lstrip("0") or "0"


def _marks(text: str) -> set[str]:
    """What stands between its numbers."""
    return set(form(text)) - {"9"}


def _number(text: str) -> Fraction | None:
    number = read_number(text.strip())
    return None if number is None else number.value


def _holds(whole: Sequence[str], part: Sequence[str]) -> bool:
    return bool(part) and f" {' '.join(part)} " in f" {' '.join(whole)} "
