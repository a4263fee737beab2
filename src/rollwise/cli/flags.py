"""A setting's flag, whose shape follows from its type.

Values stay text here. They are validated later, together with the recipe's.
"""

import inspect
import re
from typing import Any

import click
from pydantic.fields import FieldInfo

from rollwise.errors import RollwiseError
from rollwise.settings import Settings, kinds
from rollwise.settings.keys import is_group, type_at
from rollwise.settings.marks import Help, Text, marks_of
from rollwise.settings.recipes import bare_value, read_yaml

_KEY = re.compile(r"\w[\w.+-]*")


class Flag(click.Option):
    def __init__(self, key: str, field: FieldInfo, is_common: bool) -> None:
        self.key = key
        self.field = field
        self.group, _, name = key.rpartition(".")
        self.kinds = list(kinds(field.annotation))
        choices = "|".join(kind for kind in self.kinds if isinstance(kind, str))
        shape: dict[str, Any]
        if bool in self.kinds and not self.group:  # `--resume` takes no value, or it would swallow a recipe
            shape = {"is_flag": True}
        elif bool in self.kinds:
            shape = {"is_flag": False, "flag_value": "true", "metavar": "[BOOL]"}
        elif dict in self.kinds:
            shape = {"multiple": True, "metavar": "KEY=VALUE"}
        else:
            shape = {"multiple": list in self.kinds or tuple in self.kinds, "metavar": choices or name.upper()}
        names = ["--" + key.replace("_", "-"), "setting_" + key.replace(".", "__")]
        super().__init__(names, help=_help(field), hidden=bool(self.group) and not is_common, **shape)

    def help_row(self) -> tuple[str, str]:
        """click gives none for a hidden flag."""
        return f"{self.opts[0]} {self.metavar}", self.help or ""

    def read(self, typed: Any) -> Any:
        """The setting's value, from the text of each time that the flag was given. `null` unsets it."""
        if typed in ("null", ("null",)):
            return None
        if not self.multiple:
            return typed
        if dict in self.kinds:
            return {name: item for text in typed for name, item in self._mapping(text).items()}
        if Text.PROSE in marks_of(self.field, Text) or self.key == "reward":  # an item may hold a comma
            return list(typed)
        return [item for text in typed for item in comma_separated(text)]

    def _mapping(self, text: str) -> dict[str, Any]:
        """Errors name the flag and not its text, which may hold a key."""
        flag = f"--{self.key}"
        key, _, value = text.partition("=")
        item = type_at(self.field.annotation, (key,))
        if not (_KEY.fullmatch(key) and value):
            parsed = read_yaml(text, flag, self.field.annotation)
        elif value.startswith(("[", "{", "'", '"')):
            parsed = {key: read_yaml(value, f"{flag} {key}", item)}
        else:
            parsed = {key: value if is_group(item) else bare_value(value)}  # a mixture's part may be only its data
        if not isinstance(parsed, dict):
            raise RollwiseError(f"{flag} takes KEY=VALUE or a JSON object.")
        return parsed


def flags_of(settings: type[Settings]) -> list[Flag]:
    """In the order of help: the class's own settings, such as `model` and `data`, then inherited ones, then groups."""
    common = settings.keys_with(Help.COMMON)
    own = inspect.get_annotations(settings)
    flags = [Flag(key, field, key in common) for key, field in settings.leaves()]
    return sorted(flags, key=lambda flag: (bool(flag.group), flag.key not in own))


def comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.strip("[]").split(",") if item.strip()]


def _help(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    if default is not False and default not in (None, "", {}):
        text += f" [{default}]"
    return text
