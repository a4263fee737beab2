"""A loaded model during and after its run. The run trains a copy, and programs expect their own to be trained."""

import copy
import gc
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rollwise.errors import RollwiseError, import_extra
from rollwise.integrations.objects.adapters import is_adapted
from rollwise.learner.engine import trained_tokens
from rollwise.models.adapter_names import is_adapters
from rollwise.models.spellings import respelled
from rollwise.models.token_rows import rows_of
from rollwise.models.vocabulary import is_tied, untie
from rollwise.runs.folder import RunFolder

log = logging.getLogger(__name__)


@contextmanager
def parked(model: Any) -> Iterator[None]:
    """Its weights wait in the host's memory, and leave the accelerator to the copy."""
    homes = [] if model is None else [(weight, weight.device) for weight in model.parameters() if not weight.is_cpu]
    for weight, _ in homes:
        weight.data = weight.data.cpu()
    torch.cuda.empty_cache()
    try:
        yield
    finally:
        if homes:
            gc.collect()
        for weight, device in homes:
            weight.data = weight.data.to(device)


def take_trained_weights(model: Any, folder: RunFolder) -> None:
    """What was trained becomes float32, since half precision would round away most of a small update."""
    if is_adapted(model):
        _take_adapter(model, folder)
    else:
        _take_all(model, folder)
    model.generation_config.eos_token_id = GenerationConfig.from_pretrained(folder.model).eos_token_id


def _take_adapter(model: Any, folder: RunFolder) -> None:
    checkpoint = folder.model_checkpoint()
    stock = model.get_base_model()
    config = model.active_peft_config
    if (tokens := trained_tokens(checkpoint)) and not config.trainable_token_indices:
        config.trainable_token_indices = rows_of(stock, tokens)
        add_rows = import_extra("peft", "lora").utils.other.set_additional_trainable_modules
        add_rows(stock, config, stock.config.to_dict(), model.active_adapter)
    trained = respelled(checkpoint.tensors("weights"), stock)
    weights = {name.replace(".default", f".{model.active_adapter}"): each for name, each in trained.items()}
    own = dict(stock.named_parameters())
    _check_fit(sorted(weights.keys() - own.keys()), folder)
    _assign(own, {name: weight.float() for name, weight in own.items() if is_adapters(name)} | weights)


def _take_all(model: Any, folder: RunFolder) -> None:
    saved = json.loads((folder.model / "config.json").read_bytes())
    if is_tied(model) and saved.get("tie_word_embeddings") is False:  # by an adapter on one of the two
        untie(model)
    loaded, report = type(model).from_pretrained(
        folder.model, config=copy.deepcopy(model.config), dtype=torch.float32, output_loading_info=True
    )
    language = set(loaded.get_decoder().parameters())
    missing = [
        name for name, weight in loaded.named_parameters() if name in report["missing_keys"] and weight in language
    ]
    _check_fit(missing, folder)
    try:
        model.float()
    except torch.OutOfMemoryError:
        log.warning("The given model holds its result in float32, and is on the CPU since its device has no room.")
        model.cpu().float()
    for each in (model.config, model.config.get_text_config()):
        each.dtype = torch.float32
    own = dict([*model.named_parameters(), *model.named_buffers()])
    trained = dict([*loaded.named_parameters(), *loaded.named_buffers()])
    _assign(own, {name: trained[name] for name in own if name in trained and name not in report["missing_keys"]})


def _assign(own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        own[name].data = weight.detach().to(own[name].device, copy=True)


def _check_fit(strays: list[str], folder: RunFolder) -> None:
    if strays:
        raise RollwiseError(
            f"The run is finished, but the given model cannot take its result, since only one has {strays[0]}. "
            f"Load {folder.model}."
        )
