"""The model runners for a CPU."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.inference.kv_cache import KVCache
from rollwise.inference.runners.base import ModelRunner, PageTables
from rollwise.inference.runners.linears import Matmul
from rollwise.models.attention import Layer
from rollwise.models.fused.matmuls import native_few_rows, onednn_few_rows
from rollwise.models.native.library import Library, compiled
from rollwise.tree import Segment


class OneDnnRunner(ModelRunner):
    def matmul(self) -> Matmul:
        return onednn_few_rows


class NativeRunner(ModelRunner):
    """The stock model, with matmuls and attention in C."""

    @functools.cached_property
    def _library(self) -> Library | None:
        return compiled(self.policy.shapes)

    def matmul(self) -> Matmul:
        assert self._library is not None
        return functools.partial(native_few_rows, self._library)

    def decode(self, tokens: Sequence[int], segments: Sequence[Segment], pages: PageTables) -> Tensor:
        if self._library is None:
            return super().decode(tokens, segments, pages)
        plan = NativeDecode(self._library, self.cache, segments, pages)
        return self._forward(torch.tensor(tokens), plan.positions, plan)


class FusedRunner(NativeRunner):
    """The learner's own fused decoder. Without a compiler, its attention is PyTorch's."""

    def _prepare(self) -> None:
        assert self.policy.fused is not None
        self.policy.fused.refresh(self.policy.version, always=True)


class NativeDecode:
    """The plan of `paged_attention.Decode`, as one call for each layer."""

    def __init__(self, library: Library, cache: KVCache, segments: Sequence[Segment], pages: PageTables) -> None:
        self.runs: Sequence[tuple[Segment, int]] = [(segment, 1) for segment in segments]
        self.positions = torch.from_numpy(cache.ends(pages)[1])
        self._library = library
        self._layers = iter(cache.layers)
        paths = np.fromiter(itertools.chain.from_iterable(pages), np.int64)
        self._tables = paths, np.cumsum([0, *map(len, pages)], dtype=np.int64), cache.page_start, cache.page_fill
        self._pointers = [table.ctypes.data for table in self._tables]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        layer.refuse("decode.c", "sinks")
        rows, heads, dim = query.shape
        kv_heads = key.shape[1]
        assert rows == len(self.runs) and query.dtype == torch.float32
        if not (query.stride()[1:] == (dim, 1) == key.stride()[1:] and key.stride() == value.stride()):
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out = query.new_empty(query.shape)
        keys, values = next(self._layers)
        pointers = map(Tensor.data_ptr, (query, key, value, out, keys, values))
        sizes = rows, kv_heads, heads // kv_heads, layer.window or 0
        strides = query.stride(0), key.stride(0), keys.stride(0)
        threads = torch.get_num_threads()
        self._library.attend_pages(
            *pointers, *self._pointers, *sizes, *strides, threads, layer.scale, layer.softcap or 0
        )
        return out
