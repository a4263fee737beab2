"""Attention over the cache's pages: prefilling runs of tokens, and decoding one token for each answer."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwise.backends.kv_cache import PAGE, Entry, KVCache, PageTables, Span
from rollwise.backends.stock.attention import Layer, bias, masked_attention, scores, within
from rollwise.backends.transfer import upload
from rollwise.tree import Segment

Indices = NDArray[np.int64]


class Writer:
    """Stores a forward pass's keys and values, layer by layer in the order of the model's calls."""

    def __init__(self, cache: KVCache, slots: Indices | Tensor) -> None:
        self._layers = iter(cache.layers)
        slots = torch.as_tensor(slots, device=cache.device)
        self._pages = slots // PAGE
        self._offsets = slots % PAGE

    def write(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = next(self._layers)
        keys[self._pages, :, self._offsets] = key
        values[self._pages, :, self._offsets] = value
        return keys, values


class Prefill:
    def __init__(self, cache: KVCache, spans: Sequence[Span]) -> None:
        self.runs: Sequence[tuple[Segment, int]] = [(span.entry.segment, len(span.tokens)) for span in spans]
        self._device = cache.device
        self._counts = [len(span.tokens) for span in spans]
        self._paths = [slots_of(span.entry)[: span.position + len(span.tokens)] for span in spans]
        own = [np.arange(span.position, len(path)) for span, path in zip(spans, self._paths, strict=True)]
        slots = [path[positions] for path, positions in zip(self._paths, own, strict=True)]
        self._writer = Writer(cache, upload(np.concatenate(slots), cache.device))
        self.positions = upload(np.concatenate(own), cache.device)
        self.tokens = upload(np.concatenate([span.tokens for span in spans], dtype=np.int64), cache.device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return self._read(query, *self._writer.write(key, value), layer)

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        if layer.window not in self._masks:
            paths = [torch.arange(len(path), device=self._device) for path in self._paths]
            self._masks[layer.window] = [
                bias(within(layer.window, path[-count:, None], path), query.dtype)
                for path, count in zip(paths, self._counts, strict=True)
            ]
        spans = zip(query.split(self._counts), self._places, self._masks[layer.window], strict=True)
        return torch.cat(
            [
                masked_attention(queries, keys[pages, :, offsets], values[pages, :, offsets], mask, layer)
                for queries, (pages, offsets), mask in spans
            ]
        )

    @functools.cached_property
    def _places(self) -> list[Tensor]:
        """Each span's pages and offsets."""
        return [upload(np.stack(np.divmod(path, PAGE)), self._device) for path in self._paths]


