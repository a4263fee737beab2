"""Chat messages as data sets store them, read into one form. What is not understood is refused by name.

A message has a `role` of four, and a `content` that is text, or parts of text and pictures. The assistant's may have
`reasoning_content`, `tool_calls` whose arguments are a record, and `weight: 0` if it is not to be trained.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rollwise.data.columns import as_list, is_blank
from rollwise.data.messages import content_text
from rollwise.data.pictures import SOURCE_KEYS
from rollwise.data.problem import Message
from rollwise.data.replies import ANY_FAMILY
from rollwise.data.settings import ANY_UNKNOWN
from rollwise.data.spelled import unpack
from rollwise.data.toolcalls import json_call
from rollwise.errors import RollwiseError

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython", "environment"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRAINED_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_READ_KEYS = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", "masked"}
_READ_KEYS |= {*_REASONING_KEYS, *_TRAINED_KEYS}
# These say nothing about what to train, and stay as they are.
_OTHER_KEYS = {"name", "tool_call_id", "id", "index", "timestamp", "created_at", "metadata", "language", "model"}
_OTHER_KEYS |= {"annotations", "finish_reason", "source", "signature", "cache_control"}
_TEXT_KEYS = ("text", "value", "content", "thinking", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_TAGGED_RESULT = re.compile(r"<tool_response>((?:(?!</?tool_response>).)*+)</tool_response>", re.DOTALL)
_SPELLED = re.compile(r"""(?:\[\s*){1,2}\{\s*["'](role|content|from)["']\s*:""")


def read_prompt(value: Any, ignored: Collection[str] = ()) -> str | list[Message]:
    """Text, or messages, which may be spelled as text. The `ignored` keys of messages are left out."""
    if isinstance(value, str):
        if not _SPELLED.match(value.lstrip()):
            return value
        if isinstance(value := unpack(value.strip()), str):
            raise RollwiseError("the prompt looks like chat messages, but is not valid JSON.")
    if not isinstance(items := as_list(value), list) or not items:
        raise RollwiseError(f"a prompt should be text or a list of chat messages, not {value!r:.60}.")
    if all(isinstance(as_list(item), list) for item in items):  # BFCL has a list for each turn of the user's
        if len(items) > 1:
            raise RollwiseError(
                f"the prompt is {len(items)} turns without the replies between them, as in BFCL's multi-turn sets. "
                "Give one conversation, or let --agent.dialogue ask the later turns."
            )
        items = as_list(items[0])
    messages: list[Message] = []
    for item in items:
        for message in _messages(item, ignored):
            _append(messages, message)
    return messages


def _given(record: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """Arrow fills in the keys of other records with None, and templates test for a key's presence."""
    return {key: as_list(value) for key, value in record.items() if value is not None and key not in ignored}


def _refuse_unknown(record: Mapping[str, Any], known: Collection[str], what: str, ignored: Collection[str]) -> None:
    for key, value in record.items():
        if not (key in known or key in _OTHER_KEYS or is_blank(value) or ANY_UNKNOWN in ignored):
            raise RollwiseError(
                f"{what} has the key '{key}' ({value!r:.40}), which rollwise does not understand. "
                f"If it has no bearing on training, give --dataset.ignore {key}."
            )


def _one_of(record: Mapping[str, Any], keys: Collection[str]) -> Any:
    """The value of keys that are names for the same thing."""
    present = [key for key in keys if key in record]
    filled = [key for key in present if not is_blank(record[key])]
    if rivals := [key for key in filled if record[key] != record[filled[0]]]:
        raise RollwiseError(f"a message's '{filled[0]}' and '{rivals[0]}' differ. Leave one out with --dataset.ignore.")
    return record[(filled or present)[0]] if present else None


def _messages(item: Any, ignored: Collection[str]) -> Iterator[Message]:
    """One item is several messages if it has results of tools among its parts."""
    given = _given(item, ignored) if isinstance(item, Mapping) else {}
    name = _one_of(given, ("role", "from"))
    content = _one_of(given, ("content", "value", "refusal"))
    reasoning = _one_of(given, _REASONING_KEYS)
    calls = unpack(_one_of(given, ("tool_calls", "function_call")))
    if not isinstance(name, str) or (content is None and not calls and not reasoning):
        raise RollwiseError(f"a chat message needs a 'role' and a 'content', unlike {item!r:.60}.")
    if (role := _ROLE_OF.get(name.strip().lower().replace("-", "_"))) is None:
        raise RollwiseError(f"a message has the role '{name}'. Make it system, user, assistant or tool.")
    _refuse_unknown(given, _READ_KEYS, "a message", ignored)
    message = {"role": role, "content": "", **{key: given[key] for key in given if key in _OTHER_KEYS}}
    if role == "call":
        reasoning, calls = _spelled_calls(content, reasoning)
    elif _is_in_parts(content, role):
        parts = [_part(part, ignored) for part in content]
        yield from (result for kind, result in parts if kind == "result")
        if parts and all(kind == "result" for kind, _ in parts):
            return
        message["content"] = [part for kind, part in parts if kind == "content"] or ""
        reasoning = "".join([reasoning or "", *(text for kind, text in parts if kind == "reasoning")])
        calls = [*_listed(calls), *(call for kind, call in parts if kind == "call")]
    elif role == "tool" and isinstance(content, str) and not _TAGGED_RESULT.sub("", content).strip():
        # Hermes's data has the tags that a template would write a second time.
        yield from (message | {"content": result.strip()} for result in _TAGGED_RESULT.findall(content) or [content])
        return
    elif content is not None:
        message["content"] = _text(content, role)
    if (reasoning or calls) and role not in ("assistant", "call"):
        raise RollwiseError(f"a message of the role '{name}' has reasoning or tool calls. Only the assistant's may.")
    if not is_blank(reasoning):
        message["reasoning_content"] = _text(reasoning, role)
    if calls:
        message["tool_calls"] = [_call(call, ignored) for call in _listed(calls)]
    if role in ("assistant", "call") and not _is_trained(given):
        message["weight"] = 0
    yield message


def _listed(calls: Any) -> list[Any]:
    return calls if isinstance(calls, list) else [calls] if calls else []


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not is_blank(content) and role != "tool":
        return str(content)
    if role != "tool":
        raise RollwiseError(f"a message's content should be text or a list of parts, not {content!r:.60}.")
    return json.dumps(content, ensure_ascii=False, default=as_list)


def _is_in_parts(content: Any, role: str) -> bool:
    """A tool's result may be any list."""
    if not isinstance(content, list) or role != "tool":
        return isinstance(content, list)
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    return bool(kinds) and all(kind in (*_TEXT_PARTS, "image", "image_url") for kind in kinds)


def _part(item: Any, ignored: Collection[str]) -> tuple[str, Any]:
    """What it is, of content, reasoning, call and result, and it in that form."""
    part = _given(item, ignored) if isinstance(item, Mapping) else {"text": item}
    kind = part.get("type") or ("image" if "image" in part else "text")
    if kind in ("image", "image_url", "input_image"):
        _refuse_unknown(part, ("type", "detail", *SOURCE_KEYS), "a picture", ignored)
        return "content", part | {"type": "image_url" if kind == "input_image" else kind}
    if kind in ("tool_use", "tool_call"):
        return "call", part.get("tool_call", part)
    if kind == "tool_result":
        (result,) = _messages({"role": "tool", "content": part.get("content", "")}, ignored)
        return "result", result | ({"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {})
    if kind not in (*_TEXT_PARTS, "thinking", "reasoning"):
        raise RollwiseError(
            f"a message has a part of type '{kind}'; only text, pictures, reasoning, tool calls and results are read."
        )
    _refuse_unknown(part, ("type", *_TEXT_KEYS), f"a part of type '{kind}'", ignored)
    if not isinstance(text := _one_of(part, _TEXT_KEYS), str):
        raise RollwiseError(f"a part of type '{kind}' should have a 'text', unlike {item!r:.60}.")
    return ("content", {"type": "text", "text": text}) if kind in _TEXT_PARTS else ("reasoning", text)


def _spelled_calls(content: Any, reasoning: Any) -> tuple[Any, Any]:
    """The reasoning and the calls of ShareGPT's `function_call`, which is JSON, perhaps in a model's own tags."""
    if not isinstance(content, str):
        return reasoning, content
    reply = ANY_FAMILY.read(content)
    if reply.calls and not reply.answer.strip() and all(call.arguments is not None for call in reply.calls):
        return reasoning or reply.reasoning, [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
    return reasoning or reply.reasoning, [content] if reply.calls else unpack(reply.answer.strip()) or [content]


def _call(value: Any, ignored: Collection[str]) -> dict[str, Any]:
    value = unpack(value)
    try:
        call = json_call(value)
    except (ValueError, RecursionError) as error:
        raise RollwiseError(
            f"a tool call needs a function with a 'name' and an object of 'arguments', unlike {value!r:.80}: {error}."
        ) from error
    function = _given(value.get("function") or value, ignored)
    _refuse_unknown(function, ("type", "call_id", "arguments", "parameters", "input", "args"), "a tool call", ignored)
    identity = {"id": value["id"]} if value.get("id") else {}
    return identity | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _is_trained(given: Mapping[str, Any]) -> bool:
    marks = {key: given[key] for key in (*_TRAINED_KEYS, "masked") if key in given}
    for key, mark in marks.items():
        if mark not in (0, 1):
            raise RollwiseError(
                f"a message's '{key}' is {mark!r:.40}, and a turn is trained whole or not at all. "
                f"Make it 0 or 1, or give --dataset.ignore {key}."
            )
    return not marks.pop("masked", False) and all(marks.values())


def _append(messages: list[Message], message: Message) -> None:
    """Where each call is a message of its own, it joins the assistant's turn before it."""
    if message["role"] != "call":
        messages.append(message)
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append(message | {"role": "assistant"})
        return
    turn = messages[-1]
    if turn.get("weight") != message.get("weight"):
        raise RollwiseError(f"only a part of the turn {content_text(turn)!r:.40} and its calls is to be trained.")
    turn["tool_calls"] = [*turn.get("tool_calls", ()), *message["tool_calls"]]
    if reasoning := turn.get("reasoning_content", "") + message.get("reasoning_content", ""):
        turn["reasoning_content"] = reasoning
