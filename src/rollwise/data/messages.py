"""The text and the parts of messages that are in the form that `transcripts.py` gives them."""

from collections.abc import Mapping
from typing import Any

from rollwise.data.problem import Message


def content_text(message: Message) -> str:
    """A message's text, whether it is plain or in parts."""
    return "".join(map(part_text, content_parts(message)))


def content_parts(message: Message) -> list[Any]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def part_text(part: Any) -> str:
    return (part.get("text") or "") if isinstance(part, Mapping) else str(part)


def is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def prompt_text(prompt: str | list[Message], *, system: bool = True) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(content_text(message) for message in prompt if system or message["role"] != "system")
