"""Whether all that a conversation holds has arrived in the text that a chat template made of it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from rollwise.data.messages import content_parts, content_text, is_picture
from rollwise.data.problem import Message
from rollwise.data.reasoning import split_reasoning, without_marks
from rollwise.data.toolcalls import calls_of
from rollwise.errors import RollwiseError

Kind = Literal["reasoning", "text", "call"]

OTHER_TEMPLATE = "Give another in --chat.template."

_SWITCHES = re.compile("/(?:no_think|think|system_override)")  # SmolLM3's template acts on them, and removes them
_WORD = re.compile(r"\w+")


def missing(message: Message, rendered: str, *, with_reasoning: bool) -> list[Kind]:
    """What of a message is not in the text."""
    return [kind for kind, text in _texts(message, with_reasoning) if not _has_arrived(text, rendered)]


def loss(kind: Kind, message: Message, place: int) -> RollwiseError:
    """The error for the message at this place of its conversation."""
    fix = OTHER_TEMPLATE
    if kind == "call":
        names = [call.name for call in calls_of(message)]
        what = f"the call of {names[0]}" if len(names) == 1 else f"some or all of the calls of {', '.join(names)}"
    elif kind == "reasoning":
        what = f"the reasoning {message['reasoning_content']!r:.60}"
        fix = "Give another in --chat.template, or name the reasoning's key or column in --dataset.ignore."
    else:
        what = f"all or part of the text {content_text(message)!r:.60}"
    return RollwiseError(f"the chat template leaves out {what} (message {place + 1}, {message['role']}). {fix}")


def stand_in(message: Message, place: int) -> Message:
    """The message with a text of its own in each field. A lost result such as `4` may well occur elsewhere."""
    mark = f"rollwise{place}"
    marked: Message = {"role": message["role"], "content": f"{mark}text" if content_text(message).strip() else ""}
    if pictures := [{"type": "image"} for part in content_parts(message) if is_picture(part)]:
        marked["content"] = [*pictures, *content_parts(marked)]
    if "reasoning_content" in message:
        marked["reasoning_content"] = f"{mark}reasoning"
    for index, call in enumerate(calls_of(message)):
        arguments = {key: f"{mark}call{index}value{n}x" for n, key in enumerate(call.arguments or ())}
        function = {"name": f"{mark}call{index}name", "arguments": arguments}
        marked.setdefault("tool_calls", []).append({"type": "function", "function": function})
    return marked


def _texts(message: Message, with_reasoning: bool) -> Iterator[tuple[Kind, str]]:
    role = message["role"]
    text = content_text(message)
    if role == "system":
        text = _SWITCHES.sub(" ", text)
    elif role == "assistant" and with_reasoning:
        yield "reasoning", message.get("reasoning_content", "")
        text = without_marks(text)
    elif role == "assistant":  # in whatever marks, reasoning comes first, so the end must be there
        text = "".join(_WORD.findall(split_reasoning(text)[1][-100:])[-1:])
    yield "text", text
    for call in calls_of(message):
        yield from (("call", each) for each in (call.name, *_strings(call.arguments)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _has_arrived(text: str, rendered: str) -> bool:
    """Templates trim, quote and escape text, so where it is not there whole, its words must be, in order."""
    if text in rendered:
        return True
    position = 0
    for word in _WORD.findall(text):
        forms = {word, json.dumps(word)[1:-1]}
        if not (ends := [start + len(form) for form in forms if (start := rendered.find(form, position)) >= 0]):
            return False
        position = min(ends)
    return True
