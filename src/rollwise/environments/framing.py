"""What a chat template writes between a turn of tool calls and the next turn."""

from collections.abc import Sequence

from rollwise.data import probes
from rollwise.data.chat import ChatTemplate
from rollwise.data.toolcalls import Call, as_message, as_results
from rollwise.errors import RollwiseError


class Framing:
    """The episode's own text is never rendered again, since templates rewrite earlier turns.

    The results follow stand-in calls instead, and only what comes after those calls is taken.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        twice = as_message([probes.CALL] * 2)
        self._takes_several = template.tried([probes.ASKING, twice], closed=True).count(probes.ARGUMENT) == 2
        call, after = self._around([probes.CALL.name], [probes.RESULT]) if template.shows_tools else ("", "")
        if not after:
            fault = "does not show tools and their calls"
        elif not after.startswith(call):
            fault = "ends a call differently once a result follows"
        elif probes.RESULT not in after:
            fault = "leaves out the results of tools"
        else:
            return
        raise RollwiseError(f"The chat template {fault}. Give another in --chat.template, or use agent.environment.")

    def __call__(self, names: Sequence[str], results: Sequence[str], stop_token: str) -> str:
        """The model has ended its turn with `stop_token`, so the template's own end of it is left out."""
        call, after = self._around(names, results)
        text = after.removeprefix(call)
        for end in (stop_token, self._template.closing_mark) if stop_token else ():
            if end and text.startswith(end):
                return text.removeprefix(end)
        return text

    def _around(self, names: Sequence[str], results: Sequence[str]) -> tuple[str, str]:
        """From the last call's argument on: up to the end of that call, and up to the next turn."""
        *others, last = names if self._takes_several else names[:1]
        calls = [*(Call(name, {"probe": "."}) for name in others), Call(last, probes.CALL.arguments)]
        called = [probes.ASKING, as_message(calls)]
        closed = self._template.tried(called, closed=True).partition(probes.ARGUMENT)[2]
        followed = self._template.tried([*called, *as_results(names, results)]).partition(probes.ARGUMENT)[2]
        end = self._template.call_end
        return (closed.partition(end)[0] if end else closed), followed
