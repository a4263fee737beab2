"""How much arithmetic a token costs in a model."""

from typing import Any


def active_weights(model: Any) -> float:
    """Those that a token is multiplied with. Experts are stacked in one tensor, and a token visits only some."""
    looked_up = model.get_input_embeddings().weight
    matrices = [weight for weight in model.parameters() if weight.ndim == 2 and weight is not looked_up]
    dense = sum(weight.numel() for weight in {*matrices, model.get_output_embeddings().weight})
    visited = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0
    experts = sum(visited * weight[0].numel() for weight in model.parameters() if weight.ndim == 3)
    return float(dense + experts)
