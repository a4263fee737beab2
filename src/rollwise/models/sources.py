"""Where a model comes from: a Hub name, a folder, a run, or adapters that lie on one of those."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig

from rollwise.errors import RollwiseError


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    with explained(name):
        return AutoConfig.from_pretrained(base_of(name), trust_remote_code=trust_remote_code)


def base_of(name: str) -> str:
    return lineage(name)[0]


def lineage(name: str) -> list[str]:
    """A whole model, and then the folders of the adapters that lie on it, of which `name` is the last."""
    names = [model_in(name)]
    while (adapter := Path(names[0]) / "adapter_config.json").exists():
        try:
            base = model_in(str(json.loads(adapter.read_text("utf-8"))["base_model_name_or_path"]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise RollwiseError(f"{adapter} is damaged, and names no base model: {error}.") from error
        if base in names:
            raise RollwiseError(f"{adapter} names {base} as its base model, which is this adapter or lies on it.")
        names.insert(0, base)
    return names


def model_in(name: str) -> str:
    """A run folder stands for its final model."""
    folder = Path(name)
    if (folder / "model" / "config.json").exists() and not (folder / "config.json").exists():
        return str(folder / "model")
    if (folder / "state.json").exists() or (folder / "checkpoints").is_dir():
        raise RollwiseError(f"{name} holds no finished model. Make one with: rollwise export {name} --out DIR")
    return name


@contextmanager
def explained(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise RollwiseError(f"There is no model folder {name}.")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise RollwiseError(f"{name} comes with its own code. To run it, set engine.trust_remote_code.") from error
        cause = str(error).strip().splitlines()[0]
        raise RollwiseError(f"Cannot load the model '{name}' from a folder or from the Hub: {cause}") from error
