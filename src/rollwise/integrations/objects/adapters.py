"""From peft's objects to the `lora` settings that make the same adapter."""

import copy
import logging
from collections.abc import Collection
from typing import Any

import torch

from rollwise.errors import RollwiseError, import_extra
from rollwise.models.adapter_names import is_adapters
from rollwise.models.loading import outline
from rollwise.models.lora_start import alpha_of
from rollwise.models.token_rows import tokens_in

log = logging.getLogger(__name__)

_CHOOSE_MODULES = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_TRANSLATED = {"r", "lora_alpha", "use_rslora", "lora_dropout", "trainable_token_indices", *_CHOOSE_MODULES}
_IDLE = {"task_type", "inference_mode", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"}


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def stock_of(model: Any) -> Any:
    return model.get_base_model() if is_adapted(model) else model


def lora_of_config(config: Any, model_config: Any, trust_remote_code: bool) -> dict[str, Any]:
    """peft itself chooses the modules, on a model that has only shapes."""
    peft = import_extra("peft", "lora")
    _check(config, ())
    tokens = {"tokens": tokens_in(config.trainable_token_indices) or None}
    if config.target_modules == "all-linear" and not config.exclude_modules:
        return _settings(config, None) | tokens
    model = outline(copy.deepcopy(model_config), pictures=True, trust_remote_code=trust_remote_code)
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(copy.deepcopy(config), model)
    except ValueError as error:
        raise RollwiseError(f"The peft configuration does not fit this model: {error}") from error
    return _settings(config, _adapted_modules(model)) | tokens


def lora_of_model(model: Any) -> dict[str, Any]:
    if len(model.peft_config) > 1:
        raise RollwiseError(f"model has the adapters {', '.join(model.peft_config)}, and rollwise trains one.")
    config = model.active_peft_config
    leaves_the_base = getattr(config, "init_lora_weights", None) in (False, "gaussian")
    _check(config, ["init_lora_weights"] if leaves_the_base else [])
    status = model.get_model_status()
    if status.merged_adapters or status.enabled is not True:
        raise RollwiseError("model's adapter is merged or switched off. Undo that, or give merge_and_unload().")
    stock = model.get_base_model()
    if thawed := [name for name, weight in stock.named_parameters() if weight.requires_grad and not is_adapters(name)]:
        raise RollwiseError(f"model trains {thawed[0]} beside its adapter, and rollwise trains one or the other.")
    return _settings(config, _adapted_modules(stock))


def _check(config: Any, allowed: Collection[str]) -> None:
    plain = import_extra("peft", "lora").LoraConfig()
    if type(config) is not type(plain):
        raise RollwiseError(f"Of peft's methods rollwise trains LoRA, not a {type(config).__name__}.")
    usual = plain.to_dict()
    known = {*_TRANSLATED, *_IDLE, *allowed}
    if others := [key for key, value in config.to_dict().items() if key not in known and value != usual[key]]:
        raise RollwiseError(f"The LoraConfig sets {' and '.join(others)}, which rollwise cannot honour.")
    if config.lora_dropout:
        log.warning("lora_dropout will have no effect, since dropout would part the learner from the sampler.")


def _settings(config: Any, modules: list[str] | None) -> dict[str, Any]:
    return {"rank": config.r, "alpha": alpha_of(config), "modules": modules}


def _adapted_modules(model: Any) -> list[str]:
    """By their last names, where those pick out just the same."""
    modules = dict(model.named_modules())
    adapted = [name for name, module in modules.items() if hasattr(module, "lora_A")]
    if fused := [name for name in adapted if hasattr(modules[name], "parameter_name")]:
        raise RollwiseError(
            f"The LoraConfig adapts {fused[0]}, whose experts are not layers of their own, and rollwise adapts only "
            "those. Name the attention's projections in target_modules."
        )
    endings = {name.rpartition(".")[2] for name in adapted}
    return sorted(endings) if adapted == [name for name in modules if name.rpartition(".")[2] in endings] else adapted
