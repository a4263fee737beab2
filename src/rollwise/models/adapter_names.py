"""How peft names the weights that it adds to a model."""

ROWS = "trainable_tokens_delta"


def is_adapters(name: str) -> bool:
    """Whether a weight of this name is an adapter's, and not the model's own."""
    return any(part.startswith(("lora_", "trainable_tokens_")) for part in name.split("."))
