"""What a field says of its setting, as in `Annotated[int, OnResume.FREE]`. A group's mark holds for its settings.

`limits.Limit` and `secrets.MayHoldSecret` are marks too. `Settings.marked` finds them.
"""

import enum
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic.fields import FieldInfo

Mark = TypeVar("Mark")


class Names(enum.Enum):
    """The types `Place`, `Data` and `Function` have these. A run stores such a setting with an absolute path."""

    PLACE = "a file, a folder or a name on the Hub"
    FUNCTION = "a built-in, FILE.py:FUNCTION or the function itself"


class Text(enum.Enum):
    PROSE = "a model reads or writes it, so a comma, a # or a line break may be part of it"


class Help(enum.Enum):
    """`--help` shows the settings that are in no group, and these. The others are shown with their group."""

    COMMON = "most people need it"


class ReadBy(enum.Enum):
    LEARNER = "it has no effect on a command that only samples"
    ROLLOUT = "it has no effect on a command that only grades a file of responses"


class Describes(enum.Enum):
    MACHINE = "it says where and with what a run ran, and not what it learned, so a model card leaves it out"


class OnResume(enum.Enum):
    """Whether a resumed run may have another value. Without this mark it may not."""

    UNCOMPARED = "it may, and two runs that differ only in it count as the same"
    FREE = "it may"
    NOTED = "it may, and says so"


@dataclass(frozen=True)
class ByContent:
    """A place that may move, since runs are compared by a fingerprint of what it holds."""

    holds: str


class Decides(enum.Enum):
    SPLIT = "which problems eval.holdout sets aside"
    ACCURACY = "how the held-out problems are answered and judged"


class Condition:
    """That another setting has one of these values; without any, that it is set."""

    def __init__(self, key: str, *values: str) -> None:
        self.key = key
        self.values = values

    def holds(self, settings: Mapping[str, Any]) -> bool:
        return settings[self.key] in self.values if self.values else bool(settings[self.key])


class Needs(Condition):
    """The marked setting has no effect unless this holds."""


class IdleWith(Condition):
    """The marked setting has no effect if this holds."""


def marks_of(field: FieldInfo, kind: type[Mark]) -> list[Mark]:
    return [mark for mark in (*field.metadata, *_metadata(field.annotation)) if isinstance(mark, kind)]


def _metadata(annotation: Any) -> Iterator[Any]:
    yield from getattr(annotation, "__metadata__", ())
    if typing.get_origin(annotation) is not Callable:
        for argument in typing.get_args(annotation):
            yield from _metadata(argument)
