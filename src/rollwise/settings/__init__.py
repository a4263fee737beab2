"""The base of all settings, and their validation in words.

Each package keeps its settings in a `settings.py` that imports nothing heavy, so that `--help` and a
refused configuration answer at once.
"""

import functools
import os
import re
import reprlib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from rollwise.errors import RollwiseError, suggest
from rollwise.settings.keys import nested
from rollwise.settings.marks import Mark, Names, marks_of
from rollwise.settings.secrets import MayHoldSecret, with_addresses_hidden, without_secrets

NO_ADDRESS = "rollwise fetches nothing from an address. Download it and give its path, or give a Hub name."

_FROM_TRL = {
    "beta": "loss.kl",
    "chat_template_kwargs": "chat.args",
    "epsilon": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "gradient_checkpointing": "engine.checkpointing",
    "learning_rate": "lr",
    "lr_scheduler_type": "optim.schedule",
    "max_completion_length": "max_tokens",
    "max_steps": "steps",
    "num_generations": "samples",
    "num_iterations": "optim.passes",
    "num_train_epochs": "stop.epochs",
    "output_dir": "out",
    "report_to": "log.to",
    "reward_funcs": "reward",
    "reward_weights": "rewards.weights",
    "save_steps": "checkpoint_every",
    "train_dataset": "data",
}

# These mean something only together with others, so that any one guess would be wrong.
_ONLY_IN_TRL = {
    "args",
    "generation_batch_size",
    "gradient_accumulation_steps",
    "importance_sampling_level",
    "loss_type",
    "per_device_train_batch_size",
    "scale_rewards",
    "steps_per_generation",
}

