"""Grouping wrong answers by how they differ from the gold, and finding what the problems of a group have in common."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import scipy.stats

from rollwise.runs.inspection.answers import Answer
from rollwise.runs.inspection.differences import HABITS, differences, form, habits
from rollwise.runs.inspection.quoting import quoted, shortened, visible

_MOST_MISTAKES = 8
_LEVEL = 0.05  # the chance of naming a trait for a group of problems that were drawn at random
_PROMPT_READ = 2000  # characters
_WORD_OR_MARK = re.compile(r"[^\W\d_]+|[^\w\s]")
_NUMBERS = re.compile(r"\d+(?:[^\w\s]\d+)*")

Traits = Mapping[str, frozenset[int]]  # for each trait in words, the places of the problems that have it


@dataclass(frozen=True)
class Mistake:
    description: str | None
    """It completes "The answer ...". None is for the wrong answers that share no mistake."""
    places: list[int]
    """Of its answers among all, the typical ones first."""
    remarks: list[str]


def find_mistakes(answers: Sequence[Answer]) -> list[Mistake]:
    """The commonest first. Each wrong answer is in one group."""
    described = _described(answers)
    families = (_column_traits(answers), _prompt_traits(answers))
    mistakes: list[Mistake] = []
    while len(mistakes) < _MOST_MISTAKES and (description := _commonest(described.values())):
        group = {place: own for place, own in described.items() if description in own}
        described = {place: own for place, own in described.items() if place not in group}
        detail, typical = _detail(group, description)
        remarks = [detail, _shared_trait(set(group), len(answers), families)]
        places = list(dict.fromkeys([*typical, *group]))
        mistakes.append(Mistake(description, places, list(filter(None, remarks))))
    if described:
        trait = _shared_trait(set(described), len(answers), families)
        mistakes.append(Mistake(None, list(described), [trait] if trait else []))
    return mistakes


def _described(answers: Sequence[Answer]) -> dict[int, list[str]]:
    """The differences of each wrong answer. A habit of most right answers is none."""
    right = [answer for answer in answers if answer.correct]
    counts = Counter(habit for answer in right for habit in habits(answer))
    harmless = {habit for habit in HABITS if counts[habit] > len(right) / 2}
    return {
        place: [difference for difference in differences(answer) if difference not in harmless]
        for place, answer in enumerate(answers)
        if not answer.correct
    }


def _commonest(described: Collection[Sequence[str]]) -> str | None:
    """Of those that at least two answers share. Where several are as common, the most exact."""
    counts = Counter(difference for own in described for difference in own)
    most = max(counts.values(), default=0)
    if most < 2:
        return None
    return next(difference for own in described for difference in own if counts[difference] == most)


def _detail(group: Mapping[int, Sequence[str]], description: str) -> tuple[str | None, list[int]]:
    """A more exact description and the answers that it fits, if they are at least half of the group."""
    more_exact = {place: own[: own.index(description)] for place, own in group.items()}
    detail = _commonest(more_exact.values())
    typical = [place for place, own in more_exact.items() if detail in own]
    if len(typical) < len(group) / 2:
        return None, []
    return f"In {len(typical):,} of them, it {detail}.", typical


def _shared_trait(group: set[int], problems: int, families: Sequence[Traits]) -> str | None:
    """One that most of the group has, by Fisher's exact test with Bonferroni's correction. Columns go before words."""
    for traits in families:
        tested = {places: trait for trait, places in traits.items() if len(group) / 2 < len(places) < problems}
        fitting = [places for places in tested if len(places & group) > len(group) / 2]
        if not fitting:
            continue
        hits = [len(places & group) for places in fitting]
        sizes = [len(places) for places in fitting]
        chances = scipy.stats.hypergeom.sf([count - 1 for count in hits], problems, sizes, len(group))
        best = chances.argmin()
        if chances[best] * len(tested) < _LEVEL / len(families):
            others = f"{sizes[best] - hits[best]:,} of the other {problems - len(group):,} problems"
            return f"In {hits[best]:,} of them, {tested[fitting[best]]}, against {others}."
    return None


def _column_traits(answers: Sequence[Answer]) -> Traits:
    """Without the gold's own column, which would repeat the description."""
    traits = defaultdict(set)
    for place, answer in enumerate(answers):
        for name, value in (answer.columns or {}).items():
            if value != answer.gold:
                traits[f"{visible(name)} is {quoted(value)}"].add(place)
    return {trait: frozenset(places) for trait, places in traits.items()}


def _prompt_traits(answers: Sequence[Answer]) -> Traits:
    """Of traits that the same problems have, the last is named: the form of a number says more than a mark in it."""
    words = defaultdict(set)
    forms = defaultdict(set)
    for place, answer in enumerate(answers):
        prompt = shortened(answer.prompt, _PROMPT_READ)
        for word in _WORD_OR_MARK.findall(prompt):
            words[word].add(place)
        for number in _NUMBERS.findall(prompt):
            forms[_kind_of(number)].add(place)
    traits = {f"the prompt has {quoted(word)}": places for word, places in words.items()}
    traits |= {f"the prompt has {kind}": places for kind, places in forms.items()}
    return {trait: frozenset(places) for trait, places in traits.items()}


def _kind_of(number: str) -> str:
    return f"a {len(number)}-digit number" if number.isdecimal() else f"digits in the form {quoted(form(number))}"
