"""Messages as observations: what the chat template writes between the policy's turn and its next."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from rollwise.data.chat import find_template
from rollwise.data.problem import Message
from rollwise.data.settings import ChatSettings
from rollwise.environments.encoding import Encoder
from rollwise.environments.framing import after_answer
from rollwise.errors import RollwiseError
from rollwise.tree import Observation


def read_messages(reply: Any, source: str) -> list[Message]:
    """Text is a message of the user's."""
    messages = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
    messages = [messages] if isinstance(messages, Mapping) else messages
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_reply, messages))):
        raise RollwiseError(
            f"{source} must return some text, or None to end the episode, or messages with a 'content' that is "
            f"text and a 'role' that is not 'assistant'. It returned {reprlib.repr(reply)}."
        )
    return [dict(message) for message in messages]


def _is_reply(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    return isinstance(message.get("content"), str) and message.get("role", "assistant") != "assistant"


class Messenger:
    def __init__(self, tokenizer: Any, chat: ChatSettings, limit: int) -> None:
        self._template = find_template(tokenizer, chat)
        self._encoder = Encoder(tokenizer, limit)

    def observation(self, turn: str, stop_token: str, messages: Sequence[Message]) -> Observation:
        def holding(contents: Sequence[str]) -> list[Message]:
            return [message | {"content": content} for message, content in zip(messages, contents, strict=True)]

        marks = [f"rollwise-probe-{index}." for index in range(len(messages))]
        framed = self._frame(holding(marks), stop_token)
        if dropped := [message["role"] for message, mark in zip(messages, marks, strict=True) if mark not in framed]:
            raise RollwiseError(f"The chat template leaves out the environment's message of role '{dropped[0]}'.")
        contents = [message["content"] for message in messages]
        tokens, shown = self._encoder(contents, lambda cut: self._frame(holding(cut), stop_token))
        return Observation(tokens, [{"role": "assistant", "content": turn}, *holding(shown)], frozenset(shown), calls=1)

    def _frame(self, messages: Sequence[Message], stop_token: str) -> str:
        if self._template is None:
            return "".join(f"\n{message['content']}\n" for message in messages)
        return after_answer(self._template.unchecked, messages, stop_token)
