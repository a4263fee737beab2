"""One token of each row through a convolution or a recurrence. Its state is read and written once, in place.

`pool` holds the address of the layer's states, as in `attention.py`. A row with a negative slot has none.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollwise.backends.cuda.kernels.attention import follow
from rollwise.backends.stock import scans

EPSILON = tl.constexpr(scans.EPSILON)

_CHANNELS = 1024
_COLUMNS = 32  # of a state. They do not depend on each other.


def convolve(layer: scans.Convolution, slots: Tensor, pool: Tensor) -> Tensor:
    x = layer.x.contiguous()
    out = x.new_empty(x.shape)
    channels, width = layer.weight.shape
    _convolve[(len(x), triton.cdiv(channels, _CHANNELS))](
        out, x, layer.weight.contiguous(), layer.bias, slots, pool, layer.has_silu, channels, width, _CHANNELS
    )
    return out


def recur(layer: scans.Recurrence, slots: Tensor, pool: Tensor) -> Tensor:
    heads, key_dim, value_dim = layer.state_shape
    out = layer.value.new_empty(layer.value.shape)
    inputs = [x.contiguous() for x in layer.inputs]
    _recur[(len(out), heads, triton.cdiv(value_dim, _COLUMNS))](
        out, *inputs, slots, pool, layer.is_delta, layer.key.shape[1], heads, key_dim, value_dim, _COLUMNS
    )
    return out


@triton.jit
def _convolve(
    out,
    x,
    weight,
    bias,
    slots,
    pool,
    HAS_SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < CHANNELS
    slot = tl.load(slots + row)
    live = real & (slot >= 0)
    state = follow(pool, tl.float32) + slot * (WIDTH - 1) * CHANNELS + channel

    newer = tl.load(x + row * CHANNELS + channel, real, 0.0).to(tl.float32)
    total = newer * tl.load(weight + channel * WIDTH + WIDTH - 1, real, 0.0).to(tl.float32)
    for age in tl.static_range(1, WIDTH):
        place = WIDTH - 1 - age
        older = tl.load(state + place * CHANNELS, live, 0.0)
        total += older * tl.load(weight + channel * WIDTH + place, real, 0.0).to(tl.float32)
        tl.store(state + place * CHANNELS, newer, live)
        newer = older
    if bias is not None:
        total += tl.load(bias + channel, real, 0.0).to(tl.float32)
    if HAS_SILU:
        total /= 1 + tl.exp(-total)
    tl.store(out + row * CHANNELS + channel, total, real)


@triton.jit
def _recur(
    out,
    queries,
    keys,
    values,
    decays,
    rates,
    slots,
    pool,
    IS_DELTA: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some columns of one head's state."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    dim = tl.arange(0, triton.next_power_of_2(KEY_DIM))
    slot = tl.load(slots + row)
    live = (dim < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :] & (slot >= 0)
    at = follow(pool, tl.float32) + ((slot * HEADS + head) * KEY_DIM + dim[:, None]) * VALUE_DIM + column[None, :]

    shared = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + dim
    own = row * HEADS + head
    query = tl.load(queries + shared, dim < KEY_DIM, 0.0).to(tl.float32)
    key = tl.load(keys + shared, dim < KEY_DIM, 0.0).to(tl.float32)
    written = tl.load(values + own * VALUE_DIM + column, column < VALUE_DIM, 0.0).to(tl.float32)
    state = tl.load(at, live, 0.0) * tl.exp(tl.load(decays + own).to(tl.float32))
    if IS_DELTA:
        query *= tl.rsqrt((tl.sum(query * query, 0) + EPSILON) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)
        written -= tl.sum(state * key[:, None], 0)
    state += key[:, None] * (written * tl.load(rates + own).to(tl.float32))[None, :]
    tl.store(at, state, live)
    tl.store(out + own * VALUE_DIM + column, tl.sum(state * query[:, None], 0), column < VALUE_DIM)
