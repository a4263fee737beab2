"""Writing a policy as a folder that loads wherever its original did."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from rollwise.models.adapter_names import is_adapters
from rollwise.models.four_bit import FourBitLinear, sample_of
from rollwise.models.loaded import LoadedModel
from rollwise.models.loading import outline
from rollwise.models.lora_start import WEIGHTS
from rollwise.models.original import Original
from rollwise.models.side_files import write_side_files
from rollwise.models.spellings import adapted_module, moved_modules, respelled, shortened
from rollwise.models.tokenizers import loads_in_two_ways
from rollwise.models.vision import tower
from rollwise.models.vocabulary import merged


def save_model(
    policy: LoadedModel,
    folder: Path,
    template: str | None,
    *,
    merge: bool = True,
    weights: Mapping[str, Tensor] | None = None,
) -> None:
    """An adapter is merged, or else saved alone. `weights` are saved in place of the model's own."""
    if policy.adapter is not None and not merge:
        _save_adapter(policy, folder, pictures=(False, True))
    else:
        model = policy.model if policy.adapter is None else _merged(policy)
        model.generation_config = _generation_config(policy)
        dtype = next(iter(weights.values())).dtype if weights else model.dtype
        write_model(model, policy.original, folder, policy.original.tensors(model, weights), dtype)
    _generation_config(policy).save_pretrained(folder)
    write_side_files(policy.side_files, folder, policy.tokenizer, template)


def save_for_servers(policy: LoadedModel, folder: Path) -> None:
    """The adapter alone; or all weights, in the precision of arithmetic. A server reloads no other files.

    A tied head is written out too: vLLM on a CPU keeps a copy of it, and reloads only what a folder names.
    """
    if policy.adapter is not None:
        _save_adapter(policy, folder, pictures=(True,))
        return
    policy.model.generation_config = _generation_config(policy)
    tensors = policy.original.tensors(policy.model, dtype=policy.dtype, ties=True)
    write_model(policy.model, policy.original, folder, tensors, policy.dtype)


def write_model(
    model: Any, original: Original, folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """Its `tensors`, which are to load in `dtype`, and its configuration."""
    state = {}
    addresses = set()
    for name, tensor in tensors:  # of tied ones, transformers would keep only one
        is_tied = tensor.is_cpu and tensor.data_ptr() in addresses
        state[name] = tensor.to("cpu", copy=is_tied)
        addresses.add(state[name].data_ptr())
    model.save_pretrained(folder, state_dict=state, save_original_format=False)
    (folder / "config.json").write_text(json.dumps(original.document_for(model, dtype), indent=2) + "\n", "utf-8")


def _save_adapter(policy: LoadedModel, folder: Path, pictures: Iterable[bool]) -> None:
    """Where the model loads in two ways, it is spelled for those that `pictures` names.

    It leaves out the layers of a tower that never saw a picture, which a server may have no place for.
    """
    policy.adapter.save_pretrained(folder, save_embedding_layers=False)
    whole = policy.original.config
    if whole.get_text_config() is whole:
        return
    weights = load_file(folder / WEIGHTS)
    config = copy.deepcopy(policy.adapter.active_peft_config)
    seeing = set(tower(policy.model))
    moved = moved_modules(weights)
    adapted = {name for name, module in policy.model.named_modules() if module in seeing and hasattr(module, "lora_A")}
    if idle := adapted - moved:
        config.exclude_modules = sorted({*(config.exclude_modules or ()), *idle})
    weights = {key: weight for key, weight in weights.items() if adapted_module(key) not in idle}
    if loads_in_two_ways(whole):
        outlines = [outline(copy.deepcopy(whole), each) for each in pictures]
        weights = {key: weight for model in outlines for key, weight in respelled(weights, model).items()}
        config.target_modules = sorted(map(shortened, config.target_modules))
        config.target_parameters = config.target_parameters and sorted(map(shortened, config.target_parameters))
        if isinstance(rows := config.trainable_token_indices, dict):
            config.trainable_token_indices = {shortened(layer): ids for layer, ids in rows.items()}
    save_file({key: weight.clone() for key, weight in weights.items()}, folder / WEIGHTS, {"format": "pt"})
    config.inference_mode = True
    config.save_pretrained(folder)


def _merged(policy: LoadedModel) -> Any:
    """A float32 copy on the host. Merged in place or in bfloat16, frozen weights would move."""
    copies: dict[int, Any] = {}
    for module in policy.model.modules():
        if isinstance(module, FourBitLinear):
            copies[id(module)] = module.expanded().float()
        else:
            for weight in module.parameters(recurse=False):
                copies[id(weight)] = torch.nn.Parameter(weight.to("cpu", torch.float32, copy=True))
    return merged(copy.deepcopy(policy.adapter, copies).to("cpu", torch.float32))


def _generation_config(policy: LoadedModel) -> GenerationConfig:
    """transformers loads defaults that contradict each other, such as top_p without sampling, but saves none."""
    config = policy.model.generation_config
    try:
        config.validate(strict=True)
    except ValueError:
        config = GenerationConfig(bos_token_id=config.bos_token_id, pad_token_id=config.pad_token_id)
    config.eos_token_id = sorted(policy.stop_ids)
    return config


def weights_fingerprint(policy: LoadedModel, dtype: torch.dtype = torch.bfloat16) -> str:
    """A hash of a sample of every weight but an adapter's. In bfloat16, it is the same on every device."""
    digest = hashlib.sha256(policy.model.config.model_type.encode())
    for name, weight in policy.model.named_parameters():
        if not is_adapters(name):
            sample = policy.unrounded[name] if name in policy.unrounded else sample_of(weight)
            digest.update(sample.to(dtype).float().numpy().tobytes())
    return digest.hexdigest()[:16]
