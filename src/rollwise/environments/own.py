"""An environment that is one function of the user's."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from rollwise.data.settings import ChatSettings
from rollwise.environments.base import Episode, Stateless, waited, with_failure
from rollwise.environments.encoding import Encoder
from rollwise.environments.messages import Messenger, read_messages
from rollwise.environments.settings import AgentSettings
from rollwise.errors import RollwiseError
from rollwise.execution.faults import Failure
from rollwise.plugins import resolve
from rollwise.tree import Observation


class OwnEnvironment(Stateless):
    def __init__(self, settings: AgentSettings, tokenizer: Any, chat: ChatSettings) -> None:
        super().__init__(settings)
        self._function = resolve(settings.environment or "", {})
        try:
            inspect.signature(self._function).bind("problem", "turns")
        except TypeError as error:
            raise RollwiseError(f"agent.environment must take (problem, turns): {error}.") from error
        self.stop = settings.stops
        self._encoder = Encoder(tokenizer, settings.observation_tokens)
        self._messenger = Messenger(tokenizer, chat, settings.observation_tokens)

    async def act(self, episode: Episode, turns: Sequence[str], stop_token: str) -> Observation | None:
        call = self.calls.submit(functools.partial(self._function, episode.problem, list(turns)))
        reply = self.calls.noted("agent.environment", await waited(call), expects_errors=False)
        if isinstance(reply, Failure):
            return with_failure(self._appended(turns[-1], f"\n{reply}\n"), reply)
        if reply is None:
            return None
        if isinstance(reply, str):
            return self._appended(turns[-1], reply)
        return self._messenger.observation(turns[-1], stop_token, read_messages(reply, "agent.environment"))

    def _appended(self, turn: str, text: str) -> Observation:
        """The text is not defused: the function is the user's own, and may well open the next turn of a chat."""
        if not (tokens := self._encoder.encode(text)):
            raise RollwiseError(f"agent.environment must return some text, or None to end the episode, not {text!r}.")
        limit = self.settings.observation_tokens
        if len(tokens) > limit:  # its end may open the next turn, and must stay
            head = limit // 2
            tail = limit - head
            tokens = tokens[:head] + tokens[-tail:]
        messages = [{"role": "assistant", "content": turn}, {"role": "tool", "content": text}]
        return Observation(tokens, messages, frozenset([text]), calls=1)
