"""Prefill on FlashAttention: one gather from the cache and one kernel for all spans."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from rollwise.backends.cuda.varlen import Chain, Varlen, flash_attends
from rollwise.backends.kv_cache import PAGE, KVCache, Span
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.paged_attention import Prefill, slots_of


class VarlenPrefill(Prefill):
    def __init__(self, cache: KVCache, spans: Sequence[Span]) -> None:
        super().__init__(cache, spans)
        chains = [_chain(list(own)) for _, own in itertools.groupby(spans, lambda span: span.entry)]
        self._varlen = Varlen(chains, cache.device, _from_pages)

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        read = self._varlen.attend if flash_attends(keys, values, layer) else super()._read
        return read(query, keys, values, layer)


def _chain(spans: Sequence[Span]) -> Chain:
    """Of consecutive spans of one entry."""
    end = spans[-1].position + len(spans[-1].tokens)
    return Chain(end - spans[0].position, slots_of(spans[-1].entry)[:end])


def _from_pages(pool: Tensor, slots: Tensor) -> Tensor:
    return pool[slots // PAGE, :, slots % PAGE]
