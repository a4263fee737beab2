"""Tool calls as the model families spell them, each spelling a field of a transformers response template."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.data.problem import Message

_NAME = r"(?P<name>[\w.-]++)"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_BARE_KEY = re.compile(r'(?<=[{,])\s*+([^][{},:"]++):')
_DEEPSEEK = "<\uff5ctool▁{}\uff5c>"
_SEPARATORS = re.compile(r"[\s,;]*")
_UNREADABLE = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError)


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: dict[str, Any] | None
    """None where the model set out to call a tool, and what it wrote cannot be read."""


UNREADABLE = Call("unreadable", None)


def json_call(value: Any) -> Call:
    """From a record with a `name`, perhaps within a `function`, whose arguments may be JSON text."""
    function = value.get("function") or value if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("it has no name")
    given = (function.get(key) for key in ("arguments", "parameters", "input", "args"))
    arguments: Any = next((each for each in given if each not in (None, "")), {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not isinstance(arguments, Mapping):
        raise ValueError("its arguments are not an object")
    return Call(function["name"], dict(arguments))


def _json_calls(text: str) -> Iterator[Call]:
    """Objects one after the other, or in a list. Models break lines within strings, which strict JSON forbids."""
    end = 0
    while end < len(text):
        value, end = json.JSONDecoder(strict=False).raw_decode(text, end)
        yield from map(json_call, value if isinstance(value, list) else [value])
        separators = _SEPARATORS.match(text, end)
        end = separators.end() if separators else end


class _WithPythonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_JSON_CONSTANTS[node.id])


def _python_calls(text: str) -> Iterator[Call]:
    """Calls with literal keyword arguments, in a list or one to a line. Nothing is run."""
    for statement in ast.parse(text).body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        for node in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(node, ast.Call) or node.args:
                raise ValueError("it is not a call with keyword arguments")
            arguments = {str(k.arg): ast.literal_eval(_WithPythonConstants().visit(k.value)) for k in node.keywords}
            yield Call(ast.unparse(node.func).replace(" - ", "-"), arguments)


def _named_call(value: Any) -> list[Call]:
    return [json_call(value)]


def _gemma_call(value: Any) -> list[Call]:
    """Its arguments are JSON with bare keys, Python's `None`, and strings between marks."""
    pieces = value["function"]["arguments"].split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (_BARE_KEY.sub(r'"\1":', re.sub(r"\bNone\b(?!:)", "null", piece)) for piece in pieces[::2])
    return [json_call(value["function"] | {"arguments": "".join(pieces)})]


@dataclass(frozen=True, eq=False)
class Spelling:
    opening: str
    closing: str | None
    """Both are regular expressions. An opening has the group `name`, unless `read` finds that in the content."""
    read: Callable[[Any], Any] = _named_call
    content: str = "text"
    content_args: Mapping[str, Any] | None = None

    @functools.cached_property
    def opened(self) -> re.Pattern[str]:
        return re.compile(self.opening)

    @functools.cached_property
    def _template(self) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        calls: dict[str, Any] = {"open_pattern": self.opening, "repeats": True, "content": self.content}
        calls["content_args"] = dict(self.content_args or {})
        if self.closing:
            calls["close_pattern"] = self.closing
        if "name" in self.opened.groupindex:
            calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
        fields = {"tool_calls": calls, "content": {"content_args": {"strip": False}}}
        return load_response_template({"start_anchor": "\0", "fields": fields})

    def split(self, text: str, tools: Sequence[Any]) -> tuple[str, list[Call]]:
        """The prose and the calls. Calls open or end a turn: in the middle of prose, one is only quoted."""
        from transformers.utils.chat_parsing import ResponseParser

        parser = ResponseParser(self._template, prefix="", tools=list(tools))
        try:
            events = parser.feed(text) + parser.finalize()[1]
            regions = [(event["field"], event["value"]) for event in events if event["type"] == "region_close"]
            regions = [(field, value) for field, value in regions if field != "content" or value.strip()]
            prose = [index for index, (field, _) in enumerate(regions) if field == "content"]
            made = regions[: prose[0]] + regions[prose[-1] + 1 :] if prose else regions
            calls = [call for _, value in made for call in self.read(value)]
        except _UNREADABLE:
            return self._unreadable(text)
        passages = [regions[index][1] for index in prose]
        has_own_lines = all(passage.endswith("\n") for passage in passages[:-1])  # unlike a string in a program
        return ("".join(passages) if calls or has_own_lines else text), calls

    def _unreadable(self, text: str) -> tuple[str, list[Call]]:
        *_, last = self.opened.finditer(text)
        closed = self.closing and re.search(rf"(?:{self.closing})\s*\Z", text)
        opens_line = text[: last.start()].endswith("\n") and not re.search(self.closing or "(?!)", text)
        if last.start() and not closed and not opens_line and not text.rstrip().endswith(("}", "]")):
            return text, []
        return text[: last.start()], [UNREADABLE]


