"""Environments with state: each episode has an instance of the user's class, from its reset until it is scored."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from rollwise.data.messages import content_parts, is_picture, part_text
from rollwise.data.problem import Problem
from rollwise.environments.base import Episode, TurnBased, columns_for, waited
from rollwise.environments.instances import Instance, Instances
from rollwise.environments.messages import read_messages
from rollwise.environments.settings import AgentSettings
from rollwise.errors import RollwiseError
from rollwise.execution.faults import Failure
from rollwise.tree import Segment


@dataclass(eq=False, slots=True, kw_only=True)
class StatefulEpisode(Episode):
    instance: Instance
    reward: Any = None
    """What `get_reward` returned, or its `Failure`."""


class Stateful(TurnBased[StatefulEpisode]):
    def __init__(self, settings: AgentSettings, factory: Callable[[], Any], name: str, closes: bool) -> None:
        super().__init__(settings)
        self.name = name
        self.ended: dict[Segment, StatefulEpisode] = {}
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

    async def begin(self, problem: Problem) -> StatefulEpisode:
        instance = self._instances.take()
        await self._awaited(instance.made, "could not be made")
        if self._instances.is_shared(instance):
            raise RollwiseError(f"{self.name} returned the same object twice. Each episode needs a new one.")
        reset = functools.partial(instance.object.reset, **columns_for(instance.object.reset, problem))
        opening = await self._awaited(instance.submit(reset), f"failed to reset for {problem.where or 'a problem'}")
        return StatefulEpisode(opened(problem, opening), instance=instance)

    async def copy(self, episode: StatefulEpisode) -> StatefulEpisode:
        instance = self._instances.copy(episode.instance)
        await self._awaited(instance.made, "could not be copied (agent.branch)")
        return replace(episode, instance=instance)

    async def end(self, episode: StatefulEpisode, leaf: Segment) -> None:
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
