"""Finding out what state a model's layers keep, which no configuration states reliably."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.kv_cache import KVShape, Layers
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.runs import Runs, runs_in
from rollwise.backends.stock.scans import Hybrid, Recurrence, Scan, route_scans
from rollwise.tree import Segment

_RECURRENT_KINDS = {"linear_attention", "hybrid"}
_KNOWN_KINDS = {"full_attention", "sliding_attention", "conv", "mlp", "moe", *_RECURRENT_KINDS}


@torch.no_grad()
def observe_layers(policy: Policy) -> Layers:
    """From one pass of a model that attends by tree attention. NotImplementedError says why that cannot serve it."""
    config = policy.model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or []
    if others := set(kinds) - _KNOWN_KINDS:
        raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")

    route_scans(policy.model)
    seen = _Observer(policy.device)
    Stock(Layers(())).forward(policy, seen.tokens, seen.positions, Hybrid(seen, seen), head=lambda hidden: hidden)
    if not seen.shapes:
        raise NotImplementedError("it does not use the attention interface of transformers")
    has_window = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    if has_window and all(layer.window is None for layer in seen.layers):
        raise NotImplementedError("it does not tell the attention function its sliding window")
    recurrences = sum(isinstance(scan, Recurrence) for scan in seen.scans)
    if recurrences < sum(kind in _RECURRENT_KINDS for kind in kinds):
        raise NotImplementedError("its recurrent layers are neither the gated delta rule nor Mamba 2")
    if len(seen.scans) - recurrences < kinds.count("conv"):
        raise NotImplementedError("this release of transformers does not tell its convolutions of the tree")
    has_sinks = any(layer.sinks is not None for layer in seen.layers)
    return Layers(tuple(seen.shapes), has_sinks, tuple(scan.state_shape for scan in seen.scans))


class _Observer(Packed):
    def __init__(self, device: torch.device) -> None:
        super().__init__([Segment(np.zeros(3, np.int32))], device)
        self.shapes: list[KVShape] = []
        self.layers: list[Layer] = []
        self.scans: list[Scan] = []
        self._values: list[torch.UntypedStorage] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        shape = KVShape(key.shape[1], key.shape[2], value.shape[2])
        storage = value.untyped_storage()
        if storage in self._values:
            shape = dataclasses.replace(shape, shared_with=self._values.index(storage))
        self.shapes.append(shape)
        self.layers.append(layer)
        self._values.append(storage)
        return super().attend(query, key, value, layer)

    def scan(self, layer: Scan) -> Tensor:
        self.scans.append(layer)
        return Runs(*runs_in(self.subtree_ends), self.tokens.device).after(layer, None)[0]