def json_between(opening: str, closing: str) -> Spelling:
    """JSON between the marks that one template writes around it."""
    return Spelling(rf"{re.escape(opening)}\s*(?=[\[{{])", re.escape(closing) or None, _json_calls)


def _tagged(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


SPELLINGS = (
    # Qwen 2.5 and 3, Hermes, SmolLM3
    json_between("<tool_call>", "</tool_call>"),
    # Qwen 3 Coder, Qwen 3.5, Nemotron
    Spelling(
        rf"(?:<tool_call>\s*)?<function={_NAME}>",
        r"</function>(?:\s*</tool_call>)?",
        **_tagged(r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"),
    ),
    # GLM
    Spelling(
        rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        **_tagged(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"),
    ),
    # Gemma 4
    Spelling(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", _gemma_call),
    # gpt-oss, which names the recipient before or after its channel
    Spelling(
        rf"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?{_NAME}"
        r"(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>",
        r"<\|call\|>",
    ),
    # Mistral, since and before Small 3.2
    Spelling(rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    json_between("[TOOL_CALLS]", ""),
    # Llama 3, which also calls without any mark
    json_between("<|python_tag|>", ""),
    # DeepSeek V3
    Spelling(
        f"(?:{_DEEPSEEK.format('calls▁begin')})?{_DEEPSEEK.format('call▁begin')}(?:function{_DEEPSEEK.format('sep')})?"
        rf"{_NAME}(?:{_DEEPSEEK.format('sep')}|\s*```json)",
        f"(?:```)?{_DEEPSEEK.format('call▁end')}(?:{_DEEPSEEK.format('calls▁end')})?",
    ),
    # OLMo 3
    Spelling(r"<function_calls>(?=\s*\[?[\w.-]+\()", "</function_calls>", _python_calls),
    # LFM2
    Spelling(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls),
)

CALL_MARKS = frozenset(
    [
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
        "</function>",
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "[TOOL_CALLS]",
        "[CALL_ID]",
        "[ARGS]",
        "<function_calls>",
        "</function_calls>",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
    ]
)
"""Those that belong to a call itself, unlike the token that ends its turn."""


def bare_calls(text: str) -> list[Call]:
    """Llama's have no marks, and small models leave theirs out. So the whole turn must be the JSON of calls."""
    text = text.strip()
    if not re.match(r'\[?\{\s*"', text) or not re.search(r'"(?:arguments|parameters)"\s*:', text):
        return []
    try:
        return list(_json_calls(text))
    except _UNREADABLE:
        return []


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost ones that are whole and not empty, wherever they stand."""
    end = 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder(strict=False).raw_decode(text, opening.start())
                yield value


def in_tags(calls: Sequence[Call]) -> str:
    """As SmolLM3 writes them."""
    spelled = (json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in spelled)


def in_python(calls: Sequence[Call]) -> str:
    """As LFM2 writes them."""
    listed = (", ".join(f"{key}={value!r}" for key, value in (call.arguments or {}).items()) for call in calls)
    spelled = (f"{call.name}({arguments})" for call, arguments in zip(calls, listed, strict=True))
    return f"<|tool_call_start|>[{', '.join(spelled)}]<|tool_call_end|>"


def calls_of(message: Message) -> list[Call]:
    return [json_call(call) for call in message.get("tool_calls") or ()]


def as_message(calls: Sequence[Call], content: str = "") -> Message:
    listed = [
        {"id": call_id(index), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def as_results(names: Sequence[str], results: Sequence[str]) -> list[Message]:
    return [
        {"role": "tool", "tool_call_id": call_id(index), "name": name, "content": result}
        for index, (name, result) in enumerate(zip(names, results, strict=True))
    ]


def call_id(index: int) -> str:
    return f"{index:09}"  # Mistral's template insists on nine characters
