"""The attention function that stock models call. A plan, passed with each batch, says who sees whom."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from rollwise.tree import Segment

IMPLEMENTATION = "rollwise_tree"

# Models hand these on to their attention, and it is the same whatever they are.
_INCIDENTAL = ("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "output_")


@dataclass(frozen=True, slots=True)
class Layer:
    """What a layer asks of its attention."""

    scale: float
    window: int | None
    softcap: float | None
    index: int = 0
    """Its place in a fused decoder."""
    sinks: Tensor | None = None
    """For each head, a logit that takes its share of the softmax and adds no value."""

    def refuse(self, backend: str, *features: str) -> None:
        if asked := [feature for feature in features if getattr(self, feature) is not None]:
            raise NotImplementedError(f"{backend} has no {asked[0]}")


class Plan(Protocol):
    @property
    def runs(self) -> Sequence[tuple[Segment, int]]:
        """Whose tokens the batch holds, and how many, in order."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Map [tokens, heads, dim] queries and [tokens, kv_heads, dim] keys and values to the output."""
        ...


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_plan: Plan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    others |= {"attention_mask": attention_mask, "dropout": dropout or None}
    unknown = [name for name, given in others.items() if given is not None and not name.startswith(_INCIDENTAL)]
    if unknown:
        raise NotImplementedError(f"its attention takes {unknown[0]}, which tree attention does not know")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise NotImplementedError("its attention is not causal")
    layer = Layer(scaling or query.shape[-1] ** -0.5, sliding_window, softcap or None, sinks=s_aux)
    # Under autocast the rotary embedding leaves queries and keys in float32, and values in bfloat16.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return tree_plan.attend(query, key, value, layer).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask to add to scores. It is finite, so that a query that sees nothing yields no NaN."""
    lowest = max(-1e30, torch.finfo(dtype).min)
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, lowest)


def within(window: int | None, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Whether a key is no later than a query, and within the layer's window. The arguments broadcast."""
    visible = key_positions <= query_positions
    return visible if window is None else visible & (key_positions > query_positions - window)


def scores(query: Tensor, key: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """Attention logits written out, in float32, for what the fused kernels cannot do."""
    with torch.autocast(query.device.type, enabled=False):  # Qwen's are too large for bfloat16's few digits
        logits = query.float() @ key.float().mT * layer.scale
    if layer.softcap:
        logits = torch.tanh(logits / layer.softcap) * layer.softcap
    return logits + mask


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """Attention in the layout of `Plan.attend`, with a [queries, keys] bias."""
    if layer.sinks is not None:
        return _with_sinks(query, key, value, mask, layer)
    query, key, value = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    if layer.softcap or query.device.type != "cpu":  # with a mask, only the CPU kernel shares heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    if layer.softcap:
        out = scores(query, key, mask, layer).softmax(-1).to(value.dtype) @ value
    else:
        shared = query.shape[1] != key.shape[1]
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=shared)
    return out.squeeze(0).transpose(0, 1)


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """The sink is one more key, with a value of zero, so that PyTorch's fused kernels serve.

    Only that key reads a new channel of the queries, which holds each head's logit.
    """
    assert layer.sinks is not None
    layer.refuse("attention with sinks", "softcap")
    channel = query.shape[2]
    wider = (0, 8)  # the kernels take multiples of 8 channels
    query = F.pad(query, wider)
    query[:, :, channel] = layer.sinks / layer.scale
    keys, values = (F.pad(x, (*wider, 0, 0, 0, 1)) for x in (key, value))
    keys[-1, :, channel] = 1
    out = masked_attention(query, keys, values, F.pad(mask, (0, 1)), replace(layer, sinks=None))
    return out[:, :, : value.shape[2]]
