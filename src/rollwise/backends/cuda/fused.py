"""A decode step of Llama or Qwen. The linear layers are the model's own, so adapters and quantisation apply."""

from typing import Any

import torch
from torch import Tensor

from rollwise.backends.cuda.decode import PagedDecode
from rollwise.backends.cuda.kernels.layers import add_norm, rotate, swiglu
from rollwise.backends.stock.attention import Layer


def fused_step(model: Any, plan: PagedDecode, dtype: torch.dtype) -> Tensor:
    """The [rows, vocabulary] logits."""
    decoder = model.model
    residual = decoder.embed_tokens(plan.tokens).float()
    cos, sin = decoder.rotary_emb(residual, plan.positions[None])
    update = None
    for block in decoder.layers:
        residual, x = add_norm(residual, update, block.input_layernorm, dtype)
        update = _attention(block.self_attn, x, cos, sin, plan)
        residual, x = add_norm(residual, update, block.post_attention_layernorm, dtype)
        update = block.mlp.down_proj(swiglu(block.mlp.gate_proj(x), block.mlp.up_proj(x)))
    _, x = add_norm(residual, update, decoder.norm, dtype)
    return model.lm_head(x)  # type: ignore[no-any-return]


def _attention(module: Any, x: Tensor, cos: Tensor, sin: Tensor, plan: PagedDecode) -> Tensor:
    by_head = (len(x), -1, module.head_dim)
    query = rotate(module.q_proj(x).view(by_head), cos, sin, getattr(module, "q_norm", None))
    key = rotate(module.k_proj(x).view(by_head), cos, sin, getattr(module, "k_norm", None))
    layer = Layer(module.scaling, getattr(module, "sliding_window", None), None)
    out = plan.attend(query, key, module.v_proj(x).view(by_head), layer)
    return module.o_proj(out.flatten(1))  # type: ignore[no-any-return]
