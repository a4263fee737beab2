"""The one reader of what a model wrote: its reasoning, its tool calls and its final answer."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.data.reasoning import split_reasoning
from rollwise.data.toolcalls import SPELLINGS, UNREADABLE, Call, Spelling, bare_calls, calls_of

# A file of responses may have kept the token that ended each.
_TURN_END = re.compile(
    r"(?:<\|(?:im_end|eot_id|eom_id|endoftext|end_of_text|end_of_solution|end|return|user|observation)\|>"
    r"|<turn\|>|<\|tool_response>|<end_of_turn>|<eos>|<\uff5cend▁of▁sentence\uff5c>|</s>)\s*\Z"
)


@dataclass(frozen=True, slots=True)
class Reply:
    answer: str
    """Without reasoning and calls. There is none while the reasoning is open."""
    reasoning: str = ""
    calls: Sequence[Call] = ()


@dataclass(frozen=True, eq=False)
class ReplyReader:
    """By default it knows the marks of the common families, and needs no model."""

    spellings: Sequence[Spelling] = SPELLINGS
    response_template: Mapping[str, Any] | None = None
    """For a model whose marks are not known: the tokenizer's own, or one made from its chat template."""
    prompt: str = ""
    """For that template, a prompt up to where the model writes."""

    def read(self, text: str, in_reasoning: bool = False, tools: Sequence[Any] = ()) -> Reply:
        """`tools` give their types to arguments that are spelled without."""
        if self.response_template:
            return self._by_template(text, tools)
        reasoning, rest = split_reasoning(text, in_reasoning)
        for _ in range(3):  # a solution's end, the turn's and the text's
            rest = _TURN_END.sub("", rest)
        if calls := bare_calls(rest):
            return Reply("", reasoning, calls)
        for spelling in self.spellings:
            if spelling.opened.search(rest):
                rest, calls = spelling.split(rest, tools)
                if calls:
                    return Reply(rest, reasoning, calls)
        return Reply(rest, reasoning)

    def _by_template(self, text: str, tools: Sequence[Any]) -> Reply:
        from transformers.utils.chat_parsing import parse_response

        try:
            message = parse_response(text, self._loaded, prefix=self.prompt, tools=list(tools))
            calls = calls_of(message)
        except (ValueError, LookupError, TypeError, RecursionError):
            return Reply("", calls=[UNREADABLE])
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return Reply(str(message.get("content") or ""), str(reasoning), calls)

    @functools.cached_property
    def _loaded(self) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        return load_response_template(dict(self.response_template or {}))


ANY_FAMILY = ReplyReader()
