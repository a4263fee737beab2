"""Several rewards, combined into one score for each response."""

import math
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rollwise.errors import RollwiseError, suggest
from rollwise.plugins import load_function
from rollwise.rewards.adapters import adapt
from rollwise.rewards.base import Log, Outcome, Response, Reward, RewardError, Score, TrainerState
from rollwise.rewards.builtin import NAMES, builtin
from rollwise.rewards.calls import Caller
from rollwise.rewards.health import Health
from rollwise.rewards.pool import Pool
from rollwise.rewards.settings import RewardSettings
from rollwise.tasks.problem import Problem

__all__ = ["Response", "RewardError", "Score", "Scorer", "TrainerState"]

_BEFORE_TRAINING = TrainerState()


class Scorer:
    """Scores batches of responses, from any thread. Closing it ends its workers until it is next used."""

    def __init__(
        self,
        rewards: Sequence[str | Callable[..., Any]],
        settings: RewardSettings,
        max_tokens: int | None = None,
    ) -> None:
        self._settings, self._max_tokens = settings, max_tokens
        self._pool, self._caller, self._log = Pool(settings), Caller(settings), Log()
        self._lock = threading.Lock()
        self._rewards: dict[str, Reward] = {}
        self._health: dict[str, Health] = {}
        for spec in rewards:
            self._add(spec)
        self.names = list(self._rewards)
        self._validate()
        self._weights = dict(zip(self.names, settings.weights or [1.0] * len(self.names), strict=True))
        self.judge = settings.correct_by or self.names[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()
        self._caller.close()

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise where a built-in lacks a gold, or a function requires an argument that no column gives."""
        for reward in self._rewards.values():
            reward.check(problems)

    def unreadable(self, problems: Sequence[Problem]) -> list[Problem]:
        """The problems whose gold a built-in reward cannot read."""
        with self._lock:
            verdicts = [reward.unreadable(problems) for reward in self._rewards.values()]
        return [problem for problem, *flags in zip(problems, *verdicts, strict=True) if any(flags)]

    def score(self, responses: Sequence[Response], state: TrainerState = _BEFORE_TRAINING) -> list[Score]:
        if not responses:
            return []
        with self._lock:
            outcomes = {name: self._run(name, responses, state) for name in self.names}
        return [
            self._combine(response, {name: outcomes[name][i] for name in self.names})
            for i, response in enumerate(responses)
        ]

    def take_metrics(self) -> dict[str, float]:
        """Means, and counts of time-outs and errors, since the last call."""
        with self._lock:
            finite = {name: list(filter(math.isfinite, values)) for name, values in self._log.means.items()}
            metrics = {name: statistics.fmean(values) for name, values in finite.items() if values}
            metrics |= self._log.counts
            self._log.means.clear()
            self._log.counts.clear()
        return metrics

    def take_extras(self) -> dict[str, list[Any]]:
        """The columns given to `log_extra` since the last call."""
        with self._lock:
            extras = dict(self._log.extras)
            self._log.extras.clear()
        return extras

    def _add(self, spec: str | Callable[..., Any]) -> None:
        source = _resolve(spec)
        name = stem = source if isinstance(source, str) else _name_of(source)
        copies = 1
        while name in self._rewards:
            copies += 1
            name = f"{stem}_{copies}"
        if isinstance(source, str):
            self._rewards[name] = builtin(source, self._pool, self._max_tokens)
        else:
            self._rewards[name] = adapt(name, source, self._caller, self._log)
        self._health[name] = Health(name, self._settings, builtin=isinstance(source, str))

    def _validate(self) -> None:
        settings, names = self._settings, ", ".join(self.names)
        if not self.names:
            raise RollwiseError("There is no reward. Give one with --reward.")
        if settings.weights and len(settings.weights) != len(self.names):
            raise RollwiseError(
                f"rewards.weights has {len(settings.weights)} entries. Give one for each reward: {names}."
            )
        if settings.correct_by not in (None, *self.names):
            raise RollwiseError(f"rewards.correct_by is '{settings.correct_by}', but the rewards are: {names}.")
        if settings.overlong and not self._max_tokens:
            raise RollwiseError("rewards.overlong needs tokens and a length limit, as in training.")

    def _run(self, name: str, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        outcomes = self._rewards[name].score(responses, state)
        # Where a wrong answer scores -1, a failure that scored 0 would teach the policy to break the checker.
        worst = (max if self._weights[name] < 0 else min)((o.value for o in outcomes if o.value is not None), default=0)
        outcomes = [replace(outcome, value=worst) if outcome.failure else outcome for outcome in outcomes]
        self._log.means[f"rewards/{name}/mean"] += [o.value for o in outcomes if o.value is not None]
        for kind in ("timeout", "error"):
            self._log.counts[f"rewards/{name}/{kind}s"] += sum(o.failure == kind for o in outcomes)
        self._health[name].observe(outcomes)
        return outcomes

    def _combine(self, response: Response, outcomes: Mapping[str, Outcome]) -> Score:
        parts = {name: outcome.value for name, outcome in outcomes.items()}
        terms = [self._weights[name] * value for name, value in parts.items() if value is not None]
        reward = math.fsum(terms) if terms else None
        judge = outcomes[self.judge]
        correct = not judge.failure and judge.value is not None and judge.value >= self._settings.threshold
        if response.truncated and self._settings.truncated != "score":
            reward, correct = 0.0 if self._settings.truncated == "zero" else None, False
        return Score(
            reward=None if reward is None else reward + self._overlong(len(response.token_ids)),
            correct=correct,
            parts=parts,
            failure=next((o.failure for o in outcomes.values() if o.failure), None),
            extracted=next((o.extracted for o in (judge, *outcomes.values()) if o.extracted), None),
        )

    def _overlong(self, length: int) -> float:
        """DAPO's penalty: 0 until the last `overlong` share of the limit, and -1 at the limit."""
        limit = self._max_tokens or 0
        ramp = self._settings.overlong * limit
        return max(-1.0, min(0.0, (limit - length) / ramp - 1)) if ramp else 0.0


def _resolve(spec: str | Callable[..., Any]) -> str | Callable[..., Any]:
    """A built-in's name, or a function."""
    if callable(spec) or spec in NAMES:
        return spec
    if isinstance(spec, str) and (spec.endswith(".py") or ":" in spec):
        return load_function(f"{spec}:compute_score" if spec.endswith(".py") else spec)
    raise RollwiseError(
        f"Unknown reward '{spec}'.{suggest(str(spec), NAMES)} Built in are {', '.join(NAMES)}; "
        "name your own as FILE.py:FUNCTION."
    )


def _name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # a partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
