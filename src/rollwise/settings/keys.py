"""Which keys are settings, and which are the user's own.

A setting may be spelled `a.b-c` or `{"a": {"b_c": ...}}`. The keys inside its value, such as the names of held-out
sets or the arguments of a chat template, stay as they were given.
"""

import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from pydantic import BaseModel

from rollwise.errors import RollwiseError

DEEPEST_SETTING = 50

Keys = tuple[Any, ...]


def is_group(annotation: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def type_at(annotation: Any, keys: Keys) -> Any:
    """The type of what lies under these keys. It is `object` where no setting says."""
    for key in keys:
        if is_group(annotation) and key in annotation.model_fields:
            annotation = annotation.model_fields[key].annotation
        elif typing.get_origin(annotation) is dict:
            annotation = typing.get_args(annotation)[1]
        else:
            annotation = object
    return annotation


def split(annotation: Any, key: Any) -> Keys:
    """The nested keys that one key stands for, in a mapping of this type."""
    if not is_group(annotation):
        return (key,)
    name, _, rest = str(key).partition(".")
    name = name.replace("-", "_")
    return (name, *_split_rest(type_at(annotation, (name,)), rest)) if rest else (name,)


def _split_rest(annotation: Any, rest: str) -> Keys:
    """What follows a setting's name in a dotted key."""
    if is_group(annotation):
        return split(annotation, rest)
    words = rest.split(".")
    item = type_at(annotation, (rest,))
    if item is Any:
        return tuple(words)
    if is_group(item):  # in `mixture.math_v1.5.weight`, the part's name ends where one of its settings begins
        for end in range(1, len(words)):
            if words[end].replace("-", "_") in item.model_fields:
                return (".".join(words[:end]), *split(item, ".".join(words[end:])))
    return (rest,)


def nested(settings: type[BaseModel], *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Layers of these settings, merged in depth. The later ones win."""
    return _merged(settings, layers, 0)


def _merged(annotation: Any, layers: Iterable[Mapping[Any, Any]], depth: int) -> dict[Any, Any]:
    if depth > DEEPEST_SETTING:
        raise RollwiseError(f"The settings are nested more than {DEEPEST_SETTING} levels deep, or hold themselves.")
    merged: dict[Any, Any] = {}
    for layer in layers:
        for given, value in layer.items():
            key, *inner = split(annotation, given)
            for name in reversed(inner):
                value = {name: value}
            if type(value) is dict:  # a DatasetDict is a value
                earlier = merged[key] if type(merged.get(key)) is dict else {}
                value = _merged(type_at(annotation, (key,)), [earlier, value], depth + 1)
            merged[key] = value
    return merged


def dotted(settings: type[BaseModel], *layers: Mapping[str, Any]) -> dict[str, Any]:
    """The same, with an entry for each setting."""
    flat: dict[str, Any] = {}
    for name, value in nested(settings, *layers).items():
        group = type_at(settings, (name,))
        if is_group(group) and type(value) is dict:
            flat |= {f"{name}.{key}": item for key, item in dotted(group, value).items()}
        else:
            flat[name] = value
    return flat