def slots_of(entry: Entry) -> Indices:
    """Along its whole path, so that the index of a slot is the position of its token."""
    return np.concatenate(
        [
            (np.array(own.pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[: own.length]
            for own in entry.path()
        ]
    )


class Decode:
    """One new token for each row; `pages[i]` is row i's whole path, and ends in the page of its new token.

    The queries go to the pages, not the pages to the queries. A page is read once, in place, by all the
    rows below it together. Each row then merges its partial results by their log-sum-exps.
    """

    def __init__(self, cache: KVCache, segments: Sequence[Segment], pages: PageTables) -> None:
        self.runs: Sequence[tuple[Segment, int]] = [(segment, 1) for segment in segments]
        slots, positions = cache.ends(pages)
        self._writer = Writer(cache, slots)
        self.positions = torch.from_numpy(positions).to(cache.device)

        # One read for each pair of a row and a page on its path.
        lengths = np.array([len(path) for path in pages])
        page = np.fromiter(itertools.chain.from_iterable(pages), np.int64)
        row = np.repeat(np.arange(len(pages)), lengths)
        # Pages with about as many readers go together, so that little is padding.
        kind = np.ceil(np.log2(np.bincount(page)[page]) / 3)
        result = np.empty(len(page), np.int64)
        self._batches: list[_PageBatch] = []
        for chosen in (kind == k for k in np.unique(kind)):
            batch = _PageBatch(cache, page[chosen], row[chosen], self.positions)
            result[chosen] = batch.results + sum(earlier.size for earlier in self._batches)
            self._batches.append(batch)

        used = np.arange(lengths.max()) < lengths[:, None]
        table = np.zeros(used.shape, np.int64)
        table[used] = result
        self._results = torch.from_numpy(table.ravel()).to(cache.device)
        self._padding = bias(torch.from_numpy(used).to(cache.device), torch.float32).unsqueeze(2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self._writer.write(key, value)
        outs, sums = zip(*(batch.attend(query, keys, values, layer) for batch in self._batches), strict=True)
        by_row = (len(query), -1)
        out: Tensor = torch.cat(outs).index_select(0, self._results).unflatten(0, by_row)  # [rows, pages, heads, dim]
        logits = torch.cat(sums).index_select(0, self._results).unflatten(0, by_row) + self._padding
        if layer.sinks is not None:  # one more partial result, whose output is zero
            logits = torch.cat([logits, layer.sinks.float().expand(len(query), 1, -1)], dim=1)
        shares = logits.softmax(1)[:, : out.shape[1]]
        return out.float().mul_(shares.unsqueeze(3)).sum(1).to(query.dtype)


class _PageBatch:
    """Pages that are read in one batched product, each by up to `width` rows."""

    def __init__(self, cache: KVCache, page: Indices, row: Indices, positions: Tensor) -> None:
        pages = np.unique(page)
        self._pages: slice | Tensor = torch.from_numpy(pages).to(cache.device)
        if pages[-1] - pages[0] < 2 * len(pages):  # reading a few pages in vain is cheaper than copying
            self._pages = slice(pages[0], pages[-1] + 1)
            pages = np.arange(pages[0], pages[-1] + 1)
        order = np.argsort(page, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(page)) - np.searchsorted(page[order], page[order])
        self._width = int(rank.max()) + 1
        self.size = len(pages) * self._width
        self.results = np.searchsorted(pages, page) * self._width + rank
        """Where each read's result is, among the batch's `size` results."""
        readers = np.zeros(self.size, np.int64)
        readers[self.results] = row
        self._readers = torch.from_numpy(readers).to(cache.device)

        offsets = np.arange(PAGE)
        unused = offsets >= cache.page_fill[pages, None]
        key_positions = np.where(unused, np.iinfo(np.int64).max, cache.page_start[pages, None] + offsets)
        self._key_positions = torch.from_numpy(key_positions).to(cache.device)[:, None, None, :]
        self._query_positions = positions[self._readers].view(-1, 1, self._width, 1)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """Each result's output [size, heads, dim] and log-sum-exp [size, heads]."""
        heads = query.shape[1]
        kv_heads = keys.shape[1]
        group = heads // kv_heads
        if (layer.window, group) not in self._masks:
            visible = within(layer.window, self._query_positions, self._key_positions)
            self._masks[layer.window, group] = bias(visible.repeat_interleave(group, 2), query.dtype)
        mask = self._masks[layer.window, group]

        # The heads that share a key are more queries of it: [pages, kv_heads, width * group, dim].
        query = query.index_select(0, self._readers).view(-1, self._width, kv_heads, group, query.shape[2])
        query = query.transpose(1, 2).flatten(2, 3)
        key = keys[self._pages]
        value = values[self._pages]
        if query.device.type == "cpu" and not layer.softcap and key.shape == value.shape:
            flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            out, sums = flash(query, key, value, attn_mask=mask, scale=layer.scale)
        else:
            logits = scores(query, key, mask, layer)
            out = logits.softmax(-1).to(value.dtype) @ value
            sums = logits.logsumexp(-1)
        out, sums = (x.unflatten(2, (self._width, group)).transpose(1, 2) for x in (out, sums))
        return out.reshape(self.size, heads, -1), sums.reshape(self.size, heads)
