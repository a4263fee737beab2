"""Which activations the backward pass computes again, instead of keeping them."""

import functools
from contextlib import AbstractContextManager
from typing import Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.policy.patching import forwards
from rollwise.policy.settings import EngineSettings

Extent = Literal["nothing", "cheap", "all"]

_aten = torch.ops.aten
_DEAR = [_aten.mm.default, _aten.addmm.default, _aten._scaled_dot_product_flash_attention_for_cpu.default]


def extent(settings: EngineSettings, device: str, tokens: int, budget: int) -> Extent:
    """On a CPU, all that is not a product is half of the activations and a few percent of the time."""
    if settings.checkpointing != "auto":
        return "all" if settings.checkpointing == "always" else "nothing"
    if tokens > budget:
        return "all"
    return "cheap" if device == "cpu" and 2 * tokens > budget else "nothing"


def recomputing(model: nn.Module, extent: Extent) -> AbstractContextManager[None]:
    """The model's own checkpointing needs training mode, which would bring dropout too."""
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)] if extent != "nothing" else []
    kept = functools.partial(create_selective_checkpoint_contexts, _DEAR) if extent == "cheap" else noop_context_fn
    return forwards({m: functools.partial(checkpoint, m.forward, use_reentrant=False, context_fn=kept) for m in layers})
