"""The decoder itself. It runs on the stock model's weights, and leaves that model as it is."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.fused.elementwise import Elementwise, NativeElementwise
from rollwise.backends.cpu.fused.head import FusedHead
from rollwise.backends.cpu.fused.layers import FusedLayer, Norm, linear_groups
from rollwise.backends.cpu.fused.matmuls import MATMULS
from rollwise.backends.cpu.fused.projection import Projection, base_layer, gradient_of
from rollwise.backends.cpu.native.attention import NativePacked
from rollwise.backends.cpu.native.library import compiled
from rollwise.backends.kv_cache import KVShape
from rollwise.backends.stock.attention import Plan
from rollwise.backends.stock.packed import Packed

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_5_text")


def is_fusable(model: Any) -> bool:
    """Whether the model is made of exactly what this file computes."""
    decoder = model.get_decoder()
    family = decoder.config.model_type
    if family not in FAMILIES or not type(decoder).__module__.startswith("transformers.models."):
        return False
    head = model.get_output_embeddings()
    groups = [[*map(base_layer, group)] for layer in decoder.layers for group in linear_groups(layer)] + [[head]]
    norms = [module for name, module in decoder.named_modules() if name.endswith("norm")]
    return (
        decoder.config.hidden_act == "silu"
        and type(decoder.embed_tokens) is nn.Embedding
        and not any(hasattr(module.conv1d, "lora_A") for module in decoder.modules() if hasattr(module, "conv1d"))
        and all(type(linear) is nn.Linear for group in groups for linear in group)
        and not any(module._forward_hooks or module._forward_pre_hooks for module in decoder.modules())
        and all(type(norm).__name__.endswith(("RMSNorm", "RMSNormGated")) for norm in norms)
        and all(type(w) is nn.Parameter and w.dtype == torch.float32 and w.is_cpu for w in model.parameters())
    )


class FusedDecoder:
    def __init__(self, model: Any, kernels: str, shapes: Collection[KVShape]) -> None:
        self.kernels = kernels
        self.arena = Arena.shared()
        self.library = compiled(shapes)
        self._recomputes = False
        stock = model.get_decoder()
        matmul = MATMULS[kernels](self.arena, self.library)
        elementwise = NativeElementwise(self.library, self.arena) if self.library else Elementwise()
        self._embedding = stock.embed_tokens
        self._rotary = stock.rotary_emb
        self._axes = (3, 1, -1) if hasattr(self._rotary, "mrope_section") else (1, -1)  # text has one position on all
        self._norm = Norm(stock.norm, elementwise)
        self.layers = [FusedLayer(layer, matmul, elementwise) for layer in stock.layers]
        head = model.get_output_embeddings()
        self.head = FusedHead(head, projection=Projection([head], matmul))
        self._projections = [each for layer in self.layers for each in layer.projections] + [self.head.projection]
        self._weights = list(model.parameters())
        self._state: tuple[int, int] | None = None

    def refresh(self, version: int, always: bool = False) -> None:
        """Take up the weights, if an optimiser step or anything else has changed them."""
        state = version, sum(weight._version for weight in self._weights)
        if always or state != self._state:
            for projection in self._projections:
                projection.refresh()
            self._state = state

    @contextmanager
    def recomputing(self, layers: bool) -> Iterator[None]:
        """Whether the backward pass computes each layer again, instead of keeping its activations."""
        self._recomputes = layers
        try:
            yield
        finally:
            self._recomputes = False

    def embed(self, tokens: Tensor) -> Tensor:
        return _Embed.apply(tokens, self._embedding.weight, self._embedding.padding_idx, self.arena)  # type: ignore[no-any-return]

    def planned(self, packed: Packed) -> Plan:
        """The fastest way to attend over these trees."""
        return NativePacked(packed, self.library, self.arena) if self.library else packed

    def __call__(self, x: Tensor, positions: Tensor, plan: Plan) -> Tensor:
        """From [tokens, hidden] embeddings to the states that the head reads."""
        cos, sin = (table[0].contiguous() for table in self._rotary(x, positions.expand(self._axes)))
        for layer in self.layers:
            inputs = x, (cos, sin), plan
            x = checkpoint(layer, *inputs, use_reentrant=False) if self._recomputes else layer(*inputs)
        return self._norm(x)


class _Embed(torch.autograd.Function):
    """Autograd would make a whole table of zeros for the gradient of a few rows."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None, arena: Arena) -> Tensor:
        ctx.inputs = tokens, weight, padding, arena
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[None, ...]:
        tokens, weight, padding, arena = ctx.inputs
        rows = outer[0] if padding is None else outer[0] * (tokens != padding)[:, None]
        gradient_of(weight, arena).index_add_(0, tokens, rows)
        return None, None, None, None


_KEPT: weakref.WeakKeyDictionary[nn.Module, FusedDecoder] = weakref.WeakKeyDictionary()


def fused_decoder(model: nn.Module, kernels: str, shapes: Collection[KVShape]) -> FusedDecoder:
    """A model's samplers and its learner share one, and with it one converted copy of the weights."""
    if model not in _KEPT or _KEPT[model].kernels != kernels:
        _KEPT[model] = FusedDecoder(model, kernels, shapes)
    return _KEPT[model]
