"""Plain Python functions as tools, offered and called through the model's chat template."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from rollwise.data.chat import find_template
from rollwise.data.reasoning import opens_reasoning
from rollwise.data.reply_formats import reader_for
from rollwise.data.settings import ChatSettings
from rollwise.data.toolcalls import Call, as_message, as_results
from rollwise.environments.base import Episode, Stateless, waited
from rollwise.environments.calls import Calls
from rollwise.environments.encoding import Encoder
from rollwise.environments.framing import Framing
from rollwise.environments.settings import AgentSettings
from rollwise.errors import RollwiseError
from rollwise.execution.faults import Failure
from rollwise.plugins import describe, resolve
from rollwise.tree import Observation

Tool = Callable[..., Any]

_MOST_CALLS = 16  # in one turn; a model that loops must not queue hundreds
_TOO_MANY = Call("too_many", None)


class Tools(Stateless):
    def __init__(self, settings: AgentSettings, tokenizer: Any, chat: ChatSettings) -> None:
        super().__init__(settings)
        self._functions = [resolve(tool, {}) for tool in settings.tools]
        self._toolbox = Toolbox(self._functions, settings, tokenizer, chat, self.calls)
        self.tools = self._toolbox.schemas

    async def act(self, episode: Episode, turns: Sequence[str], stop_token: str) -> Observation | None:
        return await self._toolbox.answer(turns[-1], stop_token, self._functions)


class Toolbox:
    """The tools' schemas, and the way from a turn of calls to its observation."""

    def __init__(
        self, functions: Sequence[Tool], settings: AgentSettings, tokenizer: Any, chat: ChatSettings, calls: Calls
    ) -> None:
        self.schemas = [_schema(function) for function in functions]
        self._names = [tool["function"]["name"] for tool in self.schemas]
        if len(set(self._names)) < len(functions):
            raise RollwiseError("Two of agent.tools have the same name, so the model cannot tell them apart.")
        if (template := find_template(tokenizer, chat, self.schemas)) is None:
            raise RollwiseError("agent.tools needs a chat template that knows tools. Give one in --chat.template.")
        self._framing = Framing(template)
        self._framing.check()
        self._reader = reader_for(template, with_calls=True)
        self._opens_reasoning = opens_reasoning(template.closing)
        self._calls = calls
        self._encoder = Encoder(tokenizer, settings.observation_tokens)

    async def answer(
        self,
        turn: str,
        stop_token: str,
        functions: Sequence[Tool],
        in_order: Callable[[Callable[[], Any]], Future[Any]] | None = None,
    ) -> Observation | None:
        """`functions` are in the order of the schemas. Calls run side by side, unless `in_order` submits them."""
        if not (calls := list(self._reader.read(turn, self._opens_reasoning, self.schemas).calls)):
            return None
        if len(calls) > _MOST_CALLS:
            calls[_MOST_CALLS:] = [_TOO_MANY]
        named = dict(zip(self._names, functions, strict=True))
        jobs = [functools.partial(_run, named, call) for call in calls]
        futures: Iterable[Future[Any]] = map(in_order, jobs) if in_order else list(map(self._calls.submit, jobs))
        names = [call.name for call in calls]
        results = []
        failures = 0
        outage = False
        for name, future in zip(names, futures, strict=True):
            result = self._calls.noted(f"The tool {name}" if name in named else "A call", await waited(future))
            results.append(str(result))
            if isinstance(result, Failure):
                failures += 1
                outage |= result.kind == "outage"
        known = [name if name in named else "unknown" for name in names]
        called = as_message([Call(name, {}) for name in known])["tool_calls"]
        tokens, shown = self._encoder(
            results, lambda contents: self._framing.after_calls(called, as_results(known, contents), stop_token)
        )
        messages = [as_message(calls, turn), *as_results(names, shown)]
        facts = frozenset(f"{name}: {result}" for name, result in zip(names, shown, strict=True))
        return Observation(tokens, messages, facts, len(calls), failures, outage)


def _run(functions: Mapping[str, Tool], call: Call) -> Any:
    if call is _TOO_MANY:
        raise ValueError(f"only the first {_MOST_CALLS} calls of a turn are run")
    if call.arguments is None:
        raise ValueError("a call needs a name and an object of arguments, in valid JSON or the form that was shown")
    if call.name not in functions:
        raise LookupError(f"there is no tool '{call.name}', only {', '.join(functions)}")
    return functions[call.name](**call.arguments)


def _schema(function: Tool) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return dict(get_json_schema(function))
    except Exception as error:  # its own errors share no base class
        raise RollwiseError(
            f"The tool {describe(function)} needs type hints, and a docstring that lists its `Args:`. {error}"
        ) from error
