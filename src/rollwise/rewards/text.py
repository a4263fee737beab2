"""Rewards on words: multiple choice, exact match, F1 and format."""

import re
import string
import unicodedata
from collections import Counter

from rollwise.rewards.base import golds
from rollwise.rewards.extract import side_by_side, statements
from rollwise.rewards.markup import TEXT_MACRO, answer_tags, boxes, conclusion, reasoning_tags
from rollwise.tasks.problem import Problem

_LABEL = r"[(\[]?(?:[A-Z]|\d{1,2})(?![\w'])[)\]]?"
_OPTION = re.compile(
    rf"(?i:(?:option|choice) )?(?!I [a-z]|A (?!or |and |is |because )[a-z])({_LABEL}|\(?[a-z](?=[).]|$))"
)
_ANOTHER = re.compile(
    r"(?:\b(?:or|and|maybe|perhaps) (?i:option )?|^ ?[,/&;]? ?)"
    r"(?:[(\[][A-Z\d][)\]]|(?![AI] [a-z])[A-Z]\b|\d$)"
)
_CLOSED_ANSWERS = ("yes", "no", "noanswer")


def choice(problem: Problem, text: str) -> float:
    return float((chosen := chosen_option(text)) is not None and chosen in map(option, golds(problem)))


def chosen_option(text: str) -> str | None:
    """The label of the one option that a response picks."""
    text = conclusion(text)
    answers = _marked(text)
    if not answers and (lines := text.strip().splitlines()):
        listed = {label for line in lines if (label := option(line))}
        return option(lines[0]) or option(lines[-1]) if len(listed) == 1 else None
    labels = set(map(option, answers))
    return labels.pop() if len(labels) == 1 else None


def option(text: str) -> str | None:
    """The label in `B`, `(b)`, `\\text{B}` or `B. Mars`. None for `B or C`."""
    text = re.sub(r"[*$`]|\\[() ]", "", TEXT_MACRO.sub(r"\1", unicodedata.normalize("NFKC", text))).strip()
    match = _OPTION.match(text)
    return None if not match or _ANOTHER.search(text[match.end() :]) else match[1].strip("()[]").upper()


def exact(problem: Problem, text: str) -> float:
    return float((answer := short_answer(text)) is not None and answer in map(normalise, golds(problem)))


def f1(problem: Problem, text: str) -> float:
    answer = short_answer(text)
    return max(_overlap(answer, normalise(gold)) for gold in golds(problem)) if answer else 0.0


def short_answer(text: str) -> str | None:
    """The marked answer, or else all that follows the reasoning, normalised."""
    text = conclusion(text)
    if "<search>" in text and not answer_tags(text):  # a query is no answer
        return None
    answers = [normalise(TEXT_MACRO.sub(r"\1", answer)) for answer in _marked(text, names=True) or [text]]
    return " ".join(dict.fromkeys(answers)) or None


def normalise(text: str) -> str:
    """SQuAD's rule: lower case, no punctuation, no articles, single spaces."""
    text = unicodedata.normalize("NFKC", text).lower()
    words = "".join(c for c in text if c not in string.punctuation and unicodedata.category(c)[0] != "P").split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def well_formed(problem: Problem, text: str) -> float:
    """1 for at most one block of reasoning, closed, and then exactly one answer tag or box."""
    opened, closed = reasoning_tags(text)
    rest = conclusion(text)
    counts = len(answer_tags(rest)), len(boxes(rest))
    return float(opened <= closed <= 1 and max(counts) == 1 and rest.count("<answer>") == counts[0])


def _marked(text: str, names: bool = False) -> list[str]:
    if tags := answer_tags(text):
        return [answer for tag in side_by_side(text, tags) for answer in _marked(tag, names) or [tag]]
    if found := boxes(text):
        return side_by_side(text, found)
    # A name such as "John F. Kennedy" does not end at its first full stop.
    stated = statements(re.sub(r"\b([A-Z][a-z]?)\. ", r"\1 ", text) if names else text)
    return [statement.content for statement in stated[:1]]


def _overlap(answer: str, gold: str) -> float:
    if answer in _CLOSED_ANSWERS or gold in _CLOSED_ANSWERS:  # HotpotQA's rule: "yes no" earns nothing
        return float(answer == gold)
    given, wanted = answer.split(), gold.split()
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))
