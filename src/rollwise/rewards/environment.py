"""The reward `environment`: what an episode's own instance gave it."""

import math
import numbers
from collections.abc import Sequence

from rollwise.data.problem import Problem
from rollwise.execution.faults import Failure
from rollwise.rewards.base import Outcome, Response, RewardError, TrainerState
from rollwise.rewards.calls import as_failed


class EnvironmentReward:
    def check(self, problems: Sequence[Problem]) -> None:
        """Any problem will do."""

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        return [False] * len(problems)

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        if any(response.environment is None for response in responses):
            raise RewardError("The reward 'environment' scores only episodes in an environment with state.")
        return [_outcome(response.environment_reward) for response in responses]


def _outcome(given: object) -> Outcome:
    if isinstance(given, Failure):
        return as_failed(given).outcome()
    value = getattr(given, "item", lambda: given)()  # NumPy's and PyTorch's scalars
    if value is None:
        return Outcome(None)
    if not isinstance(value, numbers.Real) or math.isinf(value):
        raise RewardError(f"get_reward returned {given!r:.60}. A reward is a finite number, or None to skip.")
    return Outcome(None if math.isnan(value) else float(value))
