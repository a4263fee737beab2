"""From a row to a problem: which columns hold the prompt, the options and the gold."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rollwise.data.answers import GoldLayout, answer_columns, row_golds
from rollwise.data.choices import Choices, choice_columns, read_choices
from rollwise.data.columns import (
    PROMPT_TIERS,
    Keys,
    Row,
    columns_named,
    fold,
    is_blank,
    pick,
    present_tiers,
    quoted_names,
    require_column,
)
from rollwise.data.conversations import ConversationColumns, conversation_columns, read_messages, with_columns
from rollwise.data.messages import content_parts, is_picture, prompt_text
from rollwise.data.problem import Message, Problem
from rollwise.data.settings import DataSettings
from rollwise.data.spelled import unpack
from rollwise.data.template import fill_template, template_fields
from rollwise.errors import RollwiseError

_CONTEXTS = ("body", "context", "passage")


@dataclass(frozen=True, slots=True)
class Layout(GoldLayout):
    prompts: Sequence[Keys] = ()
    """Columns that may hold the prompt; where several do, they must agree."""
    choices: Sequence[str] = ()
    context: str | None = None
    """A column without which the prompt would be incomplete, if it holds text."""
    transcript: bool = False
    """Whether the prompt column holds whole conversations, the reply included."""
    template: str | None = None
    fields: Mapping[str, Keys] = field(default_factory=dict)
    """The template's columns."""
    conversation: ConversationColumns = field(default_factory=ConversationColumns)
    hidden_choices: Sequence[str] = ()
    """Columns of options that the prompt does not get. The gold names one of them only if `gold_is` says so."""

    @property
    def shown_answer(self) -> str | None:
        """The gold's column, if the prompt is made of it too."""
        golds = self.answers[0] if self.answers else ()
        return next((".".join(keys) for keys in golds if keys in (*self.prompts, *self.fields.values())), None)


def find_layout(columns: Sequence[str], settings: DataSettings) -> Layout:
    layout = _columns(columns, settings)
    hidden = () if layout.choices else choice_columns(columns)
    layout = replace(layout, hidden_choices=hidden, gold_is=settings.gold_is, gold_lists=bool(settings.gold_lists))
    golds = layout.answers[0] if layout.answers else ()
    used = {keys[0] for keys in (*layout.prompts, *layout.fields.values(), *golds)}
    return replace(
        layout, conversation=conversation_columns([column for column in columns if column not in used], settings)
    )


def _columns(columns: Sequence[str], settings: DataSettings) -> Layout:
    answers = answer_columns(columns, settings)
    choices = choice_columns(columns)
    if settings.template:
        names = template_fields(settings.template)
        fields = {name: require_column(name, columns, "--dataset.template") for name in names}
        if not fields:
            raise RollwiseError(f"--dataset.template names no column. Put one of {quoted_names(columns)} in braces.")
        shown = len(choices) == 1 and (choices[0],) in fields.values()
        return Layout(answers=answers, choices=choices if shown else (), template=settings.template, fields=fields)
    if settings.prompt:
        prompts = [require_column(settings.prompt, columns, "--dataset.prompt")]
    elif not (prompts := _prompt_columns(columns, answers)):
        raise RollwiseError(
            f"no column is named like a prompt; there are {quoted_names(columns)}. "
            "Name one with --dataset.prompt, or combine several with --dataset.template '{a} {b}'."
        )
    name = fold(prompts[0][-1])
    if name == "prompt" or name in PROMPT_TIERS[-1]:  # a finished prompt, to which nothing is added
        return Layout(prompts, answers=answers, transcript=name != "prompt")
    contexts = [] if settings.prompt else columns_named(_CONTEXTS, columns)
    return Layout(prompts, choices, contexts[0] if contexts else None, answers=answers)


