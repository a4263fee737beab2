"""Runners that decode by Triton's kernels, many tokens at a time without waiting for the device.

Triton is imported when a session opens, so where it is missing the start-up check passes on to the plain runner.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.cuda import graphs
from rollwise.backends.cuda.prefill import VarlenPrefill
from rollwise.backends.cuda.reads import RUN
from rollwise.backends.kv_cache import PAGE, PageTables, Span
from rollwise.backends.sampling import Drawn, Row, members
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.paged_attention import Prefill
from rollwise.backends.stock.runner import StockRunner
from rollwise.backends.stock.scans import Hybrid
from rollwise.backends.transfer import upload
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

if TYPE_CHECKING:
    from rollwise.backends.cuda.decode import StepInputs
    from rollwise.backends.cuda.draws import Draws


class PagedRunner(StockRunner):
    """The stock model, with attention over the pages in place."""

    stride = 16
    prefill_tokens = 8192
    tokens_per_read = RUN * PAGE

    def __init__(self, backend: Stock, policy: Policy, flash: bool) -> None:
        super().__init__(backend, policy)
        self._flash = flash

    @contextmanager
    def session(self, ledger: Ledger, pages: int | None = None) -> Iterator[None]:
        with super().session(ledger, pages):
            self._inputs = self._step_inputs()
            yield
        torch.cuda.empty_cache()  # or the optimiser's state would settle in the cache's blocks, and pin them

    def decode(self, tokens: Sequence[int], segments: Sequence[Segment], pages: PageTables) -> Tensor:
        return self._steps(tokens, segments, pages, [1] * len(tokens), lambda logits: logits)

    def draw(self, rows: Sequence[Row], logits: Tensor, truncation: Truncation) -> list[Drawn]:
        draws = self._draws(rows, 1, truncation)
        draws.next(logits)
        return [drawn for (drawn,) in draws.fetch()]

    def advance(
        self, rows: Sequence[Row], pages: PageTables, counts: Sequence[int], truncation: Truncation
    ) -> list[list[Drawn]]:
        draws = self._draws(rows, max(counts), truncation)
        self._steps([row[0].last for row in rows], [row[0].segment for row in rows], pages, counts, draws.next)
        _, places = members(rows)
        return [drawn[: counts[place]] for drawn, place in zip(draws.fetch(), places, strict=True)]

    def _prefill_attention(self, spans: Sequence[Span]) -> Prefill:
        return (VarlenPrefill if self._flash else Prefill)(self.cache, spans)

    def _draws(self, rows: Sequence[Row], steps: int, truncation: Truncation) -> Draws:
        from rollwise.backends.cuda.draws import Draws

        return Draws(rows, steps, truncation, self.policy.device)

    def _steps(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        pages: PageTables,
        counts: Sequence[int],
        choose: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Each step reads what `choose` made of the logits of the one before. Returns what it made of the last."""
        chosen = upload(np.array(tokens, np.int64), self.policy.device)
        for places in self._inputs.plan(self.cache, pages, counts):
            self._inputs.tokens[: len(tokens)].copy_(chosen)
            self._inputs.places.copy_(places)
            chosen = choose(self._logits(segments))
        return chosen

    def _step_inputs(self) -> StepInputs:
        from rollwise.backends.cuda.decode import StepInputs

        inputs = StepInputs(self.policy, self.backend.layers)
        inputs.use(self.cache)
        return inputs

    def _logits(self, segments: Sequence[Segment]) -> Tensor:
        return self._step(self._inputs, len(segments), segments)

    def _step(self, inputs: StepInputs, rows: int, segments: Sequence[Segment] = ()) -> Tensor:
        plan = inputs.step(rows, segments)
        return self._forward(plan.tokens, plan.positions, Hybrid(plan, plan))


@dataclass(frozen=True)
class _Captured:
    inputs: StepInputs
    replays: dict[int, graphs.Replay]
    made_for: tuple[str, list[int]]
    """The kernels, and the addresses of the weights."""


_CAPTURED: weakref.WeakKeyDictionary[Policy, _Captured] = weakref.WeakKeyDictionary()


class CapturedRunner(PagedRunner):
    """The same step as CUDA graphs. They last from one rollout to the next, unless a weight has moved in memory."""

    def _step_inputs(self) -> StepInputs:
        assert self._twin is not None
        needed = (self.backend.name, graphs.addresses(self._twin))
        if self.policy not in _CAPTURED or _CAPTURED[self.policy].made_for != needed:
            _CAPTURED.pop(self.policy, None)
            inputs = super()._step_inputs()
            sizes = graphs.batch_sizes(self.policy.settings.max_rows)
            replays = graphs.capture(lambda rows: self._step(inputs, rows), sizes, self.policy.device)
            _CAPTURED[self.policy] = _Captured(inputs, replays, needed)
        self._captured = _CAPTURED[self.policy]
        self._captured.inputs.use(self.cache)
        return self._captured.inputs

    def _logits(self, segments: Sequence[Segment]) -> Tensor:
        replays = self._captured.replays
        return replays[min(rows for rows in replays if rows >= len(segments))]()[: len(segments)]


class TritonRunner(CapturedRunner):
    """Also with one kernel for all that lies between two matmuls."""

    def _step(self, inputs: StepInputs, rows: int, segments: Sequence[Segment] = ()) -> Tensor:
        from rollwise.backends.cuda.fused import fused_step

        with self.policy.autocast():
            return fused_step(self._twin, inputs.step(rows), self.policy.dtype)
