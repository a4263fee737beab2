"""Attention over the cache's pages in place, for one new token of each row. `reads.py` plans the work.

A CUDA graph keeps the addresses of a kernel's arguments, and the cache is allocated anew for each rollout. So the
cache and the plan are not arguments: `pools` and `tables` hold their addresses, which the kernels follow.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollwise.backends import kv_cache
from rollwise.backends.stock.attention import Layer

PAGE = tl.constexpr(kv_cache.PAGE)
UNSEEN = tl.constexpr(-1e30)  # a finite score, so that a query that sees nothing yields no NaN

# The places in `tables`: the arrays of `Reads`, and two that receive each part's result.
BOUNDS, TASKS, PAGES, READERS, PARTS, OUTPUTS, SUMS = map(tl.constexpr, range(7))

_PROGRAMS = {"cuda": 512, "cpu": 1}  # at least: about as many as run at once. Each takes its share of the tasks.
_SMALLEST_TILE = 16  # of a matmul


def store(key: Tensor, value: Tensor, slots: Tensor, pools: Tensor) -> None:
    """Write [rows, kv_heads, dim] keys and values to their slots. A negative slot takes nothing."""
    rows, heads, key_dim = key.shape
    _store[(rows,)](key.contiguous(), value.contiguous(), slots, pools, heads, key_dim, value.shape[2])


def attend(
    query: Tensor, value: Tensor, positions: Tensor, pools: Tensor, tables: Tensor, layer: Layer, readers: int
) -> Tensor:
    """The [rows, heads, dim] output. `value` gives only its shape, and a task has at most this many `readers`."""
    rows, heads, key_dim = query.shape
    _, kv_heads, value_dim = value.shape
    query = query.contiguous()
    width = _tile(max(key_dim, value_dim))
    # Five stages fetch two pages ahead, since a page's number is loaded first. Wide pages would not fit.
    line = width * query.element_size()
    stages = 5 if line <= 256 else 2 if line <= 512 else 1
    for kind, most in enumerate((readers, 1)):
        _attend[(kv_heads, max(triton.cdiv(_PROGRAMS[query.device.type], kv_heads), rows // most))](
            query,
            positions,
            pools,
            tables,
            layer.scale,
            KIND=kind,
            WINDOW=layer.window,
            SOFTCAP=layer.softcap,
            HEADS=heads,
            KV_HEADS=kv_heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            LANES=_tile(most * heads // kv_heads),
            WIDTH=width,
            num_stages=stages,
            num_warps=4 if width <= 256 else 8,
        )
    out = query.new_empty(rows, heads, value_dim)
    _merge[(rows, heads)](out, tables, layer.sinks, heads, value_dim, _tile(value_dim), num_warps=2)
    return out


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())


@triton.jit
def follow(address, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _store(key, value, slots, pools, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot >= 0:
        _store_row(key + row * HEADS * KEY_DIM, pools, slot, HEADS, KEY_DIM)
        _store_row(value + row * HEADS * VALUE_DIM, pools + 1, slot, HEADS, VALUE_DIM)


@triton.jit
def _store_row(source, address, slot, HEADS: tl.constexpr, DIM: tl.constexpr):
    pool = follow(address, source.dtype.element_ty)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dim = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    real = (head < HEADS) & (dim < DIM)
    target = pool + ((slot // PAGE * HEADS + head) * PAGE + slot % PAGE) * DIM + dim
    tl.store(target, tl.load(source + head * DIM + dim, real), real)


@triton.jit
def _attend(
    query,
    positions,
    pools,
    tables,
    scale,
    KIND: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One head of keys. Each lane is a query: one of a task's rows, with one of the heads that share the key."""
    bounds = follow(tables + BOUNDS, tl.int32) + KIND
    first_task = tl.load(bounds) + tl.program_id(1)
    end_task = tl.load(bounds + 1)
    if first_task >= end_task:
        return
    keys = follow(pools, query.dtype.element_ty)
    values = follow(pools + 1, query.dtype.element_ty)
    tasks = follow(tables + TASKS, tl.int32)
    pages = follow(tables + PAGES, tl.int32)
    readers = follow(tables + READERS, tl.int32)
    outputs = follow(tables + OUTPUTS, tl.float32)
    sums = follow(tables + SUMS, tl.float32)

    kv_head = tl.program_id(0)
    lane = tl.arange(0, LANES)
    head = kv_head * (HEADS // KV_HEADS) + lane % (HEADS // KV_HEADS)
    dim = tl.arange(0, WIDTH)[None, :]
    offset = tl.arange(0, PAGE)
    for task in range(first_task, end_task, tl.num_programs(1)):
        reader = tl.load(tasks + 4 * task + 2) + lane // (HEADS // KV_HEADS)
        real = reader < tl.load(tasks + 4 * task + 3)
        row = tl.load(readers + 2 * reader, real, 0)
        position = tl.load(positions + row).to(tl.int32)[:, None]
        q = tl.load(query + (row * HEADS + head)[:, None] * KEY_DIM + dim, real[:, None] & (dim < KEY_DIM), 0.0)
        earliest = tl.min(tl.where(real[:, None], position, tl.max(position)))

        top = tl.full([LANES], UNSEEN, tl.float32)
        total = tl.full([LANES], 0, tl.float32)
        out = tl.full([LANES, WIDTH], 0, tl.float32)
        for index in range(tl.load(tasks + 4 * task), tl.load(tasks + 4 * task + 1)):
            page = tl.load(pages + 3 * index).to(tl.int64)
            key_position = (tl.load(pages + 3 * index + 1) + offset)[None, :]
            filled = offset < tl.load(pages + 3 * index + 2)
            if WINDOW is not None:  # what no reader sees is not fetched
                filled &= tl.load(pages + 3 * index + 1) + offset > earliest - WINDOW
            token = ((page * KV_HEADS + kv_head) * PAGE + offset)[:, None]
            k = tl.load(keys + token * KEY_DIM + dim, filled[:, None] & (dim < KEY_DIM), 0.0)
            v = tl.load(values + token * VALUE_DIM + dim, filled[:, None] & (dim < VALUE_DIM), 0.0)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFTCAP is not None:
                scores = SOFTCAP * (2 / (1 + tl.exp(scores * (-2 / SOFTCAP))) - 1)  # tanh
            visible = filled[None, :] & (key_position <= position)
            if WINDOW is not None:
                visible &= key_position > position - WINDOW
            scores = tl.where(visible, scores, UNSEEN)

            higher = tl.maximum(top, tl.max(scores, 1))
            decay = tl.exp(top - higher)
            weights = tl.exp(scores - higher[:, None])
            total = total * decay + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
            top = higher

        result = tl.load(readers + 2 * reader + 1, real, 0).to(tl.int64) * HEADS + head
        tl.store(outputs + result[:, None] * VALUE_DIM + dim, out / total[:, None], real[:, None] & (dim < VALUE_DIM))
        tl.store(sums + result, top + tl.log(total), real)


@triton.jit
def _merge(out, tables, sinks, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """One head of one row: the mean of its parts, weighted by their sums. A spare row has none, and gets zeros."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    parts = follow(tables + PARTS, tl.int32) + row
    outputs = follow(tables + OUTPUTS, tl.float32)
    sums = follow(tables + SUMS, tl.float32)
    dim = tl.arange(0, WIDTH)

    top = tl.full([], UNSEEN, tl.float32)
    total = tl.full([], 0, tl.float32)
    if sinks is not None:  # a part whose output is zero
        top = tl.load(sinks + head).to(tl.float32)
        total += 1
    mean = tl.full([WIDTH], 0, tl.float32)
    end = tl.load(parts + 1)
    for start in range(tl.load(parts), end, 16):
        part = start + tl.arange(0, 16)
        result = part.to(tl.int64) * HEADS + head
        log_sums = tl.load(sums + result, part < end, float("-inf"))
        output = tl.load(outputs + result[:, None] * DIM + dim, (part < end)[:, None] & (dim < DIM), 0.0)
        higher = tl.maximum(top, tl.max(log_sums, 0))
        decay = tl.exp(top - higher)
        weights = tl.exp(log_sums - higher)
        total = total * decay + tl.sum(weights, 0)
        mean = mean * decay + tl.sum(weights[:, None] * output, 0)
        top = higher
    tl.store(out + (row * HEADS + head) * DIM + dim, mean / tl.maximum(total, 1.0), dim < DIM)
