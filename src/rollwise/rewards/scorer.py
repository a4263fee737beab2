"""Several rewards, combined into one score for each response."""

import logging
import math
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rollwise.data.problem import Problem
from rollwise.data.reasoning import reasoning_marks
from rollwise.errors import RollwiseError, suggest
from rollwise.execution.sandbox.choice import choose_sandbox
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.plugins import load_function
from rollwise.rewards.adapters import UserFunction, VerlFunction, adapt
from rollwise.rewards.base import Log, Outcome, Response, Reward, RewardError, Score, TrainerState
from rollwise.rewards.builtin import NAMES, builtin
from rollwise.rewards.calls import Caller
from rollwise.rewards.correctness import Correctness
from rollwise.rewards.health import Health
from rollwise.rewards.settings import RewardSettings
from rollwise.rewards.verifiers.pool import Pool

__all__ = ["Response", "RewardError", "Score", "Scorer", "TrainerState"]

logger = logging.getLogger(__name__)

_BEFORE_TRAINING = TrainerState()


class Scorer:
    """Scores batches of responses, from any thread. Closing it ends its workers until it is next used."""

    def __init__(
        self,
        rewards: Sequence[str | Callable[..., Any]],
        settings: RewardSettings,
        max_tokens: int | None = None,
        sandbox: SandboxSettings | None = None,
    ) -> None:
        self._settings = settings
        self._max_tokens = max_tokens
        self._pool = Pool(settings)
        self._sandbox = choose_sandbox(sandbox or SandboxSettings())
        self._caller = Caller(settings)
        self._log = Log()
        self._lock = threading.Lock()
        self._rewards: dict[str, Reward] = {}
        self._health: dict[str, Health] = {}
        for spec in rewards:
            self._add(spec)
        self.names = list(self._rewards)
        self._validate()
        self._weights = dict(zip(self.names, settings.weights or [1.0] * len(self.names), strict=True))
        self.correctness = Correctness(self.names, settings)
        self._only_zero: dict[str, bool] = {}
        """For each reward that has given a value, whether all were 0."""
        self._only_reasoning: bool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._caller.close()
        self._pool.close()
        self._sandbox.close()

    def join_environment(self, has_reward: bool) -> None:
        """As in TRL, an environment's `get_reward` counts whether or not it is named: last, and with weight 1."""
        name = "environment"
        if name in self.names and not has_reward:
            raise RollwiseError(
                "The reward 'environment' is the get_reward of agent.factory, .dialogue or .openenv, and there is no "
                "such method. Add one, or give another --reward."
            )
        if has_reward and name not in self.names:
            self._add(name)
            self.names.append(name)
            self._weights[name] = 1.0
            self.correctness = Correctness(self.names, self._settings)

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
        judged = iter(self._judge([each for each in responses if each.verdict is None], state))
        scores = [self._as_given(each.verdict) if each.verdict else next(judged) for each in responses]
        lowest = _worst_for_each(responses, [score.reward for score in scores], min)
        return list(map(self._for_length, scores, responses, lowest))

    def _as_given(self, verdict: Outcome) -> Score:
        rule = self._settings.failed
        value = verdict.value
        if verdict.failure and rule != "auto":
            value = 0.0 if rule == "lowest" else None
        correct = value is not None and not verdict.failure and value >= self._settings.threshold
        return Score(value, correct, {"program": value}, verdict.failure, abstained=value is None)

    def _judge(self, responses: Sequence[Response], state: TrainerState) -> list[Score]:
        if not responses:
            return []
        with self._lock:
            outcomes = {name: self._run(name, responses, state) for name in self.names}
            by_response = [{name: outcomes[name][i] for name in self.names} for i in range(len(responses))]
            self.correctness.observe(by_response)
            scores = list(map(self._combine, responses, by_response))
            unclosed = all(each.in_reasoning and not reasoning_marks(each.text)[1] for each in responses)
            self._only_reasoning = unclosed and self._only_reasoning is not False
        return scores

    def zeroes_cut_off(self, problem: Problem) -> bool:
        return self._settings.truncated == "zero"

    def statement(self) -> str | None:
        """When an answer is correct, in words, where there is a choice of rewards."""
        return self.correctness.statement()

    def doubts(self) -> list[str]:
        """Signs, in all scores so far, that the rewards are set up wrongly."""
        with self._lock:
            doubts = list(self.correctness.doubts())
            for name, reward in self._rewards.items():
                if self._only_zero.get(name) and isinstance(reward, UserFunction) and (why := reward.why_always_zero()):
                    doubts.append(f"Every score of '{name}' is 0. {why}")
            if self._only_reasoning:
                doubts.append("The prompt opens the reasoning, and no answer has closed it, so none has a conclusion.")
        return doubts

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
            self._rewards[name] = builtin(source, self._pool, self._sandbox, self._max_tokens)
        else:
            self._rewards[name] = adapt(name, source, self._caller, self._log, self._settings.with_prompt)
        self._health[name] = Health(name, self._settings, builtin=isinstance(source, str))

    def _validate(self) -> None:
        settings = self._settings
        names = ", ".join(self.names)
        if not self.names:
            raise RollwiseError("There is no reward. Give one with --reward.")
        if settings.weights and len(settings.weights) != len(self.names):
            raise RollwiseError(
                f"rewards.weights has {len(settings.weights)} entries. Give one for each reward: {names}."
            )
        if settings.with_prompt and not any(isinstance(reward, VerlFunction) for reward in self._rewards.values()):
            logger.warning("rewards.with_prompt will have no effect, since no reward is a function in verl's style.")
        if settings.overlong and not self._max_tokens:
            raise RollwiseError("rewards.overlong needs tokens and a length limit, as in training.")

    def _run(self, name: str, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        outcomes = self._settle_failures(name, responses, self._rewards[name].score(responses, state))
        if values := [o.value for o in outcomes if o.value is not None and not o.failure]:
            self._only_zero[name] = self._only_zero.get(name, True) and not any(values)
        self._log.means[f"rewards/{name}/mean"] += [o.value for o in outcomes if o.value is not None]
        for kind in ("timeout", "error"):
            self._log.counts[f"rewards/{name}/{kind}s"] += sum(o.failure == kind for o in outcomes)
        self._health[name].observe(outcomes)
        return outcomes

    def _settle_failures(self, name: str, responses: Sequence[Response], outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Give each failure the reward's worst value on its problem, or none."""
        rule = self._settings.failed

        def settled(outcome: Outcome, worst: float) -> Outcome:
            if not outcome.failure:
                return outcome
            dropped = rule == "drop" or (rule == "auto" and outcome.value is None)
            return replace(outcome, value=None if dropped else worst)

        # Where a wrong answer scores -1, a failure that scored 0 would teach the policy to break the checker.
        worse = max if self._weights[name] < 0 else min
        return list(map(settled, outcomes, _worst_for_each(responses, [each.value for each in outcomes], worse)))

    def _combine(self, response: Response, outcomes: Mapping[str, Outcome]) -> Score:
        parts = {name: outcome.value for name, outcome in outcomes.items()}
        deciding = self.correctness.deciding(outcomes)
        correct = self.correctness.judge(outcomes)
        extracted = next(
            (outcomes[name].extracted for name in (*deciding, *outcomes) if outcomes[name].extracted), None
        )
        counting = [outcome for name, outcome in outcomes.items() if self._weights[name] or name in deciding]
        # The sum of the other rewards would not compare with the rest of the group.
        if lacking := [outcome.failure for outcome in counting if outcome.failure and outcome.value is None]:
            return Score(None, False, parts, lacking[0], extracted)
        if response.outage and self._settings.failed != "lowest":
            return Score(None, False, parts, "error", extracted)
        terms = [self._weights[name] * value for name, value in parts.items() if value is not None]
        failure = next((outcome.failure for outcome in counting if outcome.failure), None)
        return Score(math.fsum(terms) if terms else None, correct, parts, failure, extracted, abstained=not deciding)

    def _for_length(self, score: Score, response: Response, lowest: float) -> Score:
        """Under `zero` a cut-off answer gets its problem's `lowest` reward, so that it never beats a wrong one."""
        rule = self._settings.truncated
        if response.truncated and rule != "score":  # whatever the rewards made of it
            score = replace(score, reward=lowest if rule == "zero" else None, correct=False, failure=None)
        if score.reward is None or not self._settings.overlong:
            return score
        return replace(score, reward=score.reward + self._overlong(len(response.token_ids)))

    def _overlong(self, length: int) -> float:
        """DAPO's penalty: 0 until the last `overlong` share of the limit, and -1 at the limit."""
        limit = self._max_tokens or 0
        ramp = self._settings.overlong * limit
        return max(-1.0, min(0.0, (limit - length) / ramp - 1)) if ramp else 0.0


def _worst_for_each(
    responses: Sequence[Response], values: Sequence[float | None], worse: Callable[[float, float], float]
) -> list[float]:
    """For each response, the worst of 0 and the values of its own problem. Other problems may have other scales."""
    problems = [response.problem.identity for response in responses]
    worst = dict.fromkeys(problems, 0.0)
    for problem, value in zip(problems, values, strict=True):
        if value is not None:
            worst[problem] = worse(worst[problem], value)
    return [worst[problem] for problem in problems]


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
