"""Merging an adapter's folder into the model that it lies on."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rollwise.errors import RollwiseError, import_extra
from rollwise.models.sources import explained
from rollwise.models.spellings import adapted_module, moved_modules, respelled, shortened, spelling_of
from rollwise.models.vocabulary import is_tied, layer_names, merged, untie, vocabulary_size


def merge_folder(model: Any, folder: str) -> Any:
    peft = import_extra("peft", "lora")
    with explained(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model .* `tie_word_embeddings=True`")  # `merged` unties them
        warnings.filterwarnings("ignore", "Found unexpected adapter keys")  # those of a tower that is not loaded
        config = peft.PeftConfig.from_pretrained(folder)
        weights = respelled(peft.load_peft_weights(folder, device="cpu"), model)
        _make_room(model, config, weights)
        _retarget(model, config, weights)
        try:
            model = merged(peft.PeftModel.from_pretrained(model, folder, config=config, key_mapping=spelling_of(model)))
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise RollwiseError(f"The adapter {folder} does not fit its base model: {cause:.300}") from error
    model.name_or_path = folder
    if (Path(folder) / "generation_config.json").exists():  # it may have been trained with more stop ids
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def changes_more_than(model: Any, folder: str) -> bool:
    """Whether the adapter also changes layers that this model lacks, as one without its tower does."""
    weights = respelled(import_extra("peft", "lora").load_peft_weights(folder, device="cpu"), model)
    return bool(moved_modules(weights) - {name for name, _ in model.named_modules()})


def _retarget(model: Any, config: Any, weights: dict[str, Tensor]) -> None:
    """An adapter may name its layers as the model's other class does."""
    modules = [name for name, _ in model.named_modules()]
    present = [f".{name}" for name in (*modules, *model.state_dict())]

    def own(target: str) -> str:
        return target if any(name.endswith(f".{target}") for name in present) else shortened(target)

    for key in ("target_modules", "target_parameters"):
        if isinstance(targets := getattr(config, key, None), list | set):
            setattr(config, key, type(targets)(map(own, targets)))
        elif targets and targets != "all-linear" and not any(re.fullmatch(targets, name) for name in modules):
            setattr(config, key, set(modules).intersection(map(adapted_module, weights)))
    if isinstance(rows := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {own(layer): ids for layer, ids in rows.items()}


def _make_room(model: Any, config: Any, weights: dict[str, Tensor]) -> None:
    """Give the embedding and the head the shape that they had under the adapter, which may have added tokens."""
    whole = [matrix for layer in layer_names(model) if (matrix := _whole_matrix(layer, weights)) is not None]
    rows = getattr(config, "trainable_token_indices", None) or []
    tokens = [token for ids in rows.values() for token in ids] if isinstance(rows, dict) else rows
    before = vocabulary_size(model)
    size = len(whole[0]) if whole else max(before, max(tokens, default=0) + 1)
    if size != before:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model.resize_token_embeddings(size, mean_resizing=False)
            for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
                layer.weight[before:] = layer.weight[:before].mean(0)  # the same each time, for rows that it lacks
    if len(whole) == 2 and is_tied(model) and not whole[0].equal(whole[1]):
        untie(model)


def _whole_matrix(layer: str, weights: dict[str, Tensor]) -> Tensor | None:
    endings = tuple(f".{layer}.{part}weight" for part in ("", "base_layer.", "token_adapter.base_layer."))
    return next((weight for name, weight in weights.items() if name.endswith(endings)), None)
