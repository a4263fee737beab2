"""Which weights of a model that was given as an object its owner had frozen. A file beside its copy says so."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwise.errors import RollwiseError
from rollwise.models.adapter_names import is_adapters

_FILE = "trained.json"


def trained_flags(model: Any) -> dict[str, bool]:
    """Of an adapter's weights, if it has one. peft freezes all when it merges or loads one, which is no choice."""
    flags = {_portable(name): weight.requires_grad for name, weight in model.named_parameters(remove_duplicate=False)}
    flags = {name: flag for name, flag in flags.items() if is_adapters(name)} or flags
    return flags if any(flags.values()) else dict.fromkeys(flags, True)


def write_flags(flags: Mapping[str, bool], folder: Path) -> None:
    (folder / _FILE).write_text(json.dumps(flags, indent=1), "utf-8")


def read_flags(folder: str | Path) -> dict[str, bool] | None:
    path = Path(folder, _FILE)
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError) as error:
        raise RollwiseError(f"{path} is damaged, and should say which weights are trained: {error}.") from error


def frozen_names(model: Any, folder: str) -> set[str]:
    """For a model that was loaded from the folder."""
    if (flags := read_flags(folder)) is None or all(flags.values()):
        return set()
    keys = {name: _portable(name) for name, _ in model.named_parameters()}
    strays = [name for name, key in keys.items() if key not in flags]
    if strays and not any(map(is_adapters, [*flags, *keys])):
        raise RollwiseError(f"Some weights of the given model are frozen, and its copy has another, {strays[0]}.")
    return {name for name, key in keys.items() if not flags.get(key, True)}


def keep_frozen(model: Any, folder: str) -> None:
    for name in frozen_names(model, folder):
        model.get_parameter(name).requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise RollwiseError("Every weight that this run could train is frozen in the given model.")


def _portable(name: str) -> str:
    """Without pictures, a vision model may load as its language model alone. An adapter loads as `default`."""
    parts = name.replace("language_model.", "").split(".")
    places = [place for place, part in enumerate(parts) if is_adapters(part)]
    return ".".join(parts[: places[0] + 1] if places else parts)
