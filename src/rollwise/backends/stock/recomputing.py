"""Which activations the backward pass computes again, instead of keeping them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.backends.memory import Extent

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]


def recomputable(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recomputing(model: nn.Module, extent: Extent) -> AbstractContextManager[None]:
    """The model's own checkpointing needs training mode, which would bring dropout too."""
    modules = [] if extent == "nothing" else recomputable(model)
    again = functools.partial(checkpoint, use_reentrant=False)
    if extent == "cheap":
        modules = [child for layer in modules for child in layer.children() if type(child).__name__.endswith("MLP")]
        again = functools.partial(again, context_fn=functools.partial(create_selective_checkpoint_contexts, _PRODUCTS))
    return forwards({module: functools.partial(again, module.forward) for module in modules})


@contextmanager
def forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Lend modules another `forward`. Unlike replacing them, this leaves names, hooks and tied weights as they are."""
    before = {module: vars(module).get("forward") for module in replacements}
    try:
        for module, forward in replacements.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in before.items():
            vars(module).pop("forward", None)
            if earlier is not None:
                vars(module)["forward"] = earlier
