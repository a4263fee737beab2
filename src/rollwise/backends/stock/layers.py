"""Finding out what state a model's layers keep, which no configuration states reliably."""

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.kv_cache import KVShape, Layers
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.packed import Packed
from rollwise.tree import Segment

_KNOWN_KINDS = {"full_attention", "sliding_attention"}


@torch.no_grad()
def observe_layers(policy: Policy) -> Layers:
    """From one pass of a model that attends by tree attention. NotImplementedError says why that cannot serve it."""
    config = policy.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    if others := kinds - _KNOWN_KINDS:
        raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")

    plan = _Observer(policy.device)
    Stock(Layers(())).forward(policy, plan.tokens, plan.positions, plan, head=lambda hidden: hidden)
    if not plan.shapes:
        raise NotImplementedError("it does not use the attention interface of transformers")
    has_window = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    if has_window and all(layer.window is None for layer in plan.layers):
        raise NotImplementedError("it does not tell the attention function its sliding window")
    return Layers(tuple(plan.shapes), has_sinks=any(layer.sinks is not None for layer in plan.layers))


class _Observer(Packed):
    def __init__(self, device: torch.device) -> None:
        super().__init__([Segment(np.zeros(3, np.int32))], device)
        self.shapes: list[KVShape] = []
        self.layers: list[Layer] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.shapes.append(KVShape(key.shape[1], key.shape[2], value.shape[2]))
        self.layers.append(layer)
        return super().attend(query, key, value, layer)
