"""The model as the sampler runs it: the same weights, behind linear layers that suit a decode step."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollwise.backends.base import Policy
from rollwise.models.four_bit import FourBitLinear
from rollwise.models.vocabulary import unwrapped


class TwinLayer(nn.Module):
    """Stands in for one of the model's layers, on the same weights."""

    def refresh(self) -> None:
        """Take up the learner's latest weights, unless it reads them in place."""


Faster = Callable[[nn.Linear], TwinLayer | None]  # a layer on another kernel than PyTorch's, where that pays


def linears_of(policy: Policy) -> list[nn.Linear]:
    return [module for module in policy.language if type(module) is nn.Linear]


class CastLinear(TwinLayer):
    """Runs on a copy of the weights in the precision of arithmetic."""

    def __init__(self, linear: nn.Linear, policy: Policy) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self._cast_weight = linear.weight.new_empty(linear.weight.shape, dtype=policy.dtype)
        self._cast_bias = None if self.bias is None else self.bias.new_empty(self.bias.shape, dtype=policy.dtype)

    def refresh(self) -> None:
        """In place, since a CUDA graph holds the addresses."""
        self._cast_weight.copy_(self.weight)
        if self._cast_bias is not None:
            self._cast_bias.copy_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self._cast_weight.dtype), self._cast_weight, self._cast_bias)


class AdaptedLinear(TwinLayer):
    """A frozen layer with its LoRA adapter in two more matmuls, where peft's layer also casts, scales and adds."""

    def __init__(self, layer: Any, policy: Policy) -> None:
        super().__init__()
        (name,) = layer.active_adapters
        self.base_layer = layer.base_layer
        self.weight = layer.base_layer.weight
        self.down = layer.lora_A[name].weight
        self.up = layer.lora_B[name].weight
        self._scaling = layer.scaling[name]
        self._cast_down = self.down.new_empty(self.down.shape, dtype=policy.dtype)
        self._cast_up = self.up.new_empty(self.up.shape, dtype=policy.dtype)

    def refresh(self) -> None:
        self._cast_down.copy_(self.down)
        self._cast_up.copy_(self.up)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self._cast_down.dtype)
        y: Tensor = self.base_layer(rows)
        y.addmm_(F.linear(rows, self._cast_down), self._cast_up.T, alpha=self._scaling)
        return y.view(*x.shape[:-1], -1)


class TrainedRows(TwinLayer):
    """An embedding or a head with some rows trained, where peft's layer copies the whole matrix at every call."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        (name,) = layer.token_adapter.active_adapters
        self.base_layer = unwrapped(layer)
        self.weight = self.base_layer.weight
        self.rows = layer.token_adapter.trainable_tokens_delta[name]
        self._tokens = torch.tensor(layer.token_adapter.token_indices[name], device=self.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base_layer(x)
        rows = self.rows.to(self.weight.dtype)
        if isinstance(self.base_layer, nn.Linear):
            bias = None if self.base_layer.bias is None else self.base_layer.bias[self._tokens]
            return y.index_copy_(-1, self._tokens, F.linear(x, rows, bias))
        is_trained, row = (x[..., None] == self._tokens).max(-1)
        scale = getattr(self.base_layer, "embed_scale", 1)  # Gemma's
        return torch.where(is_trained[..., None], (rows[row] * scale).to(y.dtype), y)


class DecodeModel:
    """The learner's model is left as it is. A LoRA adapter is never merged: it runs beside its frozen layer."""

    def __init__(self, policy: Policy, faster: Faster | None = None) -> None:
        self.backend = policy.backend
        self._layers: dict[nn.Module, TwinLayer] = {}
        adapted = _adapted_layers(policy) if policy.dtype != torch.float32 else []
        self._layers |= {layer: AdaptedLinear(layer, policy) for layer in adapted}
        self._layers |= {layer: TrainedRows(layer) for layer in policy.language if hasattr(layer, "token_adapter")}
        within = {module for layer in self._layers for module in layer.modules()}
        for linear in (linear for linear in linears_of(policy) if linear not in within):
            if linear.weight.dtype != policy.dtype:
                self._layers[linear] = CastLinear(linear, policy)
            elif faster and (replacement := faster(linear)):
                self._layers[linear] = replacement
        self.model = _with_modules(policy.model, self._layers)

    def refresh(self) -> None:
        """Take up the learner's latest weights."""
        for layer in self._layers.values():
            layer.refresh()


_KEPT: weakref.WeakKeyDictionary[Policy, DecodeModel] = weakref.WeakKeyDictionary()


def decode_model(policy: Policy, faster: Faster | None = None) -> DecodeModel:
    """All samplers of a policy share one, whose buffers last from one rollout to the next."""
    if policy not in _KEPT or _KEPT[policy].backend != policy.backend:
        _KEPT[policy] = DecodeModel(policy, faster)
    _KEPT[policy].refresh()
    return _KEPT[policy]


def _adapted_layers(policy: Policy) -> list[nn.Module]:
    """Those of peft's that wrap a linear layer, and not the weights of experts or embeddings."""
    bases = {module: module.base_layer for module in policy.language if hasattr(module, "lora_A")}
    return [module for module, base in bases.items() if isinstance(base, nn.Linear | FourBitLinear)]


def _with_modules(module: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """A tree of modules in which some are replaced. Only their ancestors are copied, and no weights."""
    if module in replacements:
        return replacements[module]
    children = {
        name: None if child is None else _with_modules(child, replacements) for name, child in module._modules.items()
    }
    if children == module._modules:
        return module
    twin = copy.copy(module)
    twin._modules = children
    return twin
