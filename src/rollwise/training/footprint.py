"""The bytes that one rank's weights, gradients and optimiser take, counted on a model that has only shapes."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.config.config import Config
from rollwise.learner.optimizer import has_8bit_moments
from rollwise.models import four_bit
from rollwise.models.adapter_names import is_adapters
from rollwise.models.frozen import keep_frozen
from rollwise.models.lora import add_adapter
from rollwise.models.memory import Machine
from rollwise.models.settings import LoraSettings
from rollwise.models.vision import tower

_8BIT_MOMENTS = 2 * (1 + 4 / 256)  # bytes for a weight, with the scales of its blocks


@dataclass(frozen=True)
class Footprint:
    weights: float
    """The learner's and its reference's, and any copy that is sampled from."""
    moments: float
    gradients: float
    passing: float
    """Gathered or cast weights that exist only during a pass of the learner."""
    loading: float
    """The most that exists while the model loads, which is before there are moments."""
    saving: float
    """What the final model is put together in. That is in the host's memory, so it counts only on a CPU."""


def footprint(config: Config, outline: Any, machine: Machine, shards: int) -> Footprint:
    """Of rank 0, where one set of weights is split over `shards` ranks."""
    counts = _Counts(_as_trained(outline, config), config, machine, shards)
    is_assembled = config.lora.rank or (shards > 1 and counts.size < 4)  # merged, or gathered in float32
    saving = 4 * counts.base if is_assembled and machine.kind == "cpu" else 0
    weights, passing, loading = counts.sharded() if shards > 1 else counts.unsharded()
    moments, visiting = counts.moments()
    return Footprint(weights, moments, 4 * counts.own(counts.trained.values()), max(passing, visiting), loading, saving)


def stored_bytes(config: Config, outline: Any) -> tuple[float, float]:
    """Of a checkpoint's trained weights and their moments, and of the final model."""
    model = _as_trained(outline, config)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    is_coarse = config.optim.state == "8bit"
    coarse = _count(weight for name, weight in trained.items() if is_coarse and has_8bit_moments(name, weight))
    return 12 * _count(trained.values()) - (8 - _8BIT_MOMENTS) * coarse, 4 * outline.num_parameters()


class _Counts:
    def __init__(self, model: Any, config: Config, machine: Machine, shards: int) -> None:
        self._model = model
        self._config = config
        self._shards = shards
        self._on_host = machine.kind == "cpu"
        self.size = machine.dtype.itemsize
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._base = [weight for name, weight in model.named_parameters() if not is_adapters(name)]
        self.base = _count(self._base)
        layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
        self._layers = [_count(layer.parameters()) for layer in layers]
        outside = set(model.parameters()) - {weight for layer in layers for weight in layer.parameters()}
        self._unsplit = outside if hasattr(model.config, "vision_config") else set()
        self._outside = _count(outside - self._unsplit)
        quantised = four_bit.quantisable(model) if config.lora.rank and config.lora.four_bit else []
        self._quantised = _count(model.get_submodule(name).weight for name in quantised)

    def own(self, weights: Iterable[Tensor]) -> float:
        """How many of their numbers this rank holds."""
        return sum(weight.numel() / (1 if weight in self._unsplit else self._shards) for weight in weights)

    def moments(self) -> tuple[float, float]:
        """Those that stay on the device, and those that visit it for a step."""
        state = self._config.optim.state
        if state == "offloaded" and not self._on_host:
            return 0, 8 * max(self.own([weight]) for weight in self.trained.values())
        coarse = [weight for name, weight in self.trained.items() if state == "8bit" and has_8bit_moments(name, weight)]
        return 8 * self.own(self.trained.values()) - (8 - _8BIT_MOMENTS) * self.own(coarse), 0

    def unsharded(self) -> tuple[float, float, float]:
        """`weights`, `passing` and `loading`."""
        config = self._config
        if config.lora.rank:
            return self._whole(), self._holes(self._quantised), 0
        linears = [module.weight for module in self._model.modules() if isinstance(module, torch.nn.Linear)]
        cast = self.size * _count(linears) if self.size < 4 else 0  # by autocast
        reference = 4 * self.base if config.loss.kl else 0
        sampled_from = 0 if config.vllm.used else cast
        return 4 * self.base + reference + sampled_from, cast, 0

    def sharded(self) -> tuple[float, float, float]:
        """As `unsharded`. In a pass the weights outside the layers are whole, and so are two layers."""
        config = self._config
        layer = max(self._layers, default=0)
        if not config.lora.rank:  # a whole gradient is copied in float32, to be reduced
            reference_size = self.size if config.loss.kl else 0
            shards = (4 + reference_size) * self.own(self._base)
            passing = 8 * self._outside + (3 * self.size + 4) * layer + self._holes(2 * sum(self._layers))
        elif config.vllm.used:
            shards = 4 * self.own(self.trained.values()) + self.size * self.own(self._base)
            passing = self.size * (self._outside + 2 * layer) + self._holes(2 * sum(self._layers))
        else:  # the frozen weights are the sampler's
            shards = 4 * self.own(self.trained.values())
            passing = self._holes(self._quantised)
        stays = self._on_host or not config.vllm.used or config.vllm.nccl
        loaded = shards + self._whole()
        return loaded if stays else shards, passing, loaded + 4 * self._outside

    def _whole(self) -> float:
        """A copy in the precision of arithmetic, with any adapter in float32."""
        adapter = self._model.num_parameters() - self.base
        return float(self.size * (self.base - self._quantised) + four_bit.BYTES * self._quantised + 4 * adapter)

    def _holes(self, numbers: int) -> float:
        """On a CPU, weights that exist for one layer's turn are freed between activations, and malloc keeps them."""
        return self.size * numbers if self._on_host else 0


def _as_trained(outline: Any, config: Config) -> Any:
    """With the run's adapter, and with its frozen weights marked."""
    model = copy.deepcopy(outline).requires_grad_(not config.lora.rank)
    frozen = tower(model) if hasattr(model.config, "vision_config") and config.vision.frozen else []
    for module in frozen:
        module.requires_grad_(False)
    if config.lora.rank:
        with torch.device("meta"):
            add_adapter(model, LoraSettings(rank=config.lora.rank, modules=config.lora.modules), 0, frozen)
    else:
        keep_frozen(model, config.model)
    return model


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
