"""The runner on plain PyTorch. The others replace parts of its decode step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rollwise.backends.base import Policy
from rollwise.backends.kv_cache import PAGE, KVCache, PageTables, Pools, Span, new_pools
from rollwise.backends.memory import cache_bytes, room_for_keys, state_slots
from rollwise.backends.sampling import Drawn, Row, draw_rows
from rollwise.backends.state_cache import StateCache
from rollwise.backends.stock.attention import Plan
from rollwise.backends.stock.linears import decode_model
from rollwise.backends.stock.paged_attention import Decode, Prefill
from rollwise.backends.stock.runs import CachedScans
from rollwise.backends.stock.scans import Hybrid
from rollwise.errors import RollwiseError
from rollwise.ledger import Ledger
from rollwise.models.memory import GIB, Machine, taken_bytes
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

if TYPE_CHECKING:
    from rollwise.backends.stock.backend import OnHidden, Stock


class StockRunner:
    stride = 1
    prefill_tokens = 2048
    tokens_per_read = PAGE

    def __init__(self, backend: Stock, policy: Policy) -> None:
        self.backend = backend
        self.policy = policy
        self.cache: KVCache
        self._twin: nn.Module | None = None

    @contextmanager
    def session(self, ledger: Ledger, pages: int | None = None) -> Iterator[None]:
        """The cache is released at its end, since the learner needs that memory."""
        with torch.inference_mode():
            self._take_up_weights()
            self.cache = self._new_cache(ledger, pages)
            try:
                yield
            finally:
                del self.cache

    def prefill(self, spans: Sequence[Span]) -> None:
        attention = self._prefill_attention(spans)
        plan: Plan = attention
        if states := self.cache.states:
            runs = [list(own) for _, own in itertools.groupby(spans, lambda span: span.entry)]
            firsts = [run[0] for run in runs]
            above = [span.entry.parent if span.position == span.entry.start else span.entry for span in firsts]
            lengths = [sum(len(span.tokens) for span in run) for run in runs]
            targets = [states.slot(span.entry) for span in firsts]
            plan = self._with_scans(plan, lengths, list(map(states.slot, above)), targets)
        self._forward(attention.tokens, attention.positions, plan, head=lambda hidden: hidden)

    def decode(self, tokens: Sequence[int], segments: Sequence[Segment], pages: PageTables) -> Tensor:
        plan, positions = self._decode_attention(segments, pages)
        if self.cache.states:
            slots = self.cache.state_slots(pages)
            plan = self._with_scans(plan, [1] * len(slots), slots, slots)
        return self._forward(torch.tensor(tokens, device=self.policy.device), positions, plan)

    def draw(self, rows: Sequence[Row], logits: Tensor, truncation: Truncation) -> list[Drawn]:
        return draw_rows(rows, logits, truncation)

    def advance(
        self, rows: Sequence[Row], pages: PageTables, counts: Sequence[int], truncation: Truncation
    ) -> list[list[Drawn]]:
        logits = self.decode([row[0].last for row in rows], [row[0].segment for row in rows], pages)
        return [[drawn] for drawn in self.draw(rows, logits, truncation)]

    def _prefill_attention(self, spans: Sequence[Span]) -> Prefill:
        return Prefill(self.cache, spans)

    def _decode_attention(self, segments: Sequence[Segment], pages: PageTables) -> tuple[Plan, Tensor]:
        """With each row's position."""
        plan = Decode(self.cache, segments, pages)
        return plan, plan.positions

    def _with_scans(self, plan: Plan, lengths: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> Plan:
        assert self.cache.states is not None
        runs = self.backend.runs(self.policy, lengths, sources, targets)
        return Hybrid(plan, CachedScans(runs, self.cache.states.pools))

    def _take_up_weights(self) -> None:
        self._twin = decode_model(self.policy).model

    def _forward(self, tokens: Tensor, positions: Tensor, plan: Plan, head: OnHidden | None = None) -> Tensor:
        return self.backend.forward(self.policy, tokens, positions, plan, head, self._twin)

    def _new_cache(self, ledger: Ledger, pages: int | None) -> KVCache:
        policy = self.policy
        layers = self.backend.layers
        page = PAGE * layers.bytes_per_token(policy.dtype)
        if pages is None:
            size = cache_bytes(policy.settings, Machine.here(policy.settings), taken_bytes(policy.device))
            slots = state_slots(policy.settings, size, layers.state_bytes)
            pages = room_for_keys(size, slots * layers.state_bytes) // page
        else:
            slots = pages // 2
        try:
            states = [self._state_pool(slots, *shape) for shape in layers.states]
            return KVCache(self._pools(pages), ledger, StateCache(states) if states else None)
        except (RuntimeError, MemoryError) as error:
            gib = (pages * page + slots * layers.state_bytes) / GIB
            raise RollwiseError(f"There is no room for a cache of {gib:,.1f} GiB. Lower engine.cache_gb.") from error

    def _pools(self, pages: int) -> Pools:
        return new_pools(self.backend.layers, pages, self.policy.dtype, self.policy.device)

    def _state_pool(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.policy.device)
