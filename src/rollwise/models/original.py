"""The checkpoint that a model was loaded from, so that it is saved as that checkpoint with other values.

What is in memory may be less than that: a language model without its tower, and without the tensors that transformers
passes over, such as a head for multi-token prediction. transformers also gives weights names of its own.
"""

import copy
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from rollwise.models.adapter_names import is_adapters

_INCIDENTAL = ("dtype", "architectures", "transformers_version", "quantization_config")  # loading or saving sets them


@dataclass(frozen=True)
class Original:
    config: Any = None
    """Of the whole architecture."""
    document: dict[str, Any] = field(default_factory=dict)
    """Its `config.json`."""
    names: dict[str, str] = field(default_factory=dict)
    """The stored name of each of the model's tensors that loading has only renamed."""
    rest: dict[str, Tensor] = field(default_factory=dict)
    """The stored tensors that the model has no place for. They are mapped from their files."""

    @classmethod
    def read(cls, folder: Path, config: Any, model: Any) -> Self:
        """`model` was loaded from the folder."""
        own = stock_tensors(model)
        stored = _stored_tensors(folder)
        # transformers notes the conversions that it made, and saving undoes them. It must not undo a dequantisation.
        is_dequantised = hasattr(config, "quantization_config") and not getattr(model, "is_quantized", False)
        noted = None if is_dequantised else getattr(model, "_weight_conversions", None)
        conversions = noted or get_model_conversion_mapping(model)
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        renamings = [each for each in conversions if each not in converters]
        # Without the configuration of a quantised checkpoint, its codes and their scales mean nothing.
        coded = {_module(key) for key, tensor in stored.items() if tensor.element_size() == 1}
        names = {}
        rest = {}
        for key, tensor in stored.items():
            name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            if name not in own and key in own:
                names[key] = key
            elif name in own and converter is None:
                names[name] = key
            elif name not in own and not (is_dequantised and _module(key) in coded):
                rest[key] = tensor
        model._weight_conversions = [each for each in conversions if each.was_used()]
        return cls(config, json.loads((folder / "config.json").read_bytes()), names, rest)

    def tensors(
        self,
        model: Any,
        values: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype | None = None,
        ties: bool = False,
    ) -> Iterator[tuple[str, Tensor]]:
        """The whole checkpoint under its stored names, a layer at a time.

        `values` take the place of the model's own, and its weights are cast to `dtype`. A tensor that is tied to
        another comes only if the original has it, or with `ties`.
        """
        own = stock_tensors(model)
        given = {own[name]: value for name, value in (values or {}).items()}
        stored = {own[name] for name in self.names}
        wanted = [name for name in own if ties or name in self.names or own[name] not in stored]

        def value_of(name: str) -> Tensor:
            value = given.get(own[name], own[name]).detach()
            return value.to(dtype) if dtype and isinstance(own[name], torch.nn.Parameter) else value

        for _, group in itertools.groupby(wanted, _layer):
            layer = {name: value_of(name) for name in group}
            yield from ((self.names[name], value) for name, value in layer.items() if name in self.names)
            converted = {name: value for name, value in layer.items() if name not in self.names}
            yield from revert_weight_conversion(model, converted).items()
        yield from self.rest.items()

    def document_for(self, model: Any, dtype: torch.dtype) -> dict[str, Any]:
        """The original's `config.json`, with what has changed in the model's configuration since."""
        document = copy.deepcopy(self.document)
        if type(model.config) is type(self.config):
            _update(document, _settings(self.config.to_dict()), _settings(model.config.to_dict()))
        else:
            before = _settings(self.config.get_text_config().to_dict())
            _update(document.setdefault("text_config", before.copy()), before, _settings(model.config.to_dict()))
            if model.config.tie_word_embeddings != before["tie_word_embeddings"]:
                document["tie_word_embeddings"] = model.config.tie_word_embeddings
        if not getattr(model, "is_quantized", False):
            document.pop("quantization_config", None)

        name = str(dtype).removeprefix("torch.")
        for part in [document, *(value for value in document.values() if isinstance(value, dict))]:
            part |= {key: name for key in ("dtype", "torch_dtype") if part.get(key)}
        return document if document.get("torch_dtype") else document | {"dtype": name}


def stock_tensors(model: Any) -> dict[str, Tensor]:
    """Under the names that they have without an adapter inside the model."""
    own = {key: value for key, value in model.state_dict(keep_vars=True).items() if not is_adapters(key)}
    return {key.replace(".token_adapter", "").replace(".base_layer", ""): value for key, value in own.items()}


def _stored_tensors(folder: Path) -> dict[str, Tensor]:
    """From the files that transformers prefers."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{single}.index.json"
        if (folder / single).exists():
            return _tensors_in(folder / single)
        if index.exists():
            files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: tensor for file in files for key, tensor in _tensors_in(folder / file).items()}
    raise OSError(f"{folder} has no model.safetensors or pytorch_model.bin, and no index of either")


def _tensors_in(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        return dict(load_state_dict(str(path)))
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _layer(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in config.items() if key not in _INCIDENTAL and not key.startswith("_")}
    return {key: _settings(value) if _is_part(key, value) else value for key, value in own.items()}


def _is_part(key: str, value: Any) -> bool:
    """Whether it configures a part of the model, as `text_config` does."""
    return key.endswith("_config") and isinstance(value, dict) and "model_type" in value


def _update(document: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for key in (key for key, value in after.items() if value != before.get(key)):
        if _is_part(key, after[key]) and document.get(key):
            _update(document[key], before[key], after[key])
        else:
            document[key] = after[key]
