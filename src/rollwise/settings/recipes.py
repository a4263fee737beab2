"""YAML as people type it. A setting's own type decides what a bare word is, where YAML would guess.

YAML's guesses make 8 of `010`, 1.1 of the folder `1.10`, a date of `2024-03-04` and False of `no`.
"""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import yaml

from rollwise.errors import RollwiseError
from rollwise.settings import kinds
from rollwise.settings.backslashes import keep_latex
from rollwise.settings.keys import DEEPEST_SETTING, Keys, is_group, split, type_at
from rollwise.settings.marks import Text, marks_of

log = logging.getLogger(__name__)

_MOST_VALUES = 1_000_000  # aliases can make billions from a few lines
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_DOUBLE_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+', re.DOTALL)
_WHITESPACE_ESCAPE = re.compile(r"(?:[^\\]|\\[^tnr])*+\\[tnr]")
_COMMENT = re.compile(r"( +)(#[^\r\n\0]*)")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_QUOTE_IT = "Put the text in single quotes."


def read_yaml(
    source: bytes | str, name: str, settings: Any, is_literal: Callable[[dict[str, Any]], bool] | None = None
) -> Any:
    """The values in a document of this type of settings.

    One whose outline `is_literal` follows YAML's rules to the letter. The outline has its keys and its bare numbers.
    """
    try:
        loader = _Loader(source, name, typed=True)
        root = loader.get_single_node()
        if is_literal and isinstance(root, yaml.MappingNode) and is_literal(_outline(root, 2)):
            loader = _Loader(source, name, typed=False)
            root = loader.get_single_node()
        return None if root is None else _Reader(loader).value(root, _Place(settings))
    except RecursionError:
        raise _too_deep(name) from None
    except yaml.reader.ReaderError as error:
        raise RollwiseError(f"Cannot read {name}: {error.reason} at byte {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        marks = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
        found = "; ".join(f"{what}{_position(mark)}" for what, mark in marks if what)
        is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
        hint = "\nIndent with spaces, and put single quotes around text that holds ': ', braces or quotes."
        raise RollwiseError(f"Cannot read {name}: {found}.{hint if is_syntax else ''}") from None
    except ValueError as error:
        raise RollwiseError(f"Cannot read {name}: {error}") from error


def write_yaml(values: dict[str, Any]) -> str:
    """A document that `read_yaml` and plain YAML both read as these values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def bare_value(text: str) -> Any:
    """A word without quotes, where no setting gives it a type. Numbers are decimal; dates and times stay text."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        number = float(text)
        return int(number) if number.is_integer() and "." not in text else number
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    return yaml.safe_load(text) if tag.endswith((":null", ":bool", ":int", ":float")) and ":" not in text else text


class _Dumper(yaml.SafeDumper):
    # Control characters go by their codes, since `\b` and `\n` may be read as the start of a LaTeX command.
    ESCAPE_REPLACEMENTS = {'"': '"', "\\": "\\"}  # type: ignore[misc]  # noqa: RUF012

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if _FLOAT.fullmatch(text):  # to YAML, 1e6 and 089 are text as they stand
            style = "'"
        if "\x85" in text:  # in single quotes it would come back as a space
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Loader(yaml.SafeLoader):
    def __init__(self, source: bytes | str, name: str, typed: bool) -> None:
        super().__init__(source)
        self.name = name
        self.typed = typed

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        if self.typed and (quoted := _DOUBLE_QUOTED.match(self.buffer, self.pointer)):
            self.buffer: str = self.buffer[: quoted.start()] + keep_latex(quoted[0]) + self.buffer[quoted.end() :]
        token: yaml.ScalarToken = super().scan_flow_scalar(style)
        return token

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a repeated key, of which YAML would take the last without a word."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _fault(key, f"'{key.value}' is given twice.")
            seen.add(key.value)
        return node


@dataclass(frozen=True)
class _Place:
    """Where a value lies in a document, and what that says about it."""

    annotation: Any
    path: Keys = ()
    is_setting: bool = False
    is_text: bool = False
    is_prose: bool = False
    is_in_rows: bool = False

    def under(self, key: str) -> "_Place":
        if self.is_in_rows:
            return _Place(object, (*self.path, key), is_in_rows=True)
        keys = split(self.annotation, key)
        parent = type_at(self.annotation, keys[:-1])
        own = type_at(self.annotation, keys)
        if is_group(parent) and (field := parent.model_fields.get(keys[-1])):
            is_prose = Text.PROSE in marks_of(field, Text)
            return _Place(own, (*self.path, *keys), is_setting=True, is_text=_takes_text(own), is_prose=is_prose)
        names_data = is_group(own) or (parent is not Any and _takes_text(parent))  # a mixture's part, a held-out set
        return _Place(own, (*self.path, *keys), is_text=names_data)

    @property
    def kinds(self) -> set[Any]:
        return set(kinds(self.annotation)) if self.is_setting else set()

    @property
    def is_mapping(self) -> bool:
        return self.is_setting and (is_group(self.annotation) or dict in self.kinds)

    @property
    def takes_any_key(self) -> bool:
        return self.annotation in (Any, object) and not (self.is_text or self.is_in_rows)

    def __str__(self) -> str:
        return ".".join(self.path)


def _takes_text(annotation: Any) -> bool:
    own = set(kinds(annotation))
    return bool(own & {str, Any}) and not own & {dict, int, float, bool}


class _Reader:
    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        self._given: set[Keys] = set()
        self._count = 0

    def value(self, node: yaml.Node, place: _Place, depth: int = 0) -> Any:
        self._count += 1
        if max(depth, len(place.path)) > DEEPEST_SETTING:
            raise _too_deep(self._loader.name)
        if self._count > _MOST_VALUES:
            raise RollwiseError(f"{self._loader.name} holds more than {_MOST_VALUES:,} values. Use fewer aliases.")
        if isinstance(node, yaml.SequenceNode):
            items = replace(place, is_in_rows=True) if place.is_text else place
            return [self.value(item, items, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth)
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, place)

    def _mapping(self, node: yaml.MappingNode, place: _Place, depth: int) -> dict[Any, Any]:
        if place.is_text and str in place.kinds and node.flow_style and node.value:
            raise _fault(node, f"YAML reads the braces of '{place}' as a mapping. {_QUOTE_IT}")
        self._loader.flatten_mapping(node)  # resolves `<<: *anchor`
        if odd := [key for key, _ in node.value if not isinstance(key, yaml.ScalarNode)]:
            raise _fault(odd[0], f"a key should be a word. Is this text in braces? {_QUOTE_IT}")
        values = {}
        for key, item in {key.value: (key, item) for key, item in node.value}.values():
            inner = place.under(key.value)
            if inner.is_setting and not inner.is_mapping:
                self._note(inner, item)
            is_number = place.takes_any_key and not key.style and _PLAIN_INTEGER.fullmatch(key.value)
            if not self._is_empty_list(item, inner):
                values[int(key.value) if is_number else key.value] = self.value(item, inner, depth + 1)
        return values

    def _is_empty_list(self, node: yaml.Node, place: _Place) -> bool:
        """As is left when all its items are commented out. Like an empty section, it sets nothing."""
        own = place.kinds
        if node.value != "" or not node.tag.endswith(":null") or not own & {list, tuple} or NoneType in own:
            return False
        assert isinstance(node, yaml.ScalarNode)
        self._check_text(node, place)
        return True

    def _note(self, place: _Place, node: yaml.Node) -> None:
        """`lora.rank` and `lora: {rank}` are one setting, as are `max-tokens` and `max_tokens`."""
        if place.path in self._given:
            raise _fault(node, f"'{place}' is given twice.")
        self._given.add(place.path)

    def _scalar(self, node: yaml.ScalarNode, place: _Place) -> Any:
        is_null = node.tag.endswith(":null")
        if place.is_text and not (is_null and node.value):
            self._check_text(node, place)
        if is_null:
            return {} if place.is_mapping else None
        if node.style or _is_tagged(node):
            return self._loader.construct_object(node)
        if place.is_text or (node.tag.endswith(":str") and not self._loader.typed):
            return node.value
        value = bare_value(node.value)
        if place.is_in_rows and json.dumps(value) != node.value:
            return node.value  # such as the gold 007
        is_count = int in place.kinds
        return node.value if is_count and isinstance(value, float) else value  # to be judged as it is spelled

    def _check_text(self, node: yaml.ScalarNode, place: _Place) -> None:
        start: Any = node.start_mark
        mark: Any = node.end_mark
        has_escape = node.style == '"' and _WHITESPACE_ESCAPE.match(mark.buffer, start.pointer, mark.pointer)
        if self._loader.typed and has_escape and not place.is_prose:
            raise _fault(node, f"in double quotes, a backslash of '{place}' became a tab or a line break. {_QUOTE_IT}")
        if node.style or not (comment := _COMMENT.match(mark.buffer, mark.pointer)):
            return
        gap, rest = comment.groups()
        finding = f"YAML takes {rest!r:.40} for a comment, and leaves it out of '{place}'"
        advice = "If it belongs, put the text in single quotes; if not, put two spaces before a single #."
        if place.is_prose and (rest.startswith("##") or (gap == " " and re.match(r"#\S|.*\{\w+\}", rest))):
            raise _fault(node, f"{finding}. {advice}")
        if gap == " " and (place.is_prose or re.match(r"#\d", rest)):
            log.warning("%s: %s. %s", _line(node), finding, advice)


def _outline(node: yaml.Node, levels: int) -> Any:
    if isinstance(node, yaml.MappingNode) and levels:
        return {key.value: _outline(item, levels - 1) for key, item in node.value if isinstance(key, yaml.ScalarNode)}
    return int(node.value) if isinstance(node, yaml.ScalarNode) and _PLAIN_INTEGER.fullmatch(node.value) else None


def _is_tagged(node: yaml.Node) -> bool:
    mark: Any = node.start_mark
    return bool(mark.buffer.startswith("!", mark.pointer))


def _position(mark: Any) -> str:
    return f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""


def _line(node: yaml.Node) -> str:
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"


def _fault(node: yaml.Node, cause: str) -> RollwiseError:
    return RollwiseError(f"{_line(node)}: {cause}")


def _too_deep(name: str) -> RollwiseError:
    return RollwiseError(f"{name} is nested more than {DEEPEST_SETTING} levels deep, or holds itself.")
