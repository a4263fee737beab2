"""A stock model with its tokenizer and its adapter. How it is computed is up to a backend."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rollwise.errors import RollwiseError
from rollwise.models.adapter_names import ROWS
from rollwise.models.head import Head
from rollwise.models.original import Original
from rollwise.models.settings import EngineSettings
from rollwise.models.token_rows import tokens_in
from rollwise.models.vision import TUNED, Vision, stock_inputs, tower
from rollwise.models.vocabulary import vocabulary_size
from rollwise.tree import Segment


@dataclass(eq=False)
class LoadedModel:
    model: Any
    """The transformers model, with LoRA layers inside it where there is an adapter."""
    tokenizer: Any
    stop_ids: frozenset[int]
    dtype: torch.dtype
    """The precision of arithmetic, which the weights may exceed."""
    settings: EngineSettings
    adapter: Any = None
    """The peft wrapper around `model`."""
    processor: Any = None
    """A vision model's, if there are pictures."""
    has_tower: bool = False
    """Whether it was loaded with its towers, as Gemma 3 and 4 are for text alone too."""
    original: Original = field(default_factory=Original)
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    unrounded: Mapping[str, Tensor] = field(default_factory=dict)
    """Samples of the weights as they were loaded, where they are held in float16 or in four bits."""
    own_attention: str = "eager"
    """The implementation that transformers chose for it."""
    version: int = 0
    """The number of optimiser steps so far."""

    @functools.cached_property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def vocabulary(self) -> int:
        return vocabulary_size(self.model)

    @property
    def trained_tokens(self) -> list[int]:
        """Those whose rows of the embedding and the head are trained beside the adapter."""
        return tokens_in(self.adapter.active_peft_config.trainable_token_indices) if self.adapter else []

    @functools.cached_property
    def head(self) -> Head:
        return Head.of(self.model)

    @functools.cached_property
    def vision(self) -> Vision | None:
        return Vision(self.model) if self.model.config.model_type in TUNED else None

    @functools.cached_property
    def language(self) -> list[torch.nn.Module]:
        """All modules but those that only see pictures."""
        seeing = set(tower(self.model)) if self.has_tower else ()
        return [module for module in self.model.modules() if module not in seeing]

    @functools.cached_property
    def has_experts(self) -> bool:
        return any("experts" in name for name, _ in self.model.named_modules())

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def last_norm(self) -> list[torch.nn.Parameter]:
        """The trained weights of the norm between the last layer and the head."""
        norms = [module for module in self.model.get_decoder().children() if "Norm" in type(module).__name__]
        return [weight for norm in norms[-1:] for weight in norm.parameters() if weight.requires_grad]

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Rows of tokens that were not trained keep the model's values."""
        trainable = {name: own for name, own in self.trainable().items() if name in weights or ROWS not in name}
        if odd := sorted(trainable.keys() ^ weights.keys()):
            raise RollwiseError(f"The saved weights do not fit this model: only one of them has {odd[0]}.")
        for name, weight in trainable.items():
            weight.copy_(weights[name])

    def attend_by(self, implementation: str) -> None:
        """A vision tower keeps its own attention."""
        self.model.set_attn_implementation({"text_config": implementation} if self.has_tower else implementation)

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """The model with the attention that transformers gave it, so that `generate` and plain calls work."""
        current = self.model.config.get_text_config()._attn_implementation
        if current == self.own_attention:
            yield
            return
        self.attend_by(self.own_attention)
        try:
            yield
        finally:
            self.attend_by(current)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def flat_logits(
        self, tokens: Tensor, last: int, root: Segment | None = None, routers: list[Tensor] | None = None
    ) -> Tensor:
        """The logits at the `last` positions of one plain sequence that starts at `root`, by the stock model."""
        inputs: dict[str, Any] = stock_inputs(root, 1, len(tokens), self.device)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = last
        with self.autocast():
            output = self.call(self.model, routers, input_ids=tokens[None], **inputs)
        return output.logits[0, -last:]  # type: ignore[no-any-return]

    @functools.cached_property
    def without_routers(self) -> dict[str, bool]:
        """The argument that keeps a model from computing the router loss that its configuration asks for."""
        is_asked = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        return {"output_router_logits": False} if is_asked else {}

    def call(self, model: Any, routers: list[Tensor] | None, **inputs: Any) -> Any:
        """A forward pass of the model or a twin of it. `routers` receives each layer's router logits."""
        if routers is None:
            return model(**inputs, use_cache=False, **self.without_routers)
        output = model(**inputs, use_cache=False, output_router_logits=True)
        routers.extend(logits.flatten(0, -2) for logits in output.router_logits)
        return output
