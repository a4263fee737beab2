"""Writing a policy as a folder that transformers, peft and vLLM load."""

import copy
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rollwise.models.adapter_names import is_adapters
from rollwise.models.four_bit import FourBitLinear, sample_of
from rollwise.models.loaded import LoadedModel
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
    model = _merged(policy) if policy.adapter is not None and merge else policy.model
    model.generation_config = _saveable(model.generation_config, sorted(policy.stop_ids))
    if policy.adapter is not None and not merge:
        policy.adapter.save_pretrained(folder, save_embedding_layers=False)
        model.generation_config.save_pretrained(folder)
    elif weights:
        names = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in names}
        model.save_pretrained(folder, state_dict={**weights, **buffers})
        config = copy.deepcopy(model.config)
        config.dtype = next(iter(weights.values())).dtype  # or they would load in that of the model's own
        config.save_pretrained(folder)
    else:
        model.save_pretrained(folder)
    if policy.processor:
        policy.processor.chat_template = template
        policy.processor.save_pretrained(folder)
    policy.tokenizer.chat_template = template
    policy.tokenizer.save_pretrained(folder)


def save_for_servers(policy: LoadedModel, folder: Path, template: str | None) -> None:
    """The adapter alone; or all weights, in the precision of arithmetic.

    A tied head is written out too: vLLM on a CPU keeps a copy of it, and reloads only what a folder names.
    """
    weights = {}
    if policy.adapter is None:
        first = dict(policy.model.named_parameters())
        for name, weight in policy.model.named_parameters(remove_duplicate=False):
            weights[name] = weight.detach().to("cpu", policy.dtype, copy=name not in first)
    save_model(policy, folder, template, merge=False, weights=weights)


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


def _saveable(config: GenerationConfig, stop_ids: list[int]) -> GenerationConfig:
    """transformers loads defaults that contradict each other, such as top_p without sampling, but saves none."""
    try:
        config.validate(strict=True)
    except ValueError:
        config = GenerationConfig(bos_token_id=config.bos_token_id, pad_token_id=config.pad_token_id)
    config.eos_token_id = stop_ids
    return config


def weights_fingerprint(policy: LoadedModel, dtype: torch.dtype = torch.bfloat16) -> str:
    """A hash of a sample of every weight but an adapter's. In bfloat16, it is the same on every device."""
    digest = hashlib.sha256(policy.model.config.model_type.encode())
    quantised = {m.weight: m.original_sample for m in policy.model.modules() if isinstance(m, FourBitLinear)}
    for name, weight in policy.model.named_parameters():
        if not is_adapters(name):
            sample = quantised[weight] if weight in quantised else sample_of(weight)
            digest.update(sample.to(dtype).float().numpy().tobytes())
    return digest.hexdigest()[:16]
