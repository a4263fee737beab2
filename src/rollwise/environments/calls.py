"""An agent's calls of tools and environments, which run while the sampler goes on, and what their failures mean."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from rollwise.environments.settings import AgentSettings
from rollwise.errors import RollwiseError
from rollwise.execution.executor import Executor
from rollwise.execution.faults import Failure

log = logging.getLogger(__name__)

# A function is dead once it has given no result in this many steps, and on this many calls.
_DEAD_STEPS = 3
_DEAD_CALLS = 8
_REMEDIES = {
    "outage": "Check that its server is up",
    "timeout": "Check that its server is up, or raise --agent.timeout",
    "error": "Mend it or its server. If it raises to refuse a turn, return that text instead",
}


@dataclass(slots=True)
class _FailureStreak:
    """A function's failures since its last result."""

    calls: int = 0
    steps: set[int] = field(default_factory=set)
    latest: Failure | None = None
    """Where there was one since the last check."""


class Calls(Executor):
    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings.timeout, settings.concurrency)
        self.remedies = dict(_REMEDIES)
        self._reported: set[tuple[str, type]] = set()
        self._streaks: defaultdict[str, _FailureStreak] = defaultdict(_FailureStreak)
        self._answering: set[str] = set()
        self._failures: Counter[str] = Counter()
        """Both since `begin_evaluation`."""

    def noted(self, name: str, result: Any, *, expects_errors: bool = True) -> Any:
        """Counts what a function gave, and returns that. Its first error of each kind is logged."""
        try:
            str(result)
        except Exception as error:  # as for an integer of thousands of digits, which the model could not be told
            result = Failure.of(error)
        self.count(name, result, expects_errors=expects_errors)
        if isinstance(result, Failure) and (name, type(result.error)) not in self._reported:
            self._reported.add((name, type(result.error)))
            fate = "Its episode is left out" if result.kind == "outage" else "The model is told"
            log.warning("%s failed (%.200s). %s, and calls/tool_failed counts.", name, result, fate)
        return result

    def count(self, name: str, result: Any, *, expects_errors: bool) -> None:
        """With `expects_errors` the model may call it wrongly, so only outages and time-outs show that it is dead."""
        if not isinstance(result, Failure):
            self._streaks.pop(name, None)
            self._answering.add(name)
        elif result.kind != "error" or not expects_errors:
            self._failures[name] += 1
            self._streaks[name].calls += 1
            self._streaks[name].latest = result

    def check(self, step: int) -> None:
        """Raise if a function is dead. Going on would train on nothing, or teach the model to do without it."""
        for name, streak in self._streaks.items():
            if failure := streak.latest:
                streak.latest = None
                streak.steps.add(step)
                if len(streak.steps) >= _DEAD_STEPS and streak.calls >= _DEAD_CALLS:
                    raise RollwiseError(
                        f"{name} has given no result in its last {streak.calls} calls, over {len(streak.steps)} "
                        f"steps ({failure!s:.200}). {self.remedies[failure.kind]}, and resume the run."
                    ) from failure.error

    def begin_evaluation(self) -> None:
        self._answering.clear()
        self._failures.clear()

    def dead_in_evaluation(self, episodes: int) -> str | None:
        """In words, a function that gave no result, so that the accuracy would not be the model's."""
        for name, count in self._failures.items():
            if name not in self._answering and count >= min(_DEAD_CALLS, episodes):
                return f"{name} gave no result in any of its {count:,} calls. Check it, its server and --agent.timeout."
        return None
