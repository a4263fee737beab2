"""Some models load in two ways, with their tower and without, and their layers have other names in each.

Qwen3.5's are `model.language_model.layers` and `model.layers`. peft and vLLM pass over an adapter's weights in the
other spelling, and then the model answers as if it had no adapter.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rollwise.models.vocabulary import layer_names

PEFT = "base_model.model."  # before each name in an adapter's file
_CONTAINERS = r"^(?:(?:model|language_model|text_model)\.)*"


def shortened(name: str) -> str:
    """The ending that a module's name has in both spellings."""
    return re.sub(_CONTAINERS, "", name)


def spelling_of(model: Any) -> dict[str, str]:
    """From patterns for the parts of a language model, in either spelling, to their names in this one."""
    parts = set(model.get_decoder().children())
    names = [name for name, module in model.named_modules() if module in parts] + [layer_names(model)[1]]
    return {rf"{_CONTAINERS}{re.escape(shortened(name))}\.": f"{name}." for name in names}


def respelled(weights: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Under the names that they have in this model. Those of a tower stay as they are."""
    spelling = spelling_of(model)

    def own(key: str) -> str:
        prefix = PEFT if key.startswith(PEFT) else ""
        name = key.removeprefix(prefix)
        pattern = next((pattern for pattern in spelling if re.match(pattern, name)), None)
        return prefix + (re.sub(pattern, spelling[pattern], name) if pattern else name)

    return {own(key): weight for key, weight in weights.items()}


def adapted_module(key: str) -> str | None:
    """The module that a weight in an adapter's file adapts, if it is one of LoRA's matrices."""
    module, lora, _ = key.removeprefix(PEFT).partition(".lora_")
    return module if lora else None


def moved_modules(weights: Mapping[str, Tensor]) -> set[str]:
    """Those that an adapter changes. It starts with zeros in B, which stay where no gradient arrives."""
    return {str(adapted_module(key)) for key, weight in weights.items() if ".lora_B." in key and weight.any()}
