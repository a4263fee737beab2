"""The protocol: the policy writes a turn, and the environment answers it or ends the episode."""

import types
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from rollwise.data.problem import Problem
from rollwise.environments.calls import Calls
from rollwise.environments.settings import AgentSettings
from rollwise.execution.faults import Failure
from rollwise.tree import Observation

Result = TypeVar("Result")


class Environment:
    stop: Sequence[str] = ()
    """Texts that end a turn, besides the model's stop token."""
    tools: Sequence[dict[str, Any]] = ()
    """Schemas for the chat template."""
    fingerprint: str | None = None
    """Of the data behind it, where that is known."""

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.calls = Calls(settings)

    def introduce(self, problem: Problem) -> Problem:
        """The problem with whatever its prompt must say of the protocol."""
        return problem

    def close(self) -> None:
        """End its threads."""
        self.calls.close()


class Stateless(Environment, ABC):
    """It answers from the turns alone, so one serves all episodes. `stateful.py` has the other kind."""

    @abstractmethod
    async def respond(self, problem: Problem, turns: Sequence[str], stop_token: str) -> Observation | None:
        """The answer to the last of `turns`, which ended in `stop_token` if in any. It may await `waited`."""


@types.coroutine
def waited(future: Future[Result]) -> Generator[Any, Any, Result]:
    """The future's result. Other episodes go on sampling until it is there."""
    if not future.done():
        yield future
    return future.result()


def with_failure(observation: Observation, failure: Failure) -> Observation:
    """For an observation that tells the model of a failed call. After an outage its episode is left out."""
    return replace(observation, failures=1, outage=failure.kind == "outage")
