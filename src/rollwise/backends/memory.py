"""How a device's memory is shared out between the sampler's cache and the learner's activations."""

from typing import Any, Literal

import torch

from rollwise.backends.state_cache import FEWEST_SLOTS
from rollwise.models.host_memory import address_space_left
from rollwise.models.memory import GIB, Machine
from rollwise.models.settings import EngineSettings

Extent = Literal["nothing", "cheap", "all"]  # of the activations, what the backward pass computes again


def cache_bytes(settings: EngineSettings, machine: Machine, taken: float) -> int:
    """On CUDA it is most of what is not yet `taken`. MPS takes its pages up front, and a CPU as they are used."""
    if settings.cache_gb:
        return int(settings.cache_gb * GIB)
    if machine.kind == "cuda":
        return int(0.7 * max(machine.total - taken, 0))
    share = machine.total // (4 if machine.kind == "cpu" else 8)
    return int(min(share, address_space_left() / 2))


def state_slots(settings: EngineSettings, cache: float, state_bytes: int) -> int:
    """Recurrent states take up to half of the `cache`'s bytes, and keys and values the rest."""
    return max(min(4 * settings.max_rows, int(cache / 2 / state_bytes)), FEWEST_SLOTS) if state_bytes else 0


def activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """About what an average layer keeps of one token for the backward pass."""
    layers = layer_configs(config)
    return sum(_activation_bytes(layer, dtype) for layer in layers) // len(layers)


def layer_configs(config: Any) -> list[Any]:
    """Sizes may differ between layers, as Gemma 4's heads do, and then the whole model's configuration has none."""
    return list(config.get_text_config().per_layer_config)


def _activation_bytes(text: Any, dtype: torch.dtype) -> int:
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    inner = max(inner) if isinstance(inner, list) else inner
    if experts := getattr(text, "num_experts_per_tok", None):  # each that a token visits has its own input and output
        inner = experts * (getattr(text, "moe_intermediate_size", inner) + text.hidden_size // 2)
    elif getattr(text, "enable_moe_block", False):  # Gemma 4's experts lie beside a dense MLP
        inner += text.top_k_experts * (text.moe_intermediate_size + text.hidden_size // 2)
    heads = getattr(text, "num_attention_heads", 1)
    head = getattr(text, "head_dim", None) or text.hidden_size / heads
    kept = 4 * 4 * text.hidden_size + dtype.itemsize * (4 * text.hidden_size + 3 * heads * head + 4 * inner)
    if text.model_type.startswith(("qwen3", "gemma3", "gemma4")):  # queries and keys have norms of their own
        kept += (4 + dtype.itemsize) * (heads + text.num_key_value_heads) * head
    return int(kept)


def batch_tokens(settings: EngineSettings, config: Any, machine: Machine) -> int:
    """The learner's token budget. On a CPU, more than about 2 GiB of activations buys no speed."""
    if settings.batch_tokens:
        return settings.batch_tokens
    budget = machine.total // 4 if machine.kind == "cuda" else min(2 * GIB, machine.total // 6)
    per_token = activation_bytes(config, machine.dtype) * config.get_text_config().num_hidden_layers
    return int(min(max(budget // per_token, 512), 32768))


def extent(settings: EngineSettings, device: str, tokens: int, budget: int) -> Extent:
    """What an MLP does between its products is cheap, and is a quarter of the activations."""
    if settings.checkpointing != "auto":
        return "all" if settings.checkpointing == "always" else "nothing"
    if tokens > budget:
        return "all"
    return "cheap" if device == "cpu" and 2 * tokens > budget else "nothing"
