"""The protocol: the policy writes a turn, and the environment answers it or ends the episode."""

import copy
import inspect
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from rollwise.data.problem import Problem
from rollwise.environments.calls import Calls
from rollwise.environments.settings import AgentSettings
from rollwise.execution.faults import Failure
from rollwise.tree import Observation, Segment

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


@dataclass(eq=False, slots=True)
class Episode:
    problem: Problem
    """With what the environment added to its prompt."""
    outage: bool = False
    """Whether a server's fault has spoilt it, where none of its observations says so."""


Own = TypeVar("Own", bound=Episode)


class TurnBased(Environment, ABC, Generic[Own]):
    """What the episode loop asks of an environment. Only a program brings a loop of its own."""

    acts_on_last_turn = False
    """Whether it gets a turn that the policy will see no answer to."""

    @abstractmethod
    async def begin(self, problem: Problem) -> Own: ...

    @abstractmethod
    async def act(self, episode: Own, turns: Sequence[str], stop_token: str) -> Observation | None:
        """The answer to the last of `turns`, which ended in `stop_token` if in any. None ends the episode."""

    async def end(self, episode: Own, leaf: Segment) -> None:
        """After the episode's last turn."""


class Stateless(TurnBased[Episode]):
    """It answers from the turns alone, so one serves all episodes. `stateful.py` has the other kind."""

    async def begin(self, problem: Problem) -> Episode:
        return Episode(problem)


@types.coroutine
def waited(future: Future[Result]) -> Generator[Any, Any, Result]:
    """The future's result. Other episodes go on sampling until it is there."""
    if not future.done():
        yield future
    return future.result()


def with_failure(observation: Observation, failure: Failure) -> Observation:
    """For an observation that tells the model of a failed call. After an outage its episode is left out."""
    return replace(observation, failures=1, outage=failure.kind == "outage")


def columns_for(function: Callable[..., Any], problem: Problem) -> dict[str, Any]:
    """Those of a row's columns that the function takes. They are copies, since all episodes of a problem get them."""
    gold = {} if problem.answer is None else {"answer": problem.answer}
    row = {**gold, **{str(name): cell for name, cell in problem.columns.items()}, "prompt": problem.prompt}
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return copy.deepcopy({name: cell for name, cell in row.items() if takes_all or name in parameters})
