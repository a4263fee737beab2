"""Going on training an adapter that exists already, under `lora.start`."""

import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rollwise.errors import RollwiseError, import_extra
from rollwise.models.adapter_names import ROWS
from rollwise.models.settings import LoraSettings
from rollwise.models.spellings import adapted_module, respelled

WEIGHTS = "adapter_model.safetensors"


def alpha_of(config: Any) -> float:
    """The `lora.alpha` that scales as a peft configuration does. rsLoRA divides by the root of the rank."""
    return float(config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1))


def start_config(folder: str) -> Any:
    try:
        return import_extra("peft", "lora").LoraConfig.from_pretrained(Path(folder).resolve())
    except (OSError, ValueError) as error:
        raise RollwiseError(f"lora.start has no adapter_config.json that can be read: {error}") from error


def check_start(lora: LoraSettings, kl: float) -> None:
    """All that can be told without the model."""
    if not lora.start:
        return
    weights = _weights(lora.start)
    config = start_config(lora.start)
    if config.rank_pattern or config.alpha_pattern:
        raise RollwiseError("The adapter of lora.start has several ranks or alphas, and rollwise trains one of each.")
    if lora.rank != config.r or not math.isclose(lora.alpha, alpha_of(config)):
        raise RollwiseError(
            f"lora.start needs lora.rank {config.r} and lora.alpha {alpha_of(config)}, which are its own."
        )
    if kl and any(weight.any() for name, weight in weights.items() if "lora_B" in name):
        raise RollwiseError(
            "loss.kl holds the policy to the model without its adapter, and this adapter is trained already. "
            "Merge it into the model and train a new one, or set loss.kl to 0."
        )


def start_from(adapter: Any, folder: str) -> None:
    peft = import_extra("peft", "lora")
    own = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
    base = adapter.state_dict()
    left_out = start_config(folder).exclude_modules or ()
    # New rows start as the model's, and so do the layers of a tower that the adapter has left alone.
    weights = {name: weight for name, weight in own.items() if ROWS in name or str(adapted_module(name)) in left_out}
    for name, weight in respelled(_weights(folder), adapter.get_base_model()).items():
        if name not in base:
            weights[name] = weight
        elif not weight.to(base[name]).equal(base[name]):  # peft saves an adapted embedding or head whole
            raise RollwiseError(
                f"lora.start has its own {name}, as an adapter with added tokens does. "
                "Give its folder as the model, which merges it, and train a new adapter."
            )
    if odd := sorted(_shapes(own) ^ _shapes(weights)):
        raise RollwiseError(f"lora.start does not fit the model and lora.modules: they differ in {odd[0][0]}.")
    peft.set_peft_model_state_dict(adapter, weights)


def _weights(folder: str) -> dict[str, Tensor]:
    try:
        return load_file(Path(folder, WEIGHTS))
    except (OSError, SafetensorError) as error:
        raise RollwiseError(f"lora.start should be an adapter's folder, with {WEIGHTS}: {error}") from error


def _shapes(weights: dict[str, Tensor]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(weight.shape)) for name, weight in weights.items()}
