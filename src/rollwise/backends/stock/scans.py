"""Short convolutions and recurrent layers, which carry a state of one size along a path.

transformers has no interface for them as it has for attention. But each family's file calls them by the same few
names, with the arguments of the model's own call. So those names are wrapped, and a call with a plan goes to it.
"""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollwise.backends.stock.attention import Layer, Plan
from rollwise.tree import Segment

EPSILON = 1e-6  # of the delta rule's norms

# From the size of a chunk, the runs' first states and a recurrence's `inputs` as [runs, tokens, ...]: the outputs, and
# the last states.
Chunked = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Convolution:
    """Each channel of a token becomes a weighted sum over that token and the few before it, which are the state."""

    x: Tensor
    """[tokens, channels]"""
    weight: Tensor
    """[channels, width], the oldest token first."""
    bias: Tensor | None
    has_silu: bool
    index: int = 0
    """Its layer's place in a fused decoder."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        channels, width = self.weight.shape
        return width - 1, channels


@dataclass(frozen=True)
class Recurrence:
    """Mamba 2, and the gated delta rule. A head's state S is [key_dim, value_dim], and each token does

        S = exp(decay) S + rate * key value^T
        output = S^T query

    The delta rule takes keys of length 1 and queries of length 1 / sqrt(key_dim). It writes only the part of the value
    that the decayed state does not recall for that key.
    """

    query: Tensor
    """[tokens, key_heads, key_dim], like `key`. Neighbouring heads share one."""
    key: Tensor
    value: Tensor
    """[tokens, heads, value_dim]"""
    decay: Tensor
    """[tokens, heads], like `rate`."""
    rate: Tensor
    is_delta: bool
    chunked: Chunked
    """The scan of transformers, which uses flash-linear-attention or mamba-ssm where they are installed."""
    index: int = 0

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """A token whose inputs are all zero leaves the state as it is."""
        return self.query, self.key, self.value, self.decay, self.rate

    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each token has a state of its own. Returns the outputs and the new states."""
        query, key, value, decay, rate = (x.float() for x in self.inputs)
        if self.is_delta:
            query, key = (x * (x.square().sum(2, keepdim=True) + EPSILON).rsqrt() for x in (query, key))
            query = query * query.shape[2] ** -0.5
        query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1)[:, :, None] for x in (query, key))
        states = states * decay.exp()[:, :, None, None]
        written = value[:, :, None] - key @ states if self.is_delta else value[:, :, None]
        states = states.addcmul(key.mT, rate[:, :, None, None] * written)
        return (query @ states).squeeze(2).to(self.value.dtype), states


Scan = Convolution | Recurrence


class Scans(Protocol):
    def scan(self, layer: Scan) -> Tensor:
        """The layer's output, in the shape of its `x` or `value`. Each token goes on from the state of its path."""


@dataclass(frozen=True)
class Hybrid:
    """The plan for a model that has such layers beside its attention."""

    attention: Plan
    scans: Scans

    @property
    def runs(self) -> Sequence[tuple[Segment, int]]:
        return self.attention.runs

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return self.attention.attend(query, key, value, layer)


def route_scans(model: nn.Module) -> None:
    """Wrap the functions that the model's layers call. Without a plan they do what they did."""
    if not next(model.parameters()).is_cuda:
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_of_use_without_cuda)
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, on_tree in _ON_TREES.items():
            stock = vars(file).get(name)
            if stock is not None and not isinstance(stock, _Routed):
                setattr(file, name, _Routed(stock, on_tree))


def delta_rule_chunked(stock: Callable[..., Any], chunk: int, states: Tensor, *inputs: Tensor) -> Any:
    query, key, value, decay, rate = inputs
    options = {"chunk_size": chunk, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    return stock(query, key, value, g=decay, beta=rate, initial_state=states, **options)


def _is_of_use_without_cuda(record: logging.LogRecord) -> bool:
    """transformers asks for packages that only a GPU can run."""
    return "reference PyTorch implementation" not in record.getMessage()


class _Routed:
    def __init__(self, stock: Callable[..., Any], on_tree: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock)
        self._stock = stock
        self._on_tree = on_tree

    def __call__(self, *args: Any, tree_plan: Hybrid | None = None, **kwargs: Any) -> Any:
        if tree_plan is None:
            return self._stock(*args, **kwargs)
        return self._on_tree(tree_plan.scans, self._stock, *args, **kwargs)


def _convolve(
    scans: Scans,
    stock: Callable[..., Any],
    x: Tensor,  # [1, channels, tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation != 1 or activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"its convolution has a dilation of {dilation} and the activation {activation}")
    return scans.scan(Convolution(x[0].T, weight, bias, has_silu=activation is not None)).T[None]


def _delta_rule(
    scans: Scans,
    stock: Callable[..., Any],
    query: Tensor,  # [1, tokens, heads, dim]
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise NotImplementedError("its delta rule takes keys of any length")
    chunked = functools.partial(delta_rule_chunked, stock)
    return scans.scan(Recurrence(query[0], key[0], value[0], g[0], beta[0], True, chunked))[None], None


def _mamba2(
    scans: Scans,
    stock: Callable[..., Any],
    value: Tensor,  # [1, tokens, heads, dim]
    steps: Tensor,
    decay_rates: Tensor,
    key: Tensor,
    query: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if z is not None or not dt_softplus:
        raise NotImplementedError("its scan is not that of Mamba 2")

    def chunked(chunk: int, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, _, rate = inputs
        options = {"chunk_size": chunk, "initial_states": states.mT.contiguous(), "return_final_states": True}
        out, states = stock(value, rate, decay_rates, key, query, **options)
        return out, states.mT

    rate = F.softplus(steps[0].float() + dt_bias).clamp(*dt_limit)
    out = scans.scan(Recurrence(query[0], key[0], value[0], rate * decay_rates, rate, False, chunked))
    return torch.addcmul(out, value, D[:, None])


_ON_TREES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
