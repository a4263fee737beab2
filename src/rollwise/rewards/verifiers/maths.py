"""The `math` reward: plain numbers and words are judged on the spot, all else in a worker."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.rewards.base import Failed, Outcome, Response, Reward, TrainerState, golds, require_golds
from rollwise.rewards.verifiers.extract import final_answers, tidy
from rollwise.rewards.verifiers.markup import TEXT_MACRO, boxes, to_latex
from rollwise.rewards.verifiers.numeric import (
    Number,
    read_number,
    same_number,
    scale_words,
    with_scales_in_digits,
    without_bracketed_units,
)
from rollwise.rewards.verifiers.pool import Pool

_LONGEST = 5000  # characters of an answer
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle)(?![A-Za-z])|(?<!\\)\\[,;:! ]|\s")
_EQUALS = re.compile(r"(?<![<>!])=")
_SEVERAL = re.compile(r"[,;<>](?!\d{3}\b)|\b(?:or|and)\b|\\(?:[lgn]eq?|lor|vee|pm)\b")
_SYMBOLIC = re.compile(r"\\(?!times|cdot|div|[$%])|[\^!]|\b(?:sqrt|log|ln|exp|sin|cos|tan)")
_ALGEBRA_OR_LIST = re.compile(r"[A-Za-z)] ?[-+*/<>]|[-+*/<>] ?[A-Za-z(]|\d[a-z]\b|\d ?, ?-?\d")
_NUMBER_WITH_REMARK = re.compile(r"-?[\d.,/]+ \((?=[^()]*[A-Za-z]{4})(?!sqrt)[^()\\]*\)")
_SYMBOL_UNIT = re.compile(r"(?<=\d) [mgshLJNWVK](?:\^\{?[23]\}?)?$")


@dataclass(frozen=True, slots=True)
class Math(Reward):
    pool: Pool

    def check(self, problems: Sequence[Problem]) -> None:
        require_golds("math", problems)

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        texts = [_gold(problem.answer or "") for problem in problems]
        known = {text: _readable(text) for text in texts}
        asked = [text for text, verdict in known.items() if verdict is None]
        replies = self.pool.map([("symbolic", "readable", text) for text in asked])
        known.update((text, reply is True) for text, reply in zip(asked, replies, strict=True))
        return [not known[text] for text in texts]

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        self.check([response.problem for response in responses])
        answers = [_answers(response, with_scales_in_digits(response.answering)) for response in responses]
        pairs = list(map(_pairs, responses, answers))
        verdicts: dict[tuple[str, tuple[str, ...]], bool | Failed | None]
        verdicts = {pair: judge(*pair) for row in pairs for pair in row}
        asked = [pair for pair, verdict in verdicts.items() if verdict is None]
        verdicts.update(zip(asked, self.pool.map([("symbolic", "matches", *pair) for pair in asked]), strict=True))
        stuck = {part for (_, answer), verdict in verdicts.items() if isinstance(verdict, Failed) for part in answer}
        forms = self._forms({part for answer in answers for part in answer}, stuck)
        return [
            _outcome([verdicts[pair] for pair in row], {form for part in answer for form in forms[part]})
            for row, answer in zip(pairs, answers, strict=True)
        ]

    def _forms(self, answers: set[str], stuck: set[str]) -> dict[str, list[str]]:
        """Each answer's values, spelled alike where they are equal, so that `x+1` and `1+x` share their votes."""
        plain = {answer: _value(answer) or _words(answer) for answer in answers}
        forms = {answer: [str(plain[answer] or _squeeze(answer))] for answer in answers}
        asked = [answer for answer in sorted(answers - stuck) if not plain[answer] and _is_formula(answer)]
        replies = zip(asked, self.pool.map([("symbolic", "normal_forms", answer) for answer in asked]), strict=True)
        return forms | {answer: reply for answer, reply in replies if reply and not isinstance(reply, Failed)}


def _is_formula(answer: str) -> bool:
    return len(answer) <= _LONGEST and bool(_SYMBOLIC.search(answer) or _ALGEBRA_OR_LIST.search(answer))


def _answers(response: Response, text: str) -> tuple[str, ...]:
    return tuple(map(without_bracketed_units, final_answers(text, response.truncated)))


def _pairs(response: Response, answers: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """Each gold with the answers. Where the question speaks of millions, `2 million` may also stand for 2."""
    own = golds(response.problem)
    pairs = [(_gold(with_scales_in_digits(gold)), answers) for gold in own]
    scales = scale_words(" ".join([response.answering, *own]))
    if scales and scales & scale_words(prompt_text(response.problem.prompt)):
        pairs += [(_gold(gold), _answers(response, response.answering)) for gold in own]
    return pairs


def judge(gold: str, answers: Sequence[str]) -> bool | None:
    """Whether the answers are the gold, or None where that takes symbolic math."""
    if not gold or not answers or sum(map(len, answers)) > _LONGEST + len(gold):
        return False
    verdicts = {_judge_one(gold, answer) for answer in answers}
    if verdicts == {True}:
        return True
    return False if False in verdicts else None


def _judge_one(gold: str, answer: str) -> bool | None:
    if (number := read_number(gold)) is not None:
        if (given := _value(answer)) is not None:
            return same_number(number, given)
        # What is left without LaTeX is prose, a list or undone arithmetic. To accept `12 + 7` for 19
        # would pay a policy for copying the question.
        return None if _SYMBOLIC.search(answer) else False
    if _squeeze(gold) == _squeeze(answer):
        return True
    if (words := _words(gold)) is not None:
        return words == _words(answer, known=True)  # as algebra, "no" would equal "on"
    return None


def _value(answer: str) -> Number | None:
    """The number that an answer gives, also as the end of `12 + 7 = 19`."""
    *steps, result = _EQUALS.split(answer)
    if any(_SEVERAL.search(step) for step in steps):
        return None
    return read_number(_SYMBOL_UNIT.sub("", result))


def _words(text: str, known: bool = False) -> str | None:
    """The letters of an answer such as `Yes`, `\\text{east}` or `\\text{(C)}`; None for a formula."""
    plain = TEXT_MACRO.sub(r"\1", text).strip()
    if not re.fullmatch(r"\([A-Za-z]\)|[A-Za-z][A-Za-z '.-]*", plain):
        return None
    formula = not re.search(r"[A-Za-z]{3}|^no$", plain, re.IGNORECASE) and not TEXT_MACRO.fullmatch(text)
    return None if formula and not known else re.sub("[^a-z]", "", plain.lower())


def _squeeze(text: str) -> str:
    return re.sub(r"\\[dt]frac", r"\\frac", _LAYOUT.sub("", text))


@functools.lru_cache(maxsize=4096)
def _gold(text: str) -> str:
    text = to_latex(text)
    return without_bracketed_units(tidy(found[-1].content if (found := boxes(text)) else text))


def _readable(gold: str) -> bool | None:
    if read_number(gold) is not None:
        return True
    if _NUMBER_WITH_REMARK.fullmatch(gold):
        return False  # as algebra it would equal itself, and never its number
    if _words(gold) is not None:
        return len(gold.split()) <= 3  # nobody hits on a sentence letter for letter
    return None if gold else False


def _outcome(verdicts: Sequence[bool | Failed | None], forms: set[str]) -> Outcome:
    extracted = ", ".join(sorted(forms)) or None
    if True in verdicts:
        return Outcome(1.0, extracted)
    failure = next((verdict for verdict in verdicts if isinstance(verdict, Failed)), None)
    return failure.outcome(extracted) if failure else Outcome(0.0, extracted)
