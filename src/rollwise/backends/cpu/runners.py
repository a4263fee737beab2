"""The runners for a CPU."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollwise.backends.base import Policy
from rollwise.backends.cpu.fused.decoder import FusedDecoder
from rollwise.backends.cpu.fused.matmuls import FEW_ROWS, SMALLEST
from rollwise.backends.cpu.native.library import Library
from rollwise.backends.kv_cache import PAGE, KVCache, PageTables, Pools
from rollwise.backends.stock.attention import Layer, Plan
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.linears import TwinLayer, decode_model
from rollwise.backends.stock.runner import StockRunner
from rollwise.tree import Segment

Matmul = Callable[[Tensor, Tensor], Tensor]  # x @ weight.T


class _CpuRunner(StockRunner):
    """With a library, a decode step's attention is in C."""

    def __init__(self, backend: Stock, policy: Policy, library: Library | None) -> None:
        super().__init__(backend, policy)
        self._library = library

    def _decode_attention(self, segments: Sequence[Segment], pages: PageTables) -> tuple[Plan, Tensor]:
        if self._library is None:
            return super()._decode_attention(segments, pages)
        plan = NativeDecode(self._library, self.cache, segments, pages)
        return plan, plan.positions


class FewRowsRunner(_CpuRunner):
    """The stock model, with another matmul in its large linear layers."""

    def __init__(self, backend: Stock, policy: Policy, library: Library | None, matmul: Matmul) -> None:
        super().__init__(backend, policy, library)
        self._matmul = matmul

    def _take_up_weights(self) -> None:
        self._twin = decode_model(self.policy, self._faster).model

    def _faster(self, linear: nn.Linear) -> TwinLayer | None:
        return FewRowsLinear(linear, self._matmul) if linear.weight.numel() >= SMALLEST else None


class FusedRunner(_CpuRunner):
    """The learner's own fused decoder."""

    def __init__(self, backend: Stock, policy: Policy, decoder: FusedDecoder) -> None:
        super().__init__(backend, policy, decoder.library)
        self._decoder = decoder

    def _take_up_weights(self) -> None:
        self._decoder.refresh(self.policy.version, always=True)

    def _pools(self, pages: int) -> Pools:
        """A page's layers lie together, so the used pages are the arena's lowest, which the learner uses too."""
        shapes = self.backend.layers.shapes
        (shape,) = set(shapes)
        block = self._decoder.arena.empty(pages, len(shapes), 2, shape.heads, PAGE, shape.key_dim)
        return [(layer[:, 0], layer[:, 1]) for layer in block.unbind(1)]

    def _state_pool(self, *shape: int) -> Tensor:
        return self._decoder.arena.empty(*shape)


class FewRowsLinear(TwinLayer):
    """Runs a decode step's few rows through another kernel than PyTorch's."""

    def __init__(self, linear: nn.Linear, matmul: Matmul) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self._matmul = matmul
        self.refresh()

    def refresh(self) -> None:
        self._weight = self.weight.detach().contiguous()
        self._bias = None if self.bias is None else self.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > FEW_ROWS * x.shape[-1]:
            return F.linear(x, self._weight, self._bias)
        y = self._matmul(x, self._weight)
        return y if self._bias is None else y.add_(self._bias)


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
