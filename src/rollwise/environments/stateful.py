"""Environments with state: each episode has an instance of the user's class, from its reset until it is scored."""

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from rollwise.data.messages import content_parts, is_picture, part_text
from rollwise.data.problem import Problem
from rollwise.environments.base import Environment, waited
from rollwise.environments.instances import Instance, Instances
from rollwise.environments.messages import read_messages
from rollwise.environments.settings import AgentSettings
from rollwise.errors import RollwiseError
from rollwise.execution.faults import Failure
from rollwise.tree import Observation, Segment


@dataclass(eq=False, slots=True)
class Episode:
    instance: Instance
    problem: Problem
    """With what `reset` added to its prompt."""
    reward: Any = None
    """What `get_reward` returned, or its `Failure`."""
    outage: bool = False
    """Whether a server's fault has spoilt it, where none of its observations says so."""


class Stateful(Environment, ABC):
    acts_on_last_turn: bool
    """Whether the instance gets a turn that the policy will see no answer to."""

    def __init__(self, settings: AgentSettings, factory: Callable[[], Any], name: str, closes: bool) -> None:
        super().__init__(settings)
        self.name = name
        self.ended: dict[Segment, Episode] = {}
        """By leaf, the episodes that wait to be scored."""
        self._instances = Instances(factory, self.calls, closes)
        probe = self._instances.take()
        try:
            self._required(probe.made.result(), "could not be made")
        finally:
            self._instances.release([probe], was_reset=False)
        self._probe = probe.object
        """One that was made to see what the class offers. It is never called."""
        self._kind: type = type(probe.object)
        self._require("reset")

    @property
    def has_reward(self) -> bool:
        return hasattr(self._kind, "get_reward")

    async def begin(self, problem: Problem) -> Episode:
        instance = self._instances.take()
        await self._awaited(instance.made, "could not be made")
        if self._instances.is_shared(instance):
            raise RollwiseError(f"{self.name} returned the same object twice. Each episode needs a new one.")
        reset = functools.partial(instance.object.reset, **_row(problem, instance.object.reset))
        opening = await self._awaited(instance.submit(reset), f"failed to reset for {problem.where or 'a problem'}")
        return Episode(instance, opened(problem, opening))

    async def copy(self, episode: Episode) -> Episode:
        instance = self._instances.copy(episode.instance)
        await self._awaited(instance.made, "could not be copied (agent.branch)")
        return replace(episode, instance=instance)

    @abstractmethod
    async def act(self, episode: Episode, turn: str, stop_token: str) -> Observation | None:
        """The answer to a turn, or None if that ends the episode."""

    async def end(self, episode: Episode, leaf: Segment) -> None:
        if self.has_reward:
            episode.reward = await waited(episode.instance.submit(episode.instance.object.get_reward))
        self.ended[leaf] = episode

    def release(self, leaves: Sequence[Segment]) -> None:
        self._instances.release([self.ended.pop(leaf).instance for leaf in leaves if leaf in self.ended])

    def close(self) -> None:
        self.ended.clear()
        self._instances.close()
        super().close()

    def _require(self, method: str) -> None:
        if not callable(getattr(self._kind, method, None)):
            raise RollwiseError(f"{self.name} makes a {self._kind.__name__}, which needs a method '{method}'.")

    async def _awaited(self, future: Future[Any], failure: str) -> Any:
        return self._required(await waited(future), failure)

    def _required(self, result: Any, failure: str) -> Any:
        """These calls come before the policy's turn, so their failure is nothing that it could be told or taught."""
        if isinstance(result, Failure):
            raise RollwiseError(f"An instance of {self.name} {failure}: {result}") from result.error
        return result


def opened(problem: Problem, opening: Any) -> Problem:
    """As in TRL, text goes at the very end of the last message. Messages go after it."""
    if opening is None:
        return problem
    prompt = problem.prompt
    if isinstance(opening, list) and all(isinstance(part, Mapping) and "type" in part for part in opening):
        if any(map(is_picture, opening)):
            raise RollwiseError("reset returned a picture, and an environment can show only text.")
        opening = "".join(map(part_text, opening))
    if not isinstance(opening, str):
        before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return replace(problem, prompt=[*before, *read_messages(opening, "reset")])
    if isinstance(prompt, str):
        return replace(problem, prompt=prompt + opening)
    last = prompt[-1]
    is_text = isinstance(last.get("content"), str)
    content = last["content"] + opening if is_text else [*content_parts(last), {"type": "text", "text": opening}]
    return replace(problem, prompt=[*prompt[:-1], last | {"content": content}])


def _row(problem: Problem, reset: Callable[..., Any]) -> dict[str, Any]:
    """Those of the columns that `reset` takes. They are copies, since all episodes of a problem get them."""
    gold = {} if problem.answer is None else {"answer": problem.answer}
    row = {**gold, **{str(name): cell for name, cell in problem.columns.items()}, "prompt": problem.prompt}
    parameters = inspect.signature(reset).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return copy.deepcopy({name: cell for name, cell in row.items() if takes_all or name in parameters})
