"""OpenAI's chat completions: what a request may ask, and how its answer is spelled."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError

from rollwise.data.messages import content_parts, is_picture
from rollwise.data.problem import Conversation, Message
from rollwise.data.settings import ANY_UNKNOWN
from rollwise.data.transcripts import read_prompt
from rollwise.errors import RollwiseError

# The learner takes every token for a draw from the run's own distribution, so these would bias the gradient.
_OVERRIDDEN = {"temperature", "top_p", "top_k", "min_p", "seed", "reasoning_effort", "verbosity"}
_OVERRIDDEN |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
_WITHOUT_BEARING = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_WITHOUT_BEARING |= {"prompt_cache_key", "prompt_cache_retention"}
_ASKING_NOTHING: dict[str, Any] = {"response_format": {"type": "text"}, "modalities": ["text"]}

StopText = Annotated[str, StringConstraints(min_length=1, max_length=256)]


@dataclass
class ApiError(Exception):
    message: str
    code: str = "invalid_request"
    param: str | None = None
    status: int = 400

    @property
    def body(self) -> dict[str, Any]:
        error = {"message": self.message, "type": "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": error}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    model: str = "policy"
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def takes_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def overridden(self) -> list[str]:
        return sorted(name for name, value in self.others.items() if name in _OVERRIDDEN and value is not None)

    @property
    def others(self) -> dict[str, Any]:
        return self.model_extra or {}


@dataclass(frozen=True, slots=True)
class Choice:
    message: Message
    """In the form that `transcripts.py` describes."""
    finish_reason: Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Completion:
    id: str
    choices: Sequence[Choice]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


def read_request(body: bytes) -> tuple[ChatRequest, Conversation]:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(f"{param or 'The request'}: {first['msg']}.", param=param) from error
    _check_can_be_honoured(request)
    try:
        messages = read_prompt(request.messages, [ANY_UNKNOWN])
    except RollwiseError as error:
        raise ApiError(f"messages: {error}", param="messages") from error
    assert not isinstance(messages, str)
    if any(is_picture(part) for message in messages for part in content_parts(message)):
        raise ApiError("A program can show the policy only text.", "unsupported_value", "messages")
    return request, Conversation(messages, request.tools or (), request.chat_template_kwargs or {})


def _check_can_be_honoured(request: ChatRequest) -> None:
    for name, value in request.others.items():
        if value and name not in _OVERRIDDEN | _WITHOUT_BEARING and value != _ASKING_NOTHING.get(name):
            raise ApiError(f"The policy cannot honour '{name}'. Leave it out.", "unsupported_parameter", name)
    if request.tool_choice not in (None, "auto", "none"):
        message = "tool_choice must be 'auto' or 'none', since a forced call would not be the policy's own."
        raise ApiError(message, "unsupported_value", "tool_choice")
    for tool in request.tools or ():
        function = tool.get("function")
        if tool.get("type") != "function" or not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ApiError("A tool must have the type 'function', and a function with a name.", param="tools")


def whole(completion: Completion, request: ChatRequest) -> dict[str, Any]:
    choices = [
        {"index": index, "message": _spelled(choice.message), "logprobs": None, "finish_reason": choice.finish_reason}
        for index, choice in enumerate(completion.choices)
    ]
    return _head(completion, request, "chat.completion") | {"choices": choices, "usage": _usage(completion)}


def as_events(completion: Completion, request: ChatRequest) -> str:
    """Server-sent events. JSON has no line break of its own, so no text can end one."""
    head = _head(completion, request, "chat.completion.chunk")
    chunks = [
        head | {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}]}
        for index, choice in enumerate(completion.choices)
        for delta, reason in _deltas(choice)
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append(head | {"choices": [], "usage": _usage(completion)})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def _deltas(choice: Choice) -> Iterator[tuple[dict[str, Any], str | None]]:
    message = _spelled(choice.message)
    yield {"role": "assistant"}, None
    for name in ("reasoning_content", "content"):
        if message.get(name) is not None:
            yield {name: message[name]}, None
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index, **call}]}, None
    yield {}, choice.finish_reason


def _spelled(message: Message) -> Message:
    if "tool_calls" not in message:
        return message | {"refusal": None}
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or None, "refusal": None, "tool_calls": calls}


def _head(completion: Completion, request: ChatRequest, kind: str) -> dict[str, Any]:
    return {"id": completion.id, "object": kind, "created": int(time.time()), "model": request.model}


def _usage(completion: Completion) -> dict[str, Any]:
    return {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.completion_tokens,
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": completion.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
    }
