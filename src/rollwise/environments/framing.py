"""What a chat template writes between the policy's turn and its next.

The episode's own text is never rendered again, since templates rewrite earlier turns. New messages follow a stand-in
turn instead, and only what comes after that turn is taken.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rollwise.data import probes
from rollwise.data.chat import ChatTemplate
from rollwise.data.problem import Message
from rollwise.data.toolcalls import as_message, as_results
from rollwise.errors import RollwiseError


class Render(Protocol):
    def __call__(self, messages: Sequence[Message], *, closed: bool = False) -> str: ...


def after_answer(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], stop_token: str) -> str:
    """The model has ended its turn with `stop_token`, so the template's own end of it is left out."""
    text = render([probes.ASKING, probes.ANSWERING, *messages]).partition(probes.ANSWER)[2]
    is_closed = stop_token and text.lstrip().startswith(stop_token)
    return text.lstrip().removeprefix(stop_token) if is_closed else text


class Framing:
    """For a turn of tool calls."""

    def __init__(self, template: ChatTemplate, render: Render | None = None) -> None:
        self._template = template
        self._render: Render = render or template.tried

    def check(self) -> None:
        results = as_results([probes.CALL.name], [probes.RESULT])
        call, after = self._around(probes.CALLING["tool_calls"], results) if self._template.shows_tools else ("", "")
        if not after:
            fault = "does not show tools and their calls"
        elif not after.startswith(call):
            fault = "ends a call differently once a result follows"
        elif probes.RESULT not in after:
            fault = "leaves out the results of tools"
        else:
            return
        raise RollwiseError(f"The chat template {fault}. Give another in --chat.template, or use agent.environment.")

    def after_calls(self, calls: Sequence[dict[str, Any]], messages: Sequence[Message], stop_token: str) -> str:
        """As `after_answer`. Of the turn's `calls`, only names and ids are read."""
        call, after = self._around(calls, messages)
        if after and not after.startswith(call):
            raise RollwiseError("The chat template ends a call differently once these messages follow.")
        text = after.removeprefix(call)
        for end in (stop_token, self._template.closing_mark) if stop_token else ():
            if end and text.startswith(end):
                return text.removeprefix(end)
        return text

    @functools.cached_property
    def _takes_several(self) -> bool:
        twice = as_message([probes.CALL] * 2)
        return self._template.tried([probes.ASKING, twice], closed=True).count(probes.ARGUMENT) == 2

    def _around(self, calls: Sequence[dict[str, Any]], messages: Sequence[Message]) -> tuple[str, str]:
        """From the last call's argument on: up to the end of that call, and up to the next turn."""
        *others, last = calls[:1] if len(calls) > 1 and not self._takes_several else calls
        stand_ins = [*(_with_argument(call, ".") for call in others), _with_argument(last, probes.ARGUMENT)]
        called = [probes.ASKING, probes.CALLING | {"tool_calls": stand_ins}]
        closed = self._render(called, closed=True).partition(probes.ARGUMENT)[2]
        followed = self._render([*called, *messages]).partition(probes.ARGUMENT)[2]
        end = self._template.call_end
        return (closed.partition(end)[0] if end else closed), followed


def _with_argument(call: dict[str, Any], argument: str) -> dict[str, Any]:
    return call | {"function": {"name": call["function"]["name"], "arguments": {"probe": argument}}}
