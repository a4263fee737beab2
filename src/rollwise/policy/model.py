"""The policy: a stock model, and the two ways to run it, on packed trees or on plain sequences."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.errors import RollwiseError
from rollwise.policy.attention import Plan
from rollwise.policy.cache import Shape
from rollwise.policy.head import Head
from rollwise.policy.patching import forwards
from rollwise.policy.settings import EngineSettings


@dataclass(eq=False)
class Policy:
    model: Any
    """The transformers model, with LoRA layers inside it where there is an adapter."""
    tokenizer: Any
    stop_ids: frozenset[int]
    dtype: torch.dtype
    """The precision of arithmetic, which the weights may exceed."""
    settings: EngineSettings
    adapter: Any = None
    """The peft wrapper around `model`."""
    shapes: tuple[Shape, ...] = ()
    """The cache's layers. There are none if the model takes the flat path."""
    version: int = 0
    """The number of optimiser steps so far."""

    @property
    def flat(self) -> bool:
        return not self.shapes

    @functools.cached_property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @functools.cached_property
    def head(self) -> Head:
        return Head.of(self.model)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        trainable = self.trainable()
        if odd := sorted(trainable.keys() ^ weights.keys()):
            raise RollwiseError(f"The saved weights do not fit this model: only one of them has {odd[0]}.")
        for name, weight in trainable.items():
            weight.copy_(weights[name])

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def forward(
        self, tokens: Tensor, positions: Tensor, plan: Plan, head: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """The logits of one packed row; or what `head` makes of its [tokens, hidden] final states.

        `head` runs in the place of the model's own, inside its forward pass and its hooks.
        """
        results = []

        def divert(hidden: Tensor) -> Tensor:
            assert head is not None
            results.append(head(hidden.squeeze(0)))
            return hidden[..., :0]

        with self.autocast(), forwards({self.head.linear: divert} if head else {}):
            output = self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree_plan=plan)
        return results[0] if head else output.logits[0]

    def flat_logits(self, tokens: Tensor, last: int) -> Tensor:
        """The logits at the `last` positions of one plain sequence, by the stock attention."""
        trims = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        with self.autocast():
            output = self.model(input_ids=tokens[None], use_cache=False, **({"logits_to_keep": last} if trims else {}))
        return output.logits[0, -last:]  # type: ignore[no-any-return]

    def recomputing(self, enabled: bool) -> AbstractContextManager[None]:
        """Activation checkpointing. The model's own needs training mode, which would bring dropout too."""
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)] if enabled else []
        return forwards({m: functools.partial(checkpoint, m.forward, use_reentrant=False) for m in layers})
