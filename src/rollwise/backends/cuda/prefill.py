"""Prefill on FlashAttention: one gather from the cache and one kernel for all spans."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rollwise.backends.cuda.transfer import upload
from rollwise.backends.cuda.varlen import Chain, Varlen
from rollwise.backends.kv_cache import PAGE, KVCache, Span
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.paged_attention import Writer, slots_of
from rollwise.tree import Segment


class VarlenPrefill:
    def __init__(self, cache: KVCache, spans: Sequence[Span]) -> None:
        self.runs: Sequence[tuple[Segment, int]] = [(span.entry.segment, len(span.tokens)) for span in spans]
        chains = [_chain(list(own)) for _, own in itertools.groupby(spans, lambda span: span.entry)]
        positions = [np.arange(span.position, span.position + len(span.tokens)) for span in spans]
        self.positions = upload(np.concatenate(positions), cache.device)
        self.tokens = upload(np.concatenate([span.tokens for span in spans], dtype=np.int64), cache.device)
        self._writer = Writer(cache, upload(np.concatenate([c.keys[-c.queries :] for c in chains]), cache.device))
        self._varlen = Varlen(chains, cache.device, _from_pages)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return self._varlen.attend(query, *self._writer.write(key, value), layer)


def _chain(spans: Sequence[Span]) -> Chain:
    """Of consecutive spans of one entry."""
    end = spans[-1].position + len(spans[-1].tokens)
    return Chain(end - spans[0].position, slots_of(spans[-1].entry)[:end])


def _from_pages(pool: Tensor, slots: Tensor) -> Tensor:
    return pool[slots // PAGE, :, slots % PAGE]
