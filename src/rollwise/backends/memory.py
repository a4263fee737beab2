"""How a device's memory is shared out between the sampler's cache and the learner's activations."""

from typing import Any, Literal

import torch
from torch import nn

from rollwise.backends.state_cache import FEWEST_SLOTS
from rollwise.backends.stock.packed import block_size
from rollwise.models.host_memory import address_space_left
from rollwise.models.memory import GIB, Machine
from rollwise.models.settings import EngineSettings

Extent = Literal["nothing", "cheap", "all"]  # of the activations, what the backward pass computes again

_WITHOUT_KEYS = ("linear_attention", "conv", "mlp", "moe")  # kinds of layer
_MOST_GAIN = 6  # masks and copies of keys grow with a batch, whatever is recomputed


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


def room_for_keys(cache: int, states: int) -> int:
    """What the states' bytes leave of the `cache`. It is at least half, even where their fewest slots take more."""
    return max(cache - states, cache // 2)


def cached_bytes(model: Any, dtype: torch.dtype) -> tuple[int, int]:
    """One token's keys and values, and one row's states, from an outline. A loaded model's are in its `Layers`."""
    text = model.config.get_text_config()
    layers = _layers(model.config)
    own = layers[: len(layers) - (getattr(text, "num_kv_shared_layers", None) or 0)]
    numbers = sum(2 * _key_heads(layer) * _head_dim(layer) for kind, layer in own if kind not in _WITHOUT_KEYS)
    return numbers * dtype.itemsize, sum(map(_state_numbers, model.get_decoder().modules())) * torch.float32.itemsize


def activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """About what an average layer keeps of one token for the backward pass."""
    layers = _layers(config)
    return sum(_activation_bytes(kind, layer, dtype) for kind, layer in layers) // len(layers)


def copied_key_bytes(config: Any, dtype: torch.dtype, path: int) -> int:
    """What masked attention on a GPU adds to that. Each block of queries copies the keys and values before it."""
    layers = _layers(config)
    attending = [layer for kind, layer in layers if kind not in _WITHOUT_KEYS]
    numbers = sum(2 * getattr(layer, "num_attention_heads", 0) * _head_dim(layer) for layer in attending) / len(layers)
    middle = path // 2
    return int(numbers * dtype.itemsize * middle / block_size(middle, "cuda"))


def kept_bytes(config: Any, layer: int, recomputed: Extent) -> float:
    """What the whole model keeps of one token, if a layer's activations take `layer` bytes."""
    text = config.get_text_config()
    if recomputed == "all":
        return float(2 * layer + text.num_hidden_layers * text.hidden_size * 4)
    return float(text.num_hidden_layers * layer * (3 / 4 if recomputed == "cheap" else 1))


def batch_tokens(settings: EngineSettings, config: Any, machine: Machine) -> int:
    """The learner's token budget. On a CPU, more than about 2 GiB of activations buys no speed."""
    if settings.batch_tokens:
        return settings.batch_tokens
    budget = machine.total // 4 if machine.kind == "cuda" else min(2 * GIB, machine.total // 6)
    per_token = kept_bytes(config, activation_bytes(config, machine.dtype), "nothing")
    return int(min(max(budget // per_token, 512), 32768))


def recomputed_tokens(settings: EngineSettings, config: Any, machine: Machine) -> int:
    """The tokens that fit the budget's memory if each layer is computed again; or 0, if the settings rule that out."""
    if settings.batch_tokens or settings.checkpointing == "never":
        return 0
    layer = activation_bytes(config, machine.dtype)
    gain = kept_bytes(config, layer, "nothing") / kept_bytes(config, layer, "all")
    return int(min(gain, _MOST_GAIN) * batch_tokens(settings, config, machine))


def extent(settings: EngineSettings, device: str, tokens: int, budget: int) -> Extent:
    """What an MLP does between its products is cheap, and is a quarter of the activations."""
    if settings.checkpointing != "auto":
        return "all" if settings.checkpointing == "always" else "nothing"
    if tokens > budget:
        return "all"
    return "cheap" if device == "cpu" and 2 * tokens > budget else "nothing"


def _layers(config: Any) -> list[tuple[str, Any]]:
    """Each one's kind and configuration. Sizes may differ between layers, as those of Gemma 4's heads do."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * len(text.per_layer_config)
    return list(zip(kinds, text.per_layer_config, strict=False))


def _head_dim(text: Any) -> int:
    return int(getattr(text, "head_dim", None) or text.hidden_size // getattr(text, "num_attention_heads", 1))


def _key_heads(text: Any) -> int:
    return int(getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1))


def _state_numbers(module: Any) -> int:
    if isinstance(module, nn.Conv1d):
        return (module.kernel_size[0] - 1) * module.in_channels
    if hasattr(module, "head_k_dim"):  # the gated delta rule
        return int(module.num_v_heads * module.head_k_dim * module.head_v_dim)
    return int(module.intermediate_size * module.ssm_state_size) if hasattr(module, "ssm_state_size") else 0


def _activation_bytes(kind: str, text: Any, dtype: torch.dtype) -> int:
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    inner = max(inner) if isinstance(inner, list) else inner
    if experts := getattr(text, "num_experts_per_tok", None):  # each that a token visits has its own input and output
        inner = experts * (getattr(text, "moe_intermediate_size", inner) + text.hidden_size // 2)
    elif getattr(text, "enable_moe_block", False):  # Gemma 4's experts lie beside a dense MLP
        inner += text.top_k_experts * (text.moe_intermediate_size + text.hidden_size // 2)
    kept = 4 * 4 * text.hidden_size + dtype.itemsize * (4 * text.hidden_size + 4 * inner)
    if kind == "linear_attention":
        values = getattr(text, "linear_num_value_heads", 0) * getattr(text, "linear_value_head_dim", 0)
        return int(kept + (values or 2 * text.hidden_size) * (4 * 5 + dtype.itemsize * 9))
    if kind == "conv":
        return int(kept + dtype.itemsize * 7 * text.hidden_size)
    heads = getattr(text, "num_attention_heads", 1)
    kept += dtype.itemsize * 3 * heads * _head_dim(text)
    if text.model_type.startswith(("qwen3", "gemma3", "gemma4", "lfm2")):  # queries and keys have their own norms
        kept += (4 + dtype.itemsize) * (heads + _key_heads(text)) * _head_dim(text)
    return int(kept)