_SCIENTIFIC = re.compile(r"[-+]?\d{1,30}(?:\.\d{0,30})?[eE][-+]?\d{1,2}")
_ADDRESS = re.compile(r"(?:https?|s3|gs|hf|ftp):/|[a-z0-9]+://", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def kinds(annotation: Any) -> Iterator[Any]:
    """The types in an annotation, and the values of its literals."""
    origin = typing.get_origin(annotation)
    yield origin or annotation
    arguments = typing.get_args(annotation)
    if origin is not Callable:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from kinds(argument)


def _count(value: Any) -> Any:
    """A whole number as people type it, such as `1e6`."""
    if isinstance(value, list | tuple):
        return [_count(item) for item in value]
    if isinstance(value, str) and _THOUSANDS.fullmatch(value):
        raise ValueError(f"the point in {value} may separate thousands or decimals. Write the number without it.")
    if isinstance(value, str) and _SCIENTIFIC.fullmatch(value) and (number := Decimal(value)) == int(number):
        return int(number)
    return value


def is_address(value: Any) -> bool:
    """`pathlib` leaves one of the two slashes."""
    return isinstance(value, str | os.PathLike) and bool(_ADDRESS.match(str(value)))


def _place(value: Any) -> Any:
    if is_address(value):  # which is not repeated, since it may hold a key
        raise ValueError(NO_ADDRESS)
    if hasattr(value, "save_pretrained"):
        raise ValueError("give a Hub name or a folder, not a loaded model. Save it with save_pretrained first.")
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _data(value: Any) -> Any:
    if not isinstance(value, Iterable | os.PathLike):
        raise ValueError("give a file, a Hub data set, a datasets.Dataset or a list of dicts.")
    if type(value) is dict:  # several, under names
        return {name: _source(each) for name, each in value.items()}
    return _source(value)


def _source(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and is_address(value[0]):
        raise ValueError(NO_ADDRESS)
    return list(value) if isinstance(value, Iterator) else _place(value)


def listed(value: Any) -> Any:
    return [_place(item) for item in (value if isinstance(value, list | tuple) else [value])]


Place = Annotated[str, pydantic.BeforeValidator(_place), pydantic.Field(min_length=1), Names.PLACE]
Data = Annotated[Any, pydantic.PlainValidator(_data), Names.PLACE]
Function = Annotated[str | Callable[..., Any], Names.FUNCTION]
Functions = Annotated[list[Function], pydantic.BeforeValidator(listed)]


class Settings(pydantic.BaseModel):
    """A frozen group of settings. A field's docstring is its help text."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        own = set(kinds(cls.model_fields[info.field_name or ""].annotation))
        if own & {str, bool} or not own & {int, float}:
            return value
        if value is True:  # `holdout: yes` would hold out one problem
            raise ValueError("give a number, not yes or true.")
        return value if float in own else _count(value)

    @classmethod
    def read(cls, *layers: Mapping[str, Any]) -> Self:
        """Validate layers of nested or dotted keys, of which the later ones win."""
        return cls.checked(nested(cls, *layers))

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise RollwiseError("\n".join(dict.fromkeys(map(cls._explain, error.errors())))) from None

    @classmethod
    def part_of(cls, whole: "Settings") -> Self:
        """Its own fields of a larger configuration that was validated already."""
        return typing.cast(Self, cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields}))

    @classmethod
    def leaves(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Every setting under its dotted key."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                yield from field.annotation.leaves(f"{prefix}{name}.")
            else:
                yield prefix + name, field

    @classmethod
    def marks(cls, kind: type[Mark]) -> Iterator[tuple[str, Mark]]:
        """Each mark of this kind, with its setting's dotted key. A group's marks come before those of its fields."""
        for name, field in cls.model_fields.items():
            own = marks_of(field, kind)
            group = field.annotation
            if isinstance(group, type) and issubclass(group, Settings):
                yield from ((f"{name}.{key}", mark) for mark in own for key, _ in group.leaves())
                yield from ((f"{name}.{key}", mark) for key, mark in group.marks(kind))
            else:
                yield from ((name, mark) for mark in own)

    @classmethod
    def marked(cls, kind: type[Mark]) -> dict[str, Mark]:
        """One mark for each setting that has any. A field's own goes over its group's."""
        return dict(_marks(cls, kind))  # type: ignore[arg-type]

    @classmethod
    def keys_with(cls, mark: object) -> set[str]:
        return {key for key, own in cls.marked(type(mark)).items() if own is mark}

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        """Test runners and error trackers print local variables."""
        return without_secrets(type(self), dict(self)).items()

    def values(self) -> dict[str, Any]:
        """Every setting's value under its dotted key."""
        return {key: functools.reduce(getattr, key.split("."), self) for key, _ in self.leaves()}

    @classmethod
    def unknown(cls, key: str) -> str:
        """The message for a key that is no setting."""
        if key in _ONLY_IN_TRL:
            return f"Unknown setting '{key}'. It is TRL's: rollwise.Trainer.from_trl translates a whole GRPOConfig."
        keys = [known for known, _ in cls.leaves()]
        namesakes = [known for known in keys if known == _FROM_TRL.get(key)]
        namesakes += [known for known in keys if known.split(".")[-1] == key.split(".")[-1]]
        hint = f" Did you mean '{namesakes[0]}'?" if namesakes else suggest(key, keys)
        return f"Unknown setting '{key}'.{hint}"

    @classmethod
    def _explain(cls, error: ErrorDetails) -> str:
        key = ".".join(map(str, error["loc"]))
        value = error["input"]
        if error["type"] == "extra_forbidden":
            return cls.unknown(f"{key}.{next(iter(value))}" if isinstance(value, dict) and value else key)
        if error["type"] == "missing":
            return f"The setting '{key}' is required (--{key.replace('_', '-')})."
        if error["type"] == "value_error":
            return (f"{key}: " if key else "") + str(error["ctx"]["error"])
        if error["type"] == "model_type":
            members = ", ".join(known for known, _ in cls.leaves() if known.startswith(f"{key}."))
            return f"'{key}' is a group of settings, not a value. It holds {members}."
        problem = error["msg"].removeprefix("Input ")
        if any(f"{key}.".startswith(f"{secret}.") for secret in cls.marked(MayHoldSecret)):
            return f"{key} {problem}."
        choices = error["ctx"]["expected"].split("'")[1::2] if error["type"] == "literal_error" else []
        shown = reprlib.repr(value) if isinstance(value, list | tuple | dict) else f"{value!r:.200}"
        hint = suggest(value if isinstance(value, str) else shown, choices)
        return f"{key} cannot be {with_addresses_hidden(shown)}: {problem}.{hint}"


@functools.lru_cache(maxsize=256)
def _marks(settings: type[Settings], kind: type[Any]) -> tuple[tuple[str, Any], ...]:
    return tuple(settings.marks(kind))
