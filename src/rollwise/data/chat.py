"""A model's chat template, checked for the ways in which it can silently drop input."""

import ast
import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from rollwise.data import probes
from rollwise.data.arrival import OTHER_TEMPLATE, loss, missing, stand_in
from rollwise.data.control_tokens import MARK, ControlTokens
from rollwise.data.dialects import Dialect
from rollwise.data.problem import Conversation, Message
from rollwise.data.settings import ChatSettings
from rollwise.data.toolcalls import CALL_MARKS, as_message, as_results
from rollwise.errors import RollwiseError, suggest

_RESERVED_ARGS = {"messages", "add_generation_prompt", "continue_final_message", "tokenize", "chat_template"}
# transformers lets no function through to a template, so this macro stands in for its own.
_TODAY = "{% macro strftime_now(form) %}{{ rollwise_today[form] }}{% endmacro +%}"


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, settings: ChatSettings, tools: Sequence[Any] = ()) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self._tools = list(tools)
        self._args = settings.args
        self._today: dict[str, str] = {}
        self._sound_shapes: set[str] = set()
        self._dialect = Dialect(source, self._tried_as_it_is)
        if probes.QUESTION not in (probe := self.unchecked([probes.ASKING])):
            raise RollwiseError(f"The chat template leaves out the user's message. {OTHER_TEMPLATE}")
        words = [(kind, value) for _, kind, value in jinja2.Environment().lex(source)]
        self._names = {value for kind, value in words if kind == "name"}
        self._check_args()
        if "strftime_now" in self._names:
            day = datetime.date.fromisoformat(settings.date) if settings.date else datetime.date.today()
            forms = [ast.literal_eval(value) for kind, value in words if kind == "string" and _is_date_form(value)]
            self._today = {form: day.strftime(form) for form in forms}
        with_system = self.tried([probes.INSTRUCTING, probes.ASKING])
        self.system_fault = None if probes.INSTRUCTION in with_system else "drops" if with_system else "rejects"
        before, _, self.closing = probe.partition(probes.QUESTION)
        opening = f"{before} {with_system.partition(probes.QUESTION)[0]}".replace(probes.INSTRUCTION, " ")
        self.control_tokens = ControlTokens(tokenizer, opening, self.closing)
        self.closing_mark = self._leading_mark(self.closing)
        """The mark that ends the user's turn."""

    def render(self, conversation: Conversation, *, closed: bool = False) -> str:
        """The text up to where the model writes. As in TRL, a last assistant message is continued, if not closed.

        It raises if the template leaves out anything but the reasoning of earlier turns.
        """
        text = self._rendered(conversation, closed)
        for name in (tool["function"]["name"] for tool in conversation.tools):
            if not (self.shows_tools and name in text):
                raise RollwiseError(
                    f"the chat template does not show the row's tools, such as '{name}'. "
                    "Give another in --chat.template, or name their column in --dataset.ignore."
                )
        for key, value in conversation.template_args.items():
            if key not in self._names and isinstance(value, str | list | dict) and value:  # a switch loses no text
                raise RollwiseError(
                    f"the chat template never reads the row's '{key}'. Give another in --chat.template, or "
                    "--dataset.ignore chat_template_kwargs."
                )
        messages = conversation.messages
        self._check_arrival(messages, text, messages)
        stand_ins = [stand_in(message, place) for place, message in enumerate(messages)]
        shape = str((stand_ins, closed, bool(conversation.tools), conversation.template_args))
        if shape not in self._sound_shapes:
            self._check_arrival(stand_ins, self._rendered(replace(conversation, messages=stand_ins), closed), messages)
            self._sound_shapes.add(shape)
        return text

    def unchecked(self, messages: Sequence[Message]) -> str:
        return self._rendered(Conversation(messages), closed=False)

    def tried(self, messages: Sequence[Message], tools: Sequence[Any] = (), *, closed: bool = False) -> str:
        """The unchecked text, or nothing where the template rejects these messages."""
        with contextlib.suppress(RollwiseError):
            return self._rendered(Conversation(messages, tools), closed)
        return ""

    @functools.cached_property
    def shows_tools(self) -> bool:
        return probes.CALL.name in self.tried([probes.ASKING], [probes.TOOL])

    @functools.cached_property
    def answer_end(self) -> str:
        """The mark that ends an answer's turn. GLM's template has none: its model stops by opening the user's."""
        answered = [probes.ASKING, probes.ANSWERING]
        closed = self.tried(answered, closed=True).partition(probes.ANSWER)[2]
        followed = self.tried([*answered, probes.ASKING]).partition(probes.ANSWER)[2]
        if not self._leading_mark(closed):
            return self._leading_mark(followed)
        reasoned = self.tried([probes.ASKING, probes.REASONED], closed=True)
        within = reasoned.partition(probes.REASONING)[2].partition(probes.ANSWER)[0]  # these end only a part of it
        return next((mark for mark in self._marks(closed) if mark not in within), "")

    @functools.cached_property
    def call_end(self) -> str:
        """The same for a turn of tool calls."""
        called = [probes.ASKING, probes.CALLING]
        closed = self.tried(called, [probes.TOOL], closed=True).partition(probes.ARGUMENT)[2]
        marks = self._marks(closed)
        if self.answer_end in marks or not closed:
            return self.answer_end
        if marks and marks[-1] not in CALL_MARKS:
            return marks[-1]
        followed = self.tried([*called, *as_results([probes.CALL.name], [probes.RESULT])], [probes.TOOL])
        return self._leading_mark(followed.partition(probes.ARGUMENT)[2].removeprefix(closed))

    @functools.cached_property
    def trained_ends(self) -> list[str]:
        """`answer_end` and `call_end`, where they are tokens of this model."""
        tokens = {token.content for token in self.tokenizer.added_tokens_decoder.values()}
        return [mark for mark in dict.fromkeys([self.answer_end, self.call_end]) if mark in tokens]

    @property
    def turn_ends(self) -> list[str]:
        """`trained_ends`, less any that only opens the next turn, at which a model stops only if it was taught to."""
        turns = (self.tried([probes.ASKING, turn], closed=True) for turn in (probes.ANSWERING, probes.CALLING))
        written = "".join(text.partition(probes.QUESTION)[2].removeprefix(self.closing) for text in turns)
        return [mark for mark in self.trained_ends if mark in written]

    def _marks(self, text: str) -> list[str]:
        return re.findall(f"{MARK}|{re.escape(self.tokenizer.eos_token or '') or '(?!)'}", text)

    def _leading_mark(self, text: str) -> str:
        marks = self._marks(text)
        return marks[0] if marks and text.lstrip().startswith(marks[0]) else ""

    def _rendered(self, conversation: Conversation, closed: bool) -> str:
        return self._applied(replace(conversation, messages=self._dialect.translate(conversation.messages)), closed)

    def _tried_as_it_is(self, conversation: Conversation) -> str:
        with contextlib.suppress(RollwiseError):
            return self._applied(conversation, closed=True)
        return ""

    def _applied(self, conversation: Conversation, closed: bool) -> str:
        _refuse_reserved(conversation.template_args, "chat_template_kwargs")
        started = conversation.messages[-1]["role"] == "assistant"
        args = {"tools": list(conversation.tools) or self._tools or None} | self._args
        args |= {"rollwise_today": self._today} if self._today else {}
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(conversation.messages),
                chat_template=_TODAY + self.source if self._today else self.source,
                tokenize=False,
                add_generation_prompt=not started,
                continue_final_message=started and not closed,
                **args | dict(conversation.template_args),
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError, SyntaxError) as error:
            raise RollwiseError(
                f"The chat template failed: {error}. Mend the messages, or give another in --chat.template."
            ) from error
        return text

    def _check_arrival(self, messages: Sequence[Message], text: str, quoted: Sequence[Message]) -> None:
        for place, message in enumerate(messages):
            is_last = place == len(messages) - 1
            lost = missing(message, text, with_reasoning=is_last)
            if "text" in lost and "tool_calls" in message and not is_last and self._shows_text_beside_calls:
                lost.remove("text")
            if lost:
                raise loss(lost[0], quoted[place], place)

    @functools.cached_property
    def _shows_text_beside_calls(self) -> bool:
        """In a last turn. gpt-oss's template takes that text for reasoning, and drops it from earlier ones."""
        calling = as_message([probes.CALL], probes.ANSWER)
        return probes.ANSWER in self.tried([probes.ASKING, calling], [probes.TOOL], closed=True)

    def _check_args(self) -> None:
        for key in self._args:
            if key not in self._names:
                raise RollwiseError(
                    f"The chat template never reads '{key}', so it would do nothing. "
                    f"Remove it from --chat.args.{suggest(key, self._names - _RESERVED_ARGS)}"
                )


