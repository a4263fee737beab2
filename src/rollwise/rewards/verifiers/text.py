"""Rewards on words: exact match, F1 and format."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from rollwise.data.golds import Parts
from rollwise.data.problem import Problem
from rollwise.data.reasoning import reasoning_marks
from rollwise.rewards.base import Response, golds
from rollwise.rewards.verifiers.abbreviations import without_inner_stops
from rollwise.rewards.verifiers.extract import ANY_MARKER, closed_boxes, side_by_side, statements
from rollwise.rewards.verifiers.markup import TEXT_MACRO, answer_tags
from rollwise.rewards.verifiers.normalise import normalise, normalise_as_squad, other_spellings
from rollwise.rewards.verifiers.numeric import without_bracketed_units

Normaliser = Callable[[str], str]

_CLOSED_ANSWERS = ("yes", "no", "noanswer")
_BETWEEN_PARTS = re.compile(r"[;\n]|,(?!\d{3}\b)")


def exact(problem: Problem, text: str, cut: bool = False) -> float:
    return float(short_answer(problem, text, cut) in _forms(problem, text))


def f1(problem: Problem, text: str, cut: bool = False) -> float:
    answer = short_answer(problem, text, cut)
    return max(_overlap(answer, gold) for gold in _forms(problem, text)) if answer else 0.0


def squad_exact(problem: Problem, text: str, cut: bool = False) -> float:
    return float(squad_answer(problem, text, cut) in [normalise_as_squad(gold) for gold in golds(problem)])


def squad_f1(problem: Problem, text: str, cut: bool = False) -> float:
    answer = squad_answer(problem, text, cut)
    return max(_overlap(answer, normalise_as_squad(gold)) for gold in golds(problem)) if answer else 0.0


def short_answer(problem: Problem, text: str, cut: bool, rule: Normaliser = normalise) -> str | None:
    """The marked answer, or else all of a finished reply, normalised. The parts of a gold come in its order."""
    if "<search>" in text and not answer_tags(text):  # a query is no answer
        return None
    marked = _marked(text, golds(problem), cut)
    if cut and not marked:
        return None
    answers = [TEXT_MACRO.sub(r"\1", answer) for answer in marked or [text]]
    for gold in golds(problem):
        if isinstance(gold, Parts) and _lists_all(gold.parts, "; ".join(answers), rule):
            return rule(gold)
    return " ".join(dict.fromkeys(map(rule, answers))) or None


def squad_answer(problem: Problem, text: str, cut: bool) -> str | None:
    return short_answer(problem, text, cut, normalise_as_squad)


def well_formed(response: Response) -> bool:
    """At most one block of reasoning, closed, and then exactly one answer tag or box."""
    opened, closed = reasoning_marks(response.text)
    answer = response.answering
    tags = len(answer_tags(answer))
    marks = max(tags, len(closed_boxes(answer, response.truncated)))
    return opened <= closed <= 1 and marks == 1 and answer.count("<answer>") == tags


def _forms(problem: Problem, text: str) -> list[str]:
    """Each gold in all its spellings, normalised; and one such as `7 (kites)` as its number too."""
    forms = list(golds(problem))
    plain = [without_bracketed_units(gold) for gold in forms]
    forms += [gold for gold in plain if not any(map(str.isalpha, gold))]
    forms += [spelling for gold in golds(problem) for spelling in other_spellings(gold)]
    reply = text.strip()
    if " " in reply and reply.endswith("!"):  # "The answer is 42!" holds no factorial
        forms += [f"{gold}!" for gold in forms if gold[-1:].isdigit() or gold.isupper()]
    return [normalise(gold) for gold in dict.fromkeys(forms)]


def _marked(text: str, golds: Sequence[str], cut: bool) -> list[str]:
    if tags := answer_tags(text):
        return [answer for tag in side_by_side(text, tags) for answer in _marked(tag, golds, cut=False) or [tag]]
    if found := closed_boxes(text, cut):
        return side_by_side(text, found)
    stated = statements(without_inner_stops(text, golds), ANY_MARKER, cut=cut)
    return [statement.content for statement in stated[:1]]


def _lists_all(parts: Sequence[str], answer: str, rule: Normaliser) -> bool:
    """Whether an answer is these parts, in any order, and nothing else."""

    def words(text: str) -> str:
        pieces = " ".join(map(rule, _BETWEEN_PARTS.split(text))).split()
        return f" {' '.join(word for word in pieces if word != 'and')} "

    rest = words(answer)
    for part in sorted(map(words, parts), key=len, reverse=True):  # "New York" before "York"
        if part not in rest:
            return False
        rest = rest.replace(part, " \0 ", 1)
    return not rest.strip(" \0")


def _overlap(answer: str, gold: str) -> float:
    if answer in _CLOSED_ANSWERS or gold in _CLOSED_ANSWERS:  # HotpotQA's rule: "yes no" earns nothing
        return float(answer == gold)
    given = answer.split()
    wanted = gold.split()
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))
