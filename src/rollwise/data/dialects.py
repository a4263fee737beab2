"""Chat templates want text, reasoning and tool calls in different forms. A dialect is the form that one reads."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from rollwise.data import probes
from rollwise.data.messages import content_parts, content_text, is_picture
from rollwise.data.problem import Conversation, Message
from rollwise.data.reasoning import leading_reasoning
from rollwise.data.toolcalls import Call, call_id, calls_of, in_python, in_tags


class Dialect:
    def __init__(self, source: str, tried: Callable[[Conversation], str]) -> None:
        """`tried` renders messages as they are, with a last one of the assistant's closed, or gives nothing."""
        self._source = source
        self._tried = tried
        self._in_parts = probes.QUESTION not in tried(Conversation([probes.ASKING]))  # as a vision model's may

    def translate(self, messages: Sequence[Message]) -> list[Message]:
        translated = []
        for message in _with_call_ids(messages):
            if message["role"] == "assistant":
                message = self._with_reasoning(message)
            if "tool_calls" in message:
                message = self._write_calls(message)
            translated.append(self._with_content(message))
        return translated

    def _shown(self, message: Message) -> str:
        messages = [self._with_content(each) for each in (probes.ASKING, message)]
        return self._tried(Conversation(messages, [probes.TOOL]))

    def _with_content(self, message: Message) -> Message:
        """Text models' templates expect a string, and some would print a list of parts as it is."""
        if self._in_parts or any(map(is_picture, content_parts(message))):
            return message | {"content": content_parts(message)}
        return message | {"content": content_text(message)} if isinstance(message["content"], list) else message

    @functools.cached_property
    def _reads_reasoning(self) -> bool:
        return probes.REASONING in self._shown(probes.REASONED)

    def _with_reasoning(self, message: Message) -> Message:
        """Under the keys that templates read it from, or within the text for a model that only knows tags."""
        text = content_text(message)
        reasoning = message.get("reasoning_content")
        if reasoning is None:
            mark, reasoning, answer = leading_reasoning(text)
            if not (mark and mark in self._source and self._reads_reasoning):
                return message
            reasoning = reasoning.strip("\n")
            message = message | {"content": answer.lstrip("\n"), "reasoning_content": reasoning}
        if "<think>" in self._source and not self._reads_reasoning:
            return message | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{text}"}
        return message | {"thinking": reasoning}

    @functools.cached_property
    def _write_calls(self) -> Callable[[Message], Message]:
        """SmolLM3's template and LFM2's first offer tools, and leave the calls to a message's text."""
        for form in (dict, _with_spelled_arguments):
            if probes.ARGUMENT in self._shown(form(probes.CALLING)):
                return form
        offer = self._shown(probes.ANSWERING)
        if "<tool_call>" in offer:
            return functools.partial(_with_calls_in_text, in_tags)
        if "List of tools: " in offer:
            return functools.partial(_with_calls_in_text, in_python)
        return dict


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Templates match a result with its call by an id, by a name or by order, so all three are made to agree."""
    linked: list[Message] = []
    calls: list[dict[str, Any]] = []
    count = 0
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            linked += _in_order_of(calls, list(run))
            continue
        for message in run:
            calls = [{"id": call_id(count + index)} | call for index, call in enumerate(message.get("tool_calls", ()))]
            count += len(calls)
            linked.append(message | {"tool_calls": calls} if calls else message)
    return linked


def _in_order_of(calls: Sequence[dict[str, Any]], results: Sequence[Message]) -> list[Message]:
    waiting = dict(enumerate(calls))
    answered: dict[int, Message] = {}
    for result in results[: len(calls)]:
        by_id = (place for place, call in waiting.items() if call["id"] == result.get("tool_call_id"))
        by_name = (place for place, call in waiting.items() if call["function"]["name"] == result.get("name"))
        place = next(itertools.chain(by_id, by_name, waiting))
        call = waiting.pop(place)
        answered[place] = {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}
    return [*(answered[place] for place in sorted(answered)), *results[len(calls) :]]


def _with_spelled_arguments(message: Message) -> Message:
    """As DeepSeek's templates want them."""
    spelled = [json.dumps(call.arguments, ensure_ascii=False) for call in calls_of(message)]
    pairs = zip(message["tool_calls"], spelled, strict=True)
    calls = [call | {"function": call["function"] | {"arguments": arguments}} for call, arguments in pairs]
    return message | {"tool_calls": calls, "content": message["content"] or None}


def _with_calls_in_text(spell: Callable[[Sequence[Call]], str], message: Message) -> Message:
    text = "\n".join(filter(None, [content_text(message), spell(calls_of(message))]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
