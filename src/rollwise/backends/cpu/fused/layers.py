"""The layers of a fused decoder. Each reads the weights of the stock layer that it stands for."""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollwise.backends.cpu.fused.elementwise import Elementwise
from rollwise.backends.cpu.fused.matmuls import Blas
from rollwise.backends.cpu.fused.projection import Projection
from rollwise.backends.stock.attention import Layer, Plan
from rollwise.backends.stock.scans import Convolution, Hybrid, Recurrence, delta_rule_chunked

Angles = tuple[Tensor, Tensor]  # each token's cosines and sines


def linear_groups(layer: Any) -> list[list[nn.Module]]:
    """Those that read one input go together: into the mixer and out of it, and into the MLP and out of it."""
    if delta := getattr(layer, "linear_attn", None):
        mixer = [[delta.in_proj_qkv, delta.in_proj_z, delta.in_proj_b, delta.in_proj_a], [delta.out_proj]]
    else:
        attention = layer.self_attn
        mixer = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
    return [*mixer, [layer.mlp.gate_proj, layer.mlp.up_proj], [layer.mlp.down_proj]]


class Norm:
    def __init__(self, stock: Any, elementwise: Elementwise) -> None:
        self._weight = stock.weight
        self._norm = elementwise.norm
        self._is_centred = type(stock).__name__ == "Qwen3_5RMSNorm"  # its weight is added to 1
        self._epsilon = stock.eps if self._is_centred else stock.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(x, self._weight + 1 if self._is_centred else self._weight, self._epsilon)


class FusedLayer:
    def __init__(self, stock: Any, matmul: Blas, elementwise: Elementwise) -> None:
        self.projections = [Projection(group, matmul) for group in linear_groups(stock)]
        self._gate = elementwise.gate
        self._norms = [Norm(norm, elementwise) for norm in (stock.input_layernorm, stock.post_attention_layernorm)]
        delta = getattr(stock, "linear_attn", None)
        self._mixer = _DeltaRule(delta, elementwise) if delta else _Attention(stock.self_attn, elementwise)

    def __call__(self, x: Tensor, angles: Angles, plan: Plan) -> Tensor:
        into, out_of, up, down = self.projections
        before_mixer, before_mlp = self._norms
        x = out_of(self._mixer(into(before_mixer(x)), angles, plan), residual=x)
        return down(self._gate(up(before_mlp(x))), residual=x)


class _Attention:
    def __init__(self, stock: Any, elementwise: Elementwise) -> None:
        self._rotate = elementwise.rotate
        self._norms = (
            [Norm(norm, elementwise) for norm in (stock.q_norm, stock.k_norm)] if hasattr(stock, "q_norm") else []
        )
        self._dim = stock.head_dim
        self._heads = [stock.config.num_attention_heads, *[stock.config.num_key_value_heads] * 2]
        self._is_gated = stock.q_proj.out_features > self._heads[0] * self._dim  # each query has its gate beside it
        self._layer = Layer(stock.scaling, getattr(stock, "sliding_window", None), None, stock.layer_idx)

    def __call__(self, projected: Tensor, angles: Angles, plan: Plan) -> Tensor:
        heads = projected.view(len(projected), -1, self._dim)
        queries, keys, values = self._heads
        if self._norms:
            query, key, value = heads.split([heads.shape[1] - keys - values, keys, values], dim=1)
            if self._is_gated:
                query, gate = query.unflatten(1, (queries, 2)).unbind(2)
            heads = torch.cat([self._norms[0](query), self._norms[1](key), value], dim=1)
        heads = self._rotate(heads, *angles, queries + keys)
        query, key, value = heads.split_with_sizes(self._heads, dim=1)
        out = plan.attend(query, key, value, self._layer)
        return (out * gate.sigmoid() if self._is_gated else out).flatten(1)


class _DeltaRule:
    def __init__(self, stock: Any, elementwise: Elementwise) -> None:
        self._stock = stock
        self._norm = Norm(stock.norm, elementwise)
        self._gate = elementwise.gate
        self._chunked = functools.partial(
            delta_rule_chunked, sys.modules[type(stock).__module__].torch_chunk_gated_delta_rule
        )

    def __call__(self, projected: Tensor, angles: Angles, plan: Plan) -> Tensor:
        assert isinstance(plan, Hybrid)
        stock = self._stock
        x, gate, rate, step = projected.split([stock.conv_dim, stock.value_dim, *[stock.num_v_heads] * 2], dim=1)
        x = plan.scans.scan(Convolution(x, stock.conv1d.weight[:, 0], None, True, stock.layer_idx))
        query, key, value = x.split([stock.key_dim, stock.key_dim, stock.value_dim], dim=1)
        query, key = (own.unflatten(1, (stock.num_k_heads, -1)) for own in (query, key))
        value = value.unflatten(1, (stock.num_v_heads, -1))
        decay = -stock.A_log.exp() * F.softplus(step + stock.dt_bias)
        out = plan.scans.scan(
            Recurrence(query, key, value, decay, rate.sigmoid(), True, self._chunked, stock.layer_idx)
        )
        return self._gate(torch.cat([gate, self._norm(out).flatten(1)], dim=1))
