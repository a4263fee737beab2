"""Command-line flags, derived from settings: one flag for each dotted key.

Values stay text here. They are validated later, together with the recipe's.
"""

import argparse
import functools
import re
from typing import Any

from pydantic.fields import FieldInfo

from rollwise.errors import RollwiseError
from rollwise.settings import Settings, kinds
from rollwise.settings.keys import is_group, type_at
from rollwise.settings.recipes import bare_value, read_yaml

_PREFIX = "setting:"  # tells settings from a command's other arguments
_KEY = re.compile(r"\w[\w.+-]*")


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    parser.set_defaults(settings=settings)
    groups: dict[str, Any] = {"": parser}
    for key, field in settings.leaves():
        section = key.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        flag = "--" + key.replace("_", "-")
        options = _options(key, field)
        groups[section].add_argument(flag, dest=_PREFIX + key, default=argparse.SUPPRESS, help=_help(field), **options)


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags, under their dotted keys. `null` unsets one."""
    values = {key.removeprefix(_PREFIX): value for key, value in vars(args).items() if key.startswith(_PREFIX)}
    for key, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            values[key] = {name: item for mapping in value for name, item in mapping.items()}
        elif value in ("null", ["null"]):
            values[key] = None
    return values


def _options(key: str, field: FieldInfo) -> dict[str, Any]:
    """The arguments of `add_argument` that depend on a setting's type."""
    section, _, name = key.rpartition(".")
    types = list(kinds(field.annotation))
    if bool in types:  # `--resume` takes no value, or it would swallow a recipe that follows it
        return {"nargs": "?", "const": True, "metavar": "BOOL"} if section else {"action": "store_true"}
    if dict in types:
        return {"action": "append", "type": functools.partial(_mapping, key, field.annotation), "metavar": "KEY=VALUE"}
    metavar = "|".join(choice for choice in types if isinstance(choice, str)) or name.upper()
    if list not in types and tuple not in types:
        return {"metavar": metavar}
    if (str in types and not section) or key.endswith(("stop_tokens", ".stop")):  # an item may hold a comma
        return {"action": "append", "metavar": metavar}
    return {"action": "extend", "type": comma_separated, "metavar": metavar}


def _help(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    if default is not False and default not in (None, "", {}):
        text += f" [{default}]"
    return text.replace("%", "%%")


def comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.strip("[]").split(",") if item.strip()]


def _mapping(setting: str, annotation: Any, text: str) -> dict[str, Any]:
    """Errors name the flag and not its text, which may hold a key."""
    flag = f"--{setting}"
    key, _, value = text.partition("=")
    item = type_at(annotation, (key,))
    if not (_KEY.fullmatch(key) and value):
        parsed = read_yaml(text, flag, annotation)
    elif value.startswith(("[", "{", "'", '"')):
        parsed = {key: read_yaml(value, f"{flag} {key}", item)}
    else:
        parsed = {key: value if is_group(item) else bare_value(value)}  # a mixture's part may be only its data
    if not isinstance(parsed, dict):
        raise RollwiseError(f"{flag} takes KEY=VALUE or a JSON object.")
    return parsed
