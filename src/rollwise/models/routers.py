"""The load-balancing loss of a mixture of experts, by the model's own function."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from torch import Tensor

from rollwise.errors import RollwiseError

RouterLogits = Sequence[Tensor]  # [tokens, experts], for each layer that has experts


@dataclass(frozen=True)
class RouterLoss:
    weight: float
    function: Callable[..., Tensor]
    top_k: int

    @classmethod
    def of(cls, model: Any, setting: float | Literal["model"] | None) -> Self | None:
        """For `loss.router_aux`. Like transformers, it adds none by default without `output_router_logits`."""
        text = model.config.get_text_config()
        own = getattr(text, "router_aux_loss_coef", None) or getattr(text, "aux_loss_coef", 0)
        is_asked = setting == "model" or (setting is None and getattr(text, "output_router_logits", False))
        weight = own if is_asked else setting
        if not weight:
            return None
        function = getattr(sys.modules[type(model.get_decoder()).__module__], "load_balancing_loss_func", None)
        if function is None:
            if is_asked:  # the stock model adds none either
                return None
            raise RollwiseError(f"A {text.model_type} model has no load-balancing loss. Unset loss.router_aux.")
        top_k = getattr(model, "num_experts_per_tok", None) or text.num_experts_per_tok
        return cls(float(weight), function, top_k)

    def __call__(self, logits: RouterLogits) -> Tensor:
        """Of one sequence, without the weight."""
        return self.function(tuple(logits), num_experts=logits[0].shape[-1], top_k=self.top_k)
