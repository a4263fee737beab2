"""TRL's `environment_factory`: the public methods of an episode's instance are the model's tools."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rollwise.data.settings import ChatSettings
from rollwise.environments.settings import AgentSettings
from rollwise.environments.stateful import Stateful, StatefulEpisode
from rollwise.environments.tools import Toolbox
from rollwise.errors import RollwiseError
from rollwise.plugins import resolve
from rollwise.tree import Observation


class Factory(Stateful):
    def __init__(
        self, settings: AgentSettings, tokenizer: Any, chat: ChatSettings, others: Sequence[Callable[..., Any]]
    ) -> None:
        """`others` are tools that belong to no instance."""
        super().__init__(settings, resolve(settings.factory or "", {}), "agent.factory", closes=False)
        members = inspect.getmembers(self._kind, inspect.isfunction)
        self._methods = [
            name for name, _ in members if not name.startswith("_") and name not in ("reset", "get_reward")
        ]
        self._others = others
        if not (self._methods or others):
            raise RollwiseError(
                f"{self._kind.__name__} has no public method for the model to call. See agent.dialogue."
            )
        self._toolbox = Toolbox(self._functions(self._probe), settings, tokenizer, chat, self.calls)
        self.tools = self._toolbox.schemas

    async def act(self, episode: StatefulEpisode, turns: Sequence[str], stop_token: str) -> Observation | None:
        instance = episode.instance
        return await self._toolbox.answer(turns[-1], stop_token, self._functions(instance.object), instance.submit)

    def _functions(self, own: Any) -> list[Callable[..., Any]]:
        return [*self._others, *(getattr(own, name) for name in self._methods)]
