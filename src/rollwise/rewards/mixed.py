"""A run's scorer: each problem goes to the rewards of its own data set."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from rollwise.data.problem import Problem
from rollwise.errors import blamed
from rollwise.rewards.base import Response, Score, TrainerState
from rollwise.rewards.scorer import Scorer

OWN_REWARD = "rollwise/reward"
"""The column that names the built-in reward of a benchmark's problem, where that is not the run's."""


def blamed_on_part(name: str) -> AbstractContextManager[None]:
    return blamed(f"mixture.{name}") if name else nullcontext()


class MixedScorer:
    """A reward is called with the responses of one part at a time.

    A run without a mixture has one part, whose name is empty. It takes all problems, and adds no name to what it says.
    One that learns from a teacher alone has no part, and judges nothing.
    """

    def __init__(self, parts: Mapping[str, Scorer], benchmarks: Mapping[tuple[str, str], Scorer] | None = None) -> None:
        """`benchmarks` are for the problems that have `OWN_REWARD`, by their part and that reward."""
        self._parts = parts
        self._benchmarks = benchmarks or {}
        self._scorers = [*parts.items(), *((name, scorer) for (name, _), scorer in self._benchmarks.items())]
        self._lock = threading.Lock()
        self._extras: list[dict[str, Any]] = []
        """For each response since they were last taken, what `log_extra` said of it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _name, scorer in self._scorers:
            scorer.close()

    @property
    def has_rewards(self) -> bool:
        return bool(self._parts)

    def join_environment(self, has_reward: bool) -> None:
        for _name, scorer in self._scorers:
            scorer.join_environment(has_reward)

    def check(self, problems: Sequence[Problem]) -> None:
        for name, scorer, places in self._places(problems):
            with blamed_on_part(name):
                scorer.check([problems[place] for place in places])

    def unreadable(self, problems: Sequence[Problem]) -> list[Problem]:
        return [
            problem
            for _, scorer, places in self._places(problems)
            for problem in scorer.unreadable([problems[place] for place in places])
        ]

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Score]:
        if not self.has_rewards:
            return [Score(None, False) for _ in responses]
        scores: dict[int, Score] = {}
        extras: list[dict[str, Any]] = [{} for _ in responses]
        with self._lock:
            for _, scorer, places in self._places([response.problem for response in responses]):
                scores.update(zip(places, scorer.score([responses[place] for place in places], state), strict=True))
                asked = [place for place in places if responses[place].verdict is None]
                for column, values in scorer.take_extras().items():
                    if len(values) == len(asked):  # or else it is not known which response has which
                        for place, value in zip(asked, values, strict=True):
                            extras[place][column] = value
            self._extras += extras
        return [scores[place] for place in range(len(responses))]

    def zeroes_cut_off(self, problem: Problem) -> bool:
        return self._scorer_of(problem).zeroes_cut_off(problem)

    def statement(self) -> str | None:
        rules = {name: scorer.statement() for name, scorer in self._parts.items()}
        return "\n".join(f"{name}: {rule}" if name else rule for name, rule in rules.items() if rule) or None

    def doubts(self) -> list[str]:
        doubts = ((name, doubt) for name, scorer in self._scorers for doubt in scorer.doubts())
        return [f"mixture.{name}: {doubt}" if name else doubt for name, doubt in doubts]

    def take_metrics(self) -> dict[str, float]:
        return {
            _metric_of_part(name, key): value
            for name, scorer in self._scorers
            for key, value in scorer.take_metrics().items()
        }

    def take_extras(self) -> dict[str, list[Any]]:
        with self._lock:
            rows = self._extras
            self._extras = []
        columns = dict.fromkeys(column for row in rows for column in row)
        return {column: [row.get(column) for row in rows] for column in columns}

    def _places(self, problems: Sequence[Problem]) -> Iterator[tuple[str, Scorer, list[int]]]:
        for name, scorer in self._scorers:
            if places := [place for place, problem in enumerate(problems) if self._scorer_of(problem) is scorer]:
                yield name, scorer, places

    def _scorer_of(self, problem: Problem) -> Scorer:
        # Held-out sets may have names where the training data has none.
        name = "" if "" in self._parts else problem.part
        return self._benchmarks.get((name, str(problem.columns.get(OWN_REWARD))), self._parts[name])


def _metric_of_part(name: str, key: str) -> str:
    """`rewards/NAME/mean` becomes `rewards/PART/NAME/mean`, and a reward's own metric `PART/METRIC`."""
    if not name:
        return key
    return key.replace("/", f"/{name}/", 1) if key.startswith("rewards/") else f"{name}/{key}"
