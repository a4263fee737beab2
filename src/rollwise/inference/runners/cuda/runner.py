"""Runners that decode by Triton's kernels, many tokens at a time without waiting for the device.

Triton is imported when a session opens, so where it is missing the start-up check passes on to the plain runner.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollwise.inference.runners.base import ModelRunner, PageTables
from rollwise.inference.runners.cuda import graphs
from rollwise.inference.runners.cuda.prefill import VarlenPrefill
from rollwise.inference.runners.paged_attention import Span
from rollwise.inference.sampler import SampledSequence
from rollwise.inference.sampling import Drawn
from rollwise.ledger import Ledger
from rollwise.models.policy import Policy
from rollwise.models.transfer import upload
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

if TYPE_CHECKING:
    from rollwise.inference.runners.cuda.decode import StepInputs

_FUSED = ("llama", "qwen2", "qwen3")


class PagedRunner(ModelRunner):
    """The stock model, with attention over the pages in place."""

    stride = 16
    prefill_tokens = 8192

    @classmethod
    def serves(cls, policy: Policy) -> bool:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1" and policy.settings.kernels in RUNNERS
        return not (policy.flat or policy.has_sinks) and (policy.device.type == "cuda" or interpreted)

    @contextmanager
    def session(self, ledger: Ledger) -> Iterator[None]:
        with super().session(ledger):
            self._inputs = self._step_inputs()
            yield
        torch.cuda.empty_cache()  # or the optimiser's state would settle in the cache's blocks, and pin them

    def prefill(self, spans: Sequence[Span]) -> None:
        if not self.policy.varlen:
            super().prefill(spans)
            return
        plan = VarlenPrefill(self.cache, spans)
        self._forward(plan.tokens, plan.positions, plan, head=lambda hidden: hidden)

    def decode(self, tokens: Sequence[int], segments: Sequence[Segment], pages: PageTables) -> Tensor:
        """The logits are overwritten by the next call."""
        return self._steps(tokens, segments, pages, [1] * len(tokens), lambda logits: logits)

    def burst(
        self, sequences: Sequence[SampledSequence], pages: PageTables, counts: Sequence[int], truncation: Truncation
    ) -> list[list[Drawn]]:
        """Draw `counts` tokens for the sequences, whose pages have room for them."""
        from rollwise.inference.runners.cuda.draws import Draws

        draws = Draws(sequences, max(counts), truncation, self.policy.device)
        self._steps([s.last for s in sequences], [s.segment for s in sequences], pages, counts, draws.next)
        return [drawn[:count] for drawn, count in zip(draws.fetch(), counts, strict=True)]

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
        from rollwise.inference.runners.cuda.decode import StepInputs

        inputs = StepInputs(self.policy)
        inputs.use(self.cache)
        return inputs

    def _logits(self, segments: Sequence[Segment]) -> Tensor:
        return self._step(self._inputs, len(segments), segments)

    def _step(self, inputs: StepInputs, rows: int, segments: Sequence[Segment] = ()) -> Tensor:
        plan = inputs.step(rows, segments)
        return self._forward(plan.tokens, plan.positions, plan)


@dataclass(frozen=True)
class _Captured:
    inputs: StepInputs
    replays: dict[int, graphs.Replay]
    made_for: tuple[str, list[int]]
    """The kernels, and the addresses of the weights."""


_CAPTURED: weakref.WeakKeyDictionary[Policy, _Captured] = weakref.WeakKeyDictionary()


class CapturedRunner(PagedRunner):
    """The same step as CUDA graphs. They last from one rollout to the next, unless a weight has moved in memory."""

    @classmethod
    def serves(cls, policy: Policy) -> bool:
        """Under capture, transformers would copy an expert's weights for each token."""
        return super().serves(policy) and not (policy.vision or policy.has_experts)

    def _step_inputs(self) -> StepInputs:
        assert self._twin is not None
        needed = (self.policy.kernels, graphs.addresses(self._twin))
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

    @classmethod
    def serves(cls, policy: Policy) -> bool:
        config = policy.model.config
        return super().serves(policy) and config.model_type in _FUSED and config.hidden_act == "silu"

    def _step(self, inputs: StepInputs, rows: int, segments: Sequence[Segment] = ()) -> Tensor:
        from rollwise.inference.runners.cuda.fused import fused_step

        with self.policy.autocast():
            return fused_step(self._twin, inputs.step(rows), self.policy.dtype)


RUNNERS: dict[str, type[PagedRunner]] = {"triton": TritonRunner, "captured": CapturedRunner, "paged": PagedRunner}
"""The best first."""
