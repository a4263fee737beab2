"""The runner on plain PyTorch. The others replace parts of its decode step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rollwise.backends.base import Policy
from rollwise.backends.kv_cache import PAGE, KVCache, PageTables, Pools, Span, new_pools
from rollwise.backends.memory import cache_bytes
from rollwise.backends.sampling import Drawn, Row, draw_rows
from rollwise.backends.stock.attention import Plan
from rollwise.backends.stock.linears import decode_model
from rollwise.backends.stock.paged_attention import Decode, Prefill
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
        plan = Prefill(self.cache, spans)
        self._forward(plan.tokens, plan.positions, plan, head=lambda hidden: hidden)

    def decode(self, tokens: Sequence[int], segments: Sequence[Segment], pages: PageTables) -> Tensor:
        plan = Decode(self.cache, segments, pages)
        return self._forward(torch.tensor(tokens, device=self.policy.device), plan.positions, plan)

    def draw(self, rows: Sequence[Row], logits: Tensor, truncation: Truncation) -> list[Drawn]:
        return draw_rows(rows, logits, truncation)

    def advance(
        self, rows: Sequence[Row], pages: PageTables, counts: Sequence[int], truncation: Truncation
    ) -> list[list[Drawn]]:
        logits = self.decode([row[0].last for row in rows], [row[0].segment for row in rows], pages)
        return [[drawn] for drawn in self.draw(rows, logits, truncation)]

    def _take_up_weights(self) -> None:
        self._twin = decode_model(self.policy).model

    def _forward(self, tokens: Tensor, positions: Tensor, plan: Plan, head: OnHidden | None = None) -> Tensor:
        return self.backend.forward(self.policy, tokens, positions, plan, head, self._twin)

    def _new_cache(self, ledger: Ledger, pages: int | None) -> KVCache:
        policy = self.policy
        page = PAGE * self.backend.layers.bytes_per_token(policy.dtype)
        if pages is None:
            pages = cache_bytes(policy.settings, Machine.here(policy.settings), taken_bytes(policy.device)) // page
        try:
            return KVCache(self._pools(pages), ledger)
        except (RuntimeError, MemoryError) as error:
            size = pages * page / GIB
            raise RollwiseError(f"There is no room for a cache of {size:,.1f} GiB. Lower engine.cache_gb.") from error

    def _pools(self, pages: int) -> Pools:
        return new_pools(self.backend.layers, pages, self.policy.dtype, self.policy.device)
