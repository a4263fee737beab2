"""The draws of `backends/sampling.py`, from the same noise, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollwise.backends.sampling import block_width

LOWEST = tl.constexpr(-1e30)  # stands for the largest logit of a block in which all are -inf

_TILE = 8  # blocks of the vocabulary that one program sums


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each seed a token from the row at its place, its log-prob and the row's entropy.

    A logit that is NaN gives a log-prob that is.
    """
    rows, vocabulary = logits.shape
    width = block_width(vocabulary)
    blocks = triton.cdiv(vocabulary, width)
    logits = logits.contiguous()
    summaries = logits.new_empty(rows, 3, blocks, dtype=torch.float32)
    _summarise[(rows, triton.cdiv(blocks, _TILE))](summaries, logits, temperatures, vocabulary, width, blocks, _TILE)
    count = len(seeds)
    drawn = seeds.new_empty(count), temperatures.new_empty(count), temperatures.new_empty(count)
    _draw[(count,)](*drawn, summaries, logits, temperatures, seeds, places, vocabulary, width, blocks)
    return drawn


@triton.jit
def _scaled(logits, row, token, temperature, VOCABULARY: tl.constexpr):
    at = row.to(tl.int64) * VOCABULARY + token
    x = tl.load(logits + at, token < VOCABULARY, float("-inf")).to(tl.float32)
    return x / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _summarise(
    summaries,
    logits,
    temperatures,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
):
    """For each block its largest logit; and, with x a logit less that, the sums of exp(x) and of x exp(x)."""
    row = tl.program_id(0)
    block = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = _scaled(logits, row, block[:, None] * WIDTH + tl.arange(0, WIDTH), tl.load(temperatures + row), VOCABULARY)
    top = tl.maximum(tl.max(x, 1), LOWEST)
    x -= top[:, None]
    weights = tl.exp(x)
    summary = summaries + row * 3 * BLOCKS + block
    tl.store(summary, top, block < BLOCKS)
    tl.store(summary + BLOCKS, tl.sum(weights, 1), block < BLOCKS)
    tl.store(summary + 2 * BLOCKS, tl.sum(weights * tl.maximum(x, LOWEST), 1), block < BLOCKS)


@triton.jit
def _draw(
    tokens,
    logprobs,
    entropies,
    summaries,
    logits,
    temperatures,
    seeds,
    places,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    own = tl.program_id(0)
    row = tl.load(places + own)
    temperature = tl.load(temperatures + row)
    seed = tl.load(seeds + own).to(tl.uint64, bitcast=True)
    index = tl.arange(0, WIDTH)  # of a block, and then of a token in it; there are no more blocks than that

    summary = summaries + row * 3 * BLOCKS + index
    tops = tl.load(summary, index < BLOCKS, LOWEST)
    top = tl.max(tops, 0)
    shares = tl.exp(tops - top)
    masses = shares * tl.load(summary + BLOCKS, index < BLOCKS, 0.0)
    moments = shares * tl.load(summary + 2 * BLOCKS, index < BLOCKS, 0.0) + masses * (tops - top)
    total = tl.sum(masses, 0)
    block = tl.argmax(tl.where(temperature == 0, tops, masses / _exponential(seed, WIDTH + index)), 0)

    x = _scaled(logits, row, block * WIDTH + index, temperature, VOCABULARY)
    within = tl.argmax(tl.where(temperature == 0, x, tl.exp(x - top) / _exponential(seed, index)), 0)
    token = tl.minimum(
        block * WIDTH + within, VOCABULARY - 1
    )  # even after a NaN, the next step must be able to read it
    tl.store(tokens + own, token)
    tl.store(logprobs + own, _scaled(logits, row, token, temperature, VOCABULARY) - top - tl.log(total))
    tl.store(entropies + own, tl.maximum(tl.log(total) - tl.sum(moments, 0) / total, 0.0))


@triton.jit
def _exponential(seed, index):
    """The variates at these places of a SplitMix64 stream."""
    x = seed + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x ^= x >> 31
    return (-tl.log(((x >> 12).to(tl.float64) + 0.5) * 2.0**-52)).to(tl.float32)