def _is_date_form(literal: str) -> bool:
    return "%" in literal and "\n" not in literal


def find_template(tokenizer: Any, settings: ChatSettings, tools: Sequence[Any] = ()) -> ChatTemplate | None:
    """The template in force, or None for raw text. `tools` are offered where a conversation has none of its own."""
    _refuse_reserved(settings.args, "--chat.args")
    if source := _source(tokenizer, settings.template):
        return ChatTemplate(tokenizer, source, settings, tools)
    if settings.args:
        raise RollwiseError(f"No chat template is in use to read {', '.join(settings.args)}. Remove --chat.args.")
    return None


def own_template(tokenizer: Any) -> ChatTemplate | None:
    """The model's own, in which raw prompts may be written. None if it is broken, which may be why it is not used."""
    with contextlib.suppress(RollwiseError):
        return find_template(tokenizer, ChatSettings())
    return None


def _refuse_reserved(args: Iterable[str], source: str) -> None:
    if reserved := sorted(_RESERVED_ARGS.intersection(args)):
        raise RollwiseError(f"rollwise sets '{reserved[0]}' itself. Remove it from {source}.")


def _source(tokenizer: Any, given: str | None) -> str | None:
    if given is None:
        return str(tokenizer.get_chat_template()) if tokenizer.chat_template else None
    if given.lower() == "none":
        return None
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(os.path.expanduser(given)).read_text(encoding="utf-8-sig")  # noqa: PTH111
    except (OSError, UnicodeError) as error:
        raise RollwiseError(f"--chat.template should be a Jinja file, Jinja text or none: {error}.") from error
