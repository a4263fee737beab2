"""A protocol is all that decides an accuracy besides the model and the problems: prompts, limits, environment, reward.

It maps the dotted keys of `rollwise eval` to their values. A run's follows from the settings that it stores.
"""

from collections.abc import Mapping
from typing import Any

from rollwise.evaluation.settings import EvalConfig
from rollwise.plugins import plain_value
from rollwise.settings.secrets import without_secrets

Values = Mapping[str, Any]

_SETTINGS = {"reward", "max_tokens", "system"}
_GROUPS = {"chat", "sampling", "vision", "rewards", "agent", "search", "sandbox"}
_FIELDS = {key: field for key, field in EvalConfig.leaves() if key.partition(".")[0] in _SETTINGS | _GROUPS}
_LONGEST_SHOWN = 60  # characters


def protocol_of(run: Values) -> dict[str, Any]:
    """From a run's settings under their dotted keys."""
    protocol = {key: run[key] for key in _FIELDS if key in run}
    protocol["max_tokens"] = run["eval.max_tokens"] or run["max_tokens"]
    protocol["rewards.overlong"] = 0  # it shapes what is learned, and judges nothing
    return {**protocol, **run["eval.protocol"]}


def stated(values: Values) -> dict[str, Any]:
    """The reward, the limit, and whatever else is no default, as JSON can hold it."""
    protocol = {}
    for key, field in _FIELDS.items():
        value = plain_value(values[key])
        if key in ("reward", "max_tokens") or value != plain_value(field.get_default(call_default_factory=True)):
            protocol[key] = value
    if template := values.get("dataset.template"):
        protocol["dataset.template"] = template
    return without_secrets(EvalConfig, protocol)


def in_words(protocol: Values) -> str:
    return ", ".join(f"{key} {_shown(key, value)}" for key, value in protocol.items())


def _shown(key: str, value: Any) -> str:
    if key == "reward":
        return " + ".join(value)
    is_long = (
        key in ("system", "chat.template", "dataset.template", "search.instruction") and len(value) > _LONGEST_SHOWN
    )
    return f"{value[:_LONGEST_SHOWN]!r}..." if is_long else repr(value)
