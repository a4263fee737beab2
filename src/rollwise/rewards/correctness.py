"""Which rewards decide whether an answer is correct, and noticing when that choice looks wrong."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rollwise.errors import RollwiseError
from rollwise.rewards.base import Outcome
from rollwise.rewards.builtin import NAMES
from rollwise.rewards.settings import RewardSettings

_STYLE_WORDS = {"format", "formatting", "length", "len", "penalty", "punishment", "repetition", "xmlcount", "tag"}
_FILLER_WORDS = {"reward", "func", "function", "fn", "score", "soft", "strict", "think", "count", "overlong"}
_CORRECTNESS_WORDS = {"accuracy", "acc", "correct", "correctness"}


class Correctness:
    def __init__(self, names: Sequence[str], settings: RewardSettings) -> None:
        self._threshold = settings.threshold
        self._named = _named(settings, names)
        self._on_content = _by_precedence([name for name in names if not _is_about_style(name)])
        self._on_style = [name for name in names if _is_about_style(name)]
        self._several = len(names) > 1
        maybe_tasks = [name for name in self._on_style if _words(name) - _STYLE_WORDS - _FILLER_WORDS]
        self.deciders = self._named or ([*self._on_content, *maybe_tasks] if self._on_content else self._on_style)
        self._consulted: dict[str, None] = {}
        self._highest = dict.fromkeys(names, -math.inf)
        self._lowest_passing = dict.fromkeys(names, math.inf)
        self._distinct: dict[str, set[float]] = {name: set() for name in names}
        """Up to three of each reward's values: enough to tell a pass/fail reward from a graded one."""
        self._disputes: set[tuple[str, str]] = set()
        """Pairs of rewards of which the first called an answer correct and the second failed it."""

    def observe(self, batch: Iterable[Mapping[str, Outcome]]) -> None:
        """A name such as `pos_tag` may be a task's. It is a style's if it applies where a reward on content does."""
        for outcomes in () if self._named else batch:
            applied = {name for name, outcome in outcomes.items() if _applies(outcome)}
            if not applied.isdisjoint(self._on_content):
                self.deciders = [name for name in self.deciders if name in self._on_content or name not in applied]

    def deciding(self, outcomes: Mapping[str, Outcome]) -> list[str]:
        """Of the rewards that applied to a response: all that `correct_by` names, or else the first of `deciders`."""
        applied = [name for name in self.deciders if _applies(outcomes[name])]
        return applied if self._named else applied[:1]

    def judge(self, outcomes: Mapping[str, Outcome]) -> bool:
        deciding = self.deciding(outcomes)
        self._consulted |= dict.fromkeys(deciding)
        values = {name: each.value for name, each in outcomes.items() if each.value is not None and not each.failure}
        for name, value in values.items():
            self._highest[name] = max(self._highest[name], value)
            if value >= self._threshold:
                self._lowest_passing[name] = min(self._lowest_passing[name], value)
            if len(self._distinct[name]) < 3:
                self._distinct[name].add(value)
        correct = bool(deciding) and all(values.get(name, -math.inf) >= self._threshold for name in deciding)
        if correct and not self._named:
            failing = [name for name in self._on_content if values.get(name, math.inf) < self._threshold]
            self._disputes.update((deciding[0], name) for name in failing)
        return correct

    def statement(self) -> str | None:
        """The rule in words, where there is a choice of rewards."""
        if not self._several:
            return None
        first, *others = self.deciders
        rule = f"'{first}' reaches {self._threshold:g}"
        if others and self._named:
            rule = f"each of {_listed(self.deciders)} that applies to it reaches {self._threshold:g}"
        elif others:
            rule += f"; where that gives None, the next of {_listed(others)} decides"
        return f"An answer is correct when {rule} (--rewards.correct-by)."

    def doubts(self) -> Iterator[str]:
        """Warnings that the wrong reward or threshold may be deciding, from all values so far."""
        threshold = self._threshold
        for decider, other in sorted(self._disputes):
            if self._is_pass_fail(other):
                yield (
                    f"'{decider}' decides which answers are correct, and has passed some that '{other}' fails. "
                    f"Name the one that tells right from wrong, as in --rewards.correct-by {other}."
                )
        reaching = [name for name, highest in self._highest.items() if highest >= threshold]
        passed_over = [name for name in reaching if name in self._on_content and name not in self._consulted]
        for name in self._consulted or self._named or self._on_content or self.deciders:
            if name in reaching:
                if threshold > 0 and self._highest[name] >= 2 * self._lowest_passing[name]:
                    yield (
                        f"'{name}' gives full and partial credit, and all from {threshold:g} up counts as correct. "
                        "If only full credit should, raise --rewards.threshold."
                    )
            elif passed_over:
                yield (
                    f"'{name}' decides which answers are correct and has never reached {threshold:g}, while "
                    f"'{passed_over[0]}' has. If that one tells right from wrong, give "
                    f"--rewards.correct-by {passed_over[0]}."
                )
            elif self._highest[name] > 0:
                yield (
                    f"'{name}' gives credit but stays below {threshold:g}, so no answer counts as correct by it, "
                    "for accuracy or for exploration. See --rewards.threshold and --rewards.correct-by."
                )

    def _is_pass_fail(self, name: str) -> bool:
        """Whether it has given one failing value, of 0 or less, and at most one passing value."""
        failing = [value for value in self._distinct[name] if value < self._threshold]
        return len(self._distinct[name]) <= 2 and len(failing) == 1 and failing[0] <= 0


def _named(settings: RewardSettings, names: Sequence[str]) -> list[str]:
    given = [settings.correct_by] if isinstance(settings.correct_by, str) else settings.correct_by or ()
    named = [name.rpartition(":")[2] for name in given]  # it may be spelled as in --reward
    if unknown := [name for name in named if name not in names]:
        raise RollwiseError(f"rewards.correct_by has '{unknown[0]}', but the rewards are: {', '.join(names)}.")
    return named


def _applies(outcome: Outcome) -> bool:
    return outcome.value is not None or bool(outcome.failure)


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+", name)}


def _is_about_style(name: str) -> bool:
    return bool(_words(name) & _STYLE_WORDS) and not _words(name) & _CORRECTNESS_WORDS


def _by_precedence(names: Sequence[str]) -> list[str]:
    """A built-in verifier at the head stays there. Then come those named for accuracy, and then the others."""
    head = [name for name in names[:1] if name in NAMES]
    on_accuracy = [name for name in names if _words(name) & _CORRECTNESS_WORDS and not _words(name) & _STYLE_WORDS]
    return list(dict.fromkeys([*head, *on_accuracy, *names]))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
