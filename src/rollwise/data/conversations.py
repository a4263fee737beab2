"""The columns beside a prompt that belong to its conversation: a system prompt, earlier turns and tools."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollwise.data.columns import as_list, fold, is_blank
from rollwise.data.messages import prompt_text
from rollwise.data.problem import Message, Problem
from rollwise.data.settings import ANY_UNKNOWN, DataSettings
from rollwise.data.spelled import unpack
from rollwise.data.transcripts import read_prompt
from rollwise.errors import RollwiseError

_NAMES = {
    "system": ("system", "systemprompt", "systemmessage", "systeminstruction"),
    "history": ("history", "chathistory", "conversationhistory"),
    "tools": ("tools", "functions", "function", "availabletools"),
    "args": ("chattemplatekwargs",),
}


@dataclass(frozen=True, slots=True)
class ConversationColumns:
    system: Sequence[str] = ()
    history: Sequence[str] = ()
    tools: Sequence[str] = ()
    args: Sequence[str] = ()
    ignored: Collection[str] = ()
    is_prompt_named: bool = False
    """Whether the user has said which columns the prompt's text is made of."""


def conversation_columns(columns: Sequence[str], settings: DataSettings) -> ConversationColumns:
    read = [column for column in columns if not settings.ignores(column)]
    found = {kind: [column for column in read if fold(column) in names] for kind, names in _NAMES.items()}
    is_named = bool(settings.prompt or settings.template)
    return ConversationColumns(**found, ignored=settings.ignore, is_prompt_named=is_named)


def read_messages(cell: Any, ignored: Collection[str], from_arrow: bool) -> str | list[Message]:
    """Arrow gives each call the arguments of all other calls, as nulls. Arguments in JSON text keep theirs."""
    return read_prompt(_without_nulls(cell) if from_arrow else cell, ignored)


def with_columns(problem: Problem, columns: ConversationColumns) -> Problem:
    """The problem with what these of its columns add to its conversation."""
    readers = (
        (columns.tools, _with_tools),
        (columns.args, _with_args),
        (columns.history, _with_history),
        (columns.system, _with_system),
    )
    for names, read in readers:
        for name in names:
            try:
                if not is_blank(cell := as_list(problem.columns[name])):
                    problem = read(problem, name, cell, columns)
            except _NotUnderstood:
                if ANY_UNKNOWN not in columns.ignored:
                    raise
    if _system_lists_tools(problem):
        problem = replace(problem, tools=())
    if problem.tools and not isinstance(problem.prompt, str):
        problem = replace(problem, prompt=declared_only(problem.prompt, problem.tools))
    return problem


def _system_lists_tools(problem: Problem) -> bool:
    """As in Hermes's data, which has the same schemas in a column too."""
    if not problem.tools or (first := problem.conversation.messages[0])["role"] != "system":
        return False
    system = prompt_text([first]).replace("'", '"')
    return '"parameters"' in system and all(f'"{tool["function"]["name"]}"' in system for tool in problem.tools)


def declared_only(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Without null arguments that their tool does not have: Arrow's filler, in data that was saved as JSON since."""
    declared = {tool["function"]["name"]: _parameters(tool["function"]) for tool in tools}

    def cleaned(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        own = declared.get(function["name"]) or function["arguments"]
        arguments = {key: value for key, value in function["arguments"].items() if value is not None or key in own}
        return call | {"function": function | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(cleaned, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _parameters(function: Mapping[str, Any]) -> Any:
    parameters = function.get("parameters")
    return parameters.get("properties") if isinstance(parameters, Mapping) else None


def _without_nulls(value: Any, kept: Collection[str] = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value := as_list(value), list) else value


class _NotUnderstood(RollwiseError):
    def __init__(self, name: str, expected: str, cell: Any) -> None:
        super().__init__(
            f"'{name}' should be {expected}, not {cell!r:.60}. If it is no part of the conversation, give "
            f"--dataset.ignore {name}."
        )


def _tools(name: str, cell: Any, from_arrow: bool) -> list[dict[str, Any]]:
    """In OpenAI's form, from that or from BFCL's, ShareGPT's or Anthropic's."""
    cell = _without_nulls(cell) if from_arrow else cell
    listed = unpack(cell.strip()) if isinstance(cell, str) else cell
    records = [unpack(each) for each in (listed if isinstance(listed, list) else [listed])]
    functions = [each.get("function") or each if isinstance(each, Mapping) else None for each in records]
    if not all(isinstance(each, Mapping) and isinstance(each.get("name"), str) for each in functions):
        if fold(name).startswith("function") and not any(functions):  # it may be a formula, or code
            return []
        raise _NotUnderstood(name, "a list of tools' schemas, each with a name", cell)
    return [{"type": "function", "function": _function(each)} for each in functions if each]


def _function(given: Mapping[str, Any]) -> dict[str, Any]:
    """A schema has no use for null but as a value, so others are Arrow's filler."""
    function = {"parameters" if key == "input_schema" else key: value for key, value in given.items() if key != "type"}
    if "parameters" in function:
        function["parameters"] = unpack(function["parameters"])
    return dict(_without_nulls(function, kept=("default", "const")))


def _with_tools(problem: Problem, name: str, cell: Any, columns: ConversationColumns) -> Problem:
    more = [tool for tool in _tools(name, cell, problem.from_arrow) if tool not in problem.tools]
    return replace(problem, tools=(*problem.tools, *more))


def _with_args(problem: Problem, name: str, cell: Any, columns: ConversationColumns) -> Problem:
    if not isinstance(given := unpack(cell), Mapping):
        raise _NotUnderstood(name, "a record of arguments for the chat template", cell)
    args = dict(_without_nulls(given))
    tools = args.pop("tools", [])
    return _with_tools(replace(problem, template_args=args), name, tools, columns)


def _with_history(problem: Problem, name: str, cell: Any, columns: ConversationColumns) -> Problem:
    """Alpaca's pairs of a question and its answer, or messages."""
    if isinstance(cell := unpack(cell), str) and columns.is_prompt_named:
        return problem
    turns = [as_list(turn) for turn in cell] if isinstance(cell, list) else [cell]
    history: Any
    if all(isinstance(turn, list) and len(turn) == 2 and all(isinstance(t, str) for t in turn) for turn in turns):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    elif all(isinstance(turn, Mapping) for turn in turns):
        history = read_messages(turns, columns.ignored, problem.from_arrow)
    else:
        raise _NotUnderstood(name, "pairs of a question and its answer, or messages", cell)
    return replace(problem, preamble=(*problem.preamble, *history))


def _with_system(problem: Problem, name: str, system: Any, columns: ConversationColumns) -> Problem:
    if not isinstance(system, str):
        raise _NotUnderstood(name, "the text of a system prompt", system)
    first = problem.conversation.messages[0]
    if first["role"] == "system":
        if system.strip() not in prompt_text([first]):
            raise _NotUnderstood(name, "the system prompt that the messages have", system)
        return problem
    is_in_text = isinstance(problem.prompt, str) and len(system.split()) > 3 and system.strip() in problem.prompt
    if is_in_text:
        return problem
    return replace(problem, preamble=({"role": "system", "content": system}, *problem.preamble))
