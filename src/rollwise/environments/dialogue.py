"""An environment with state that takes each turn as text, and answers with messages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rollwise.data.settings import ChatSettings
from rollwise.environments.base import waited, with_failure
from rollwise.environments.messages import Messenger, read_messages
from rollwise.environments.settings import AgentSettings
from rollwise.environments.stateful import Stateful, StatefulEpisode
from rollwise.execution.faults import Failure
from rollwise.tree import Observation


class Dialogue(Stateful):
    acts_on_last_turn = True  # or the last move would not count

    def __init__(
        self, settings: AgentSettings, tokenizer: Any, chat: ChatSettings, factory: Callable[[], Any], name: str
    ) -> None:
        super().__init__(settings, factory, name, closes=True)
        self._require("step")
        self._expects_errors = bool(settings.openenv)  # that is how its server refuses an action
        self.stop = settings.stops
        self._messenger = Messenger(tokenizer, chat, settings.observation_tokens)

    async def act(self, episode: StatefulEpisode, turns: Sequence[str], stop_token: str) -> Observation | None:
        turn = turns[-1]
        instance = episode.instance
        step = instance.submit(functools.partial(instance.object.step, turn))
        reply = self.calls.noted(self.name, await waited(step), expects_errors=self._expects_errors)
        if isinstance(reply, Failure):
            told = self._messenger.observation(turn, stop_token, read_messages(str(reply), self.name))
            return with_failure(told, reply)
        if reply is None:
            return None
        return self._messenger.observation(turn, stop_token, read_messages(reply, f"The step of {self.name}"))