def _prompt_columns(columns: Sequence[str], answers: Sequence[Sequence[Keys]]) -> list[Keys]:
    """A column that is named as the gold is the prompt only if nothing else can be."""
    others = [column for column in columns if not any((column,) in tier for tier in answers)]
    return next(iter(present_tiers(PROMPT_TIERS, others) or present_tiers(PROMPT_TIERS, columns)), [])


def read_problem(row: Row, layout: Layout, where: str, from_arrow: bool = False) -> Problem:
    choices = read_choices(row, layout.choices) if layout.choices else None
    pieces = _fill(row, layout, choices) if layout.template else ()
    prompt = "".join(pieces) if pieces else _prompt(row, layout, choices, from_arrow)
    if layout.hidden_choices and layout.gold_is:
        choices = read_choices(row, layout.hidden_choices)
    golds = row_golds(row, layout, choices)
    columns = {name: value for name, value in row.items() if name != "prompt"}
    answer = golds[0] if golds else None
    problem = Problem(prompt, answer, columns, where, golds[1:], pieces=pieces, from_arrow=from_arrow)
    return with_columns(problem, layout.conversation)


def _prompt(row: Row, layout: Layout, choices: Choices | None, from_arrow: bool) -> str | list[Message]:
    found = [(keys, value) for keys in layout.prompts if not is_blank(value := pick(row, keys))]
    if not found:
        raise RollwiseError(f"the prompt ('{'.'.join(layout.prompts[0])}') is empty. Fill or remove the row.")
    (keys, value), *others = found
    if [fold(each[-1]) for each, _ in found] == ["instruction", "input"]:  # Alpaca
        text = str(others.pop()[1])
        value = str(value) if text.split() == str(value).split() else f"{value}\n\n{text}"
    for other, other_value in others:
        if str(other_value).split() != str(value).split():
            raise _ambiguous_prompt(*sorted([keys[0], other[0]], key=lambda name: fold(name) == "query"))
    prompt = read_messages(unpack(value) if layout.transcript else value, layout.conversation.ignored, from_arrow)
    if not isinstance(prompt, str):
        if layout.transcript and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            prompt.pop()
        if not prompt_text(prompt).strip() and not any(is_picture(p) for m in prompt for p in content_parts(m)):
            raise RollwiseError(f"the messages of '{'.'.join(keys)}' are all empty. Fill or remove the row.")
        return prompt
    context = row[layout.context] if layout.context else None
    if layout.context and isinstance(context, str) and context.strip() not in prompt:
        if fold(layout.context) != "body":  # SVAMP's is always half the problem; others may be evidence
            raise _ambiguous_prompt(layout.context, keys[0])
        prompt = f"{context.strip()} {prompt}"
    return f"{prompt.rstrip()}\n\n{choices.lines()}" if choices else prompt


def _fill(row: Row, layout: Layout, choices: Choices | None) -> tuple[str, ...]:
    values = {}
    for name, keys in layout.fields.items():
        value = choices.lines() if choices and keys[0] in layout.choices else pick(row, keys)
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            raise RollwiseError(f"'{name}' holds messages or records, which a template cannot show.")
        values[name] = "" if is_blank(value) else str(value)
    if not any(values.values()):
        raise RollwiseError(f"the prompt ({quoted_names(list(values))}) is empty. Fill or remove the row.")
    return fill_template(layout.template or "", values)


def _ambiguous_prompt(first: str, second: str) -> RollwiseError:
    # Beside a question, a query is most often the gold of text-to-SQL.
    if fold(second) == "query" and fold(first) not in _CONTEXTS:
        return RollwiseError(
            f"'{first}' and '{second}' could each be the prompt. If '{second}' is the answer, give "
            f"--dataset.prompt {shlex.quote(first)} --dataset.answer {shlex.quote(second)}. "
            "Otherwise choose one with --dataset.prompt, or combine them with --dataset.template."
        )
    return RollwiseError(
        f"'{first}' and '{second}' could each belong in the prompt. Choose one with --dataset.prompt, "
        f"or take both with --dataset.template '{{{first}}}\\n\\n{{{second}}}'."
    )
