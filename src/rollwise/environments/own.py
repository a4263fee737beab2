"""An environment that is one function of the user's."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from rollwise.data.problem import Problem
from rollwise.data.settings import ChatSettings
from rollwise.environments.base import Stateless, waited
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

    async def respond(self, problem: Problem, turns: Sequence[str], stop_token: str) -> Observation | None:
        failures = 0
        outage = False
        call = self.calls.submit(functools.partial(self._function, problem, list(turns)))
        text = self.calls.noted("agent.environment", await waited(call))
        if isinstance(text, Failure):
            failures = 1
            outage = text.kind == "outage"
            text = f"\n{text}\n"
        if text is None:
            return None
        if not isinstance(text, str):
            return self._messenger.observation(turns[-1], stop_token, read_messages(text, "agent.environment"))
        # Not defused: the function is the user's own, and may well open the next turn of a chat.
        if not (tokens := self._encoder.encode(text)):
            raise RollwiseError(f"agent.environment must return some text, or None to end the episode, not {text!r}.")
        if len(tokens) > (limit := self.settings.observation_tokens):  # its end may open the next turn, and must stay
            tokens[limit // 2 : len(tokens) - (limit - limit // 2)] = []
        messages = [{"role": "assistant", "content": turns[-1]}, {"role": "tool", "content": text}]
        return Observation(tokens, messages, frozenset([text]), 1, failures, outage)
