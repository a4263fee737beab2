"""The stock model with faster decode steps, and the fused decoder, which serves sampler and learner alike."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rollwise.backends.base import Policy, Prefix
from rollwise.backends.cpu.fused.decoder import FusedDecoder, fused_decoder, is_fusable
from rollwise.backends.cpu.fused.matmuls import native_few_rows, onednn_few_rows
from rollwise.backends.cpu.native import library
from rollwise.backends.cpu.native.runs import NativeRuns
from rollwise.backends.cpu.runners import FewRowsRunner, FusedRunner, Matmul
from rollwise.backends.cpu.shared_prefix import SharedPrefix
from rollwise.backends.kv_cache import Layers
from rollwise.backends.memory import Extent
from rollwise.backends.stock.attention import Plan
from rollwise.backends.stock.backend import OnHidden, Stock
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.runs import Runs
from rollwise.backends.tolerances import BFLOAT16, FLOAT32, Tolerance
from rollwise.models.head import Head
from rollwise.tree import Segment

_EXACT = dataclasses.replace(FLOAT32, backward=1e-3)
# Measured on SmolLM2-135M and its Instruct: the worst layer's gradient is off by 0.017 with integers, and by up
# to 0.086 in bfloat16. With integers the log-probs are off by 0.005.
_ROUNDED = {
    "fused-int16": Tolerance(0.05, 0.05, backward=0.03, sampled=0.05),
    "fused-bfloat16": dataclasses.replace(BFLOAT16, backward=0.1),
}


class _WithC(Stock):
    def runs(self, policy: Policy, lengths: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> Runs:
        if built := self._library():
            return NativeRuns(lengths, sources, targets, built)
        return super().runs(policy, lengths, sources, targets)

    def _library(self) -> library.Library | None:
        return None if self.name == "onednn" else library.compiled(self.layers.shapes)


@dataclasses.dataclass(frozen=True)
class FewRows(_WithC):
    """`onednn` has other matmuls for the few rows of a decode step. `native` has those, attention and scans in C."""

    def matmul(self) -> Matmul:
        built = self._library()
        return functools.partial(native_few_rows, built) if built else onednn_few_rows

    def runner(self, policy: Policy) -> FewRowsRunner:
        return FewRowsRunner(self, policy, self._library(), self.matmul())


@dataclasses.dataclass(frozen=True)
class Fused(_WithC):
    """Its name says which matmuls the decoder has."""

    computes_weight_gradients = True

    @property
    def shared_prefix(self) -> Callable[[Policy, Segment, int], Prefix]:
        return functools.partial(SharedPrefix, self)

    def decoder(self, policy: Policy) -> FusedDecoder:
        return fused_decoder(policy.model, self.name, self.layers.shapes)

    def recomputing(self, policy: Policy, extent: Extent) -> AbstractContextManager[None]:
        """It keeps less than the stock model does with its cheap parts recomputed."""
        return self.decoder(policy).recomputing(extent == "all")

    def runner(self, policy: Policy) -> FusedRunner:
        return FusedRunner(self, policy, self.decoder(policy))

    def tolerance(self, policy: Policy) -> Tolerance:
        return _ROUNDED[self.name].or_given(policy.settings) if self.name in _ROUNDED else _EXACT

    def finer(self, policy: Policy) -> tuple[Policy, Tolerance] | None:
        if self.name not in _ROUNDED:
            return None
        return dataclasses.replace(policy, backend=Fused(self.layers, "fused")), dataclasses.replace(
            _EXACT, backward=None
        )

    def head(self, policy: Policy) -> Head:
        return self.decoder(policy).head

    def attention(self, policy: Policy, packed: Packed) -> Plan:
        return self.decoder(policy).planned(packed)

    def forward(
        self,
        policy: Policy,
        tokens: Tensor,
        positions: Tensor,
        plan: Plan,
        head: OnHidden | None = None,
        twin: Any = None,
        routers: list[Tensor] | None = None,
    ) -> Tensor:
        decoder = self.decoder(policy)
        decoder.refresh(policy.version)
        if policy.vision:
            embeddings = policy.vision.inputs(tokens, positions, plan.runs, policy.version)["inputs_embeds"][0]
        else:
            embeddings = decoder.embed(tokens)
        return (head or decoder.head.logits)(decoder(embeddings, positions, plan))


def serves(policy: Policy) -> bool:
    return policy.device.type == "cpu" and policy.dtype == torch.float32


def available(policy: Policy, layers: Layers) -> list[Stock]:
    """The best first, on most machines."""
    if not serves(policy):
        return []
    fusable = not policy.settings.shard and is_fusable(policy.model)  # the decoder reads whole weights
    built = library.compiled(layers.shapes) is not None
    onednn = torch.backends.mkldnn.is_available()
    backends = {
        Fused(layers, "fused-int16"): fusable and built,
        Fused(layers, "fused"): fusable,
        Fused(layers, "fused-onednn"): fusable and onednn,
        Fused(layers, "fused-bfloat16"): fusable,
        FewRows(layers, "native"): built and not layers.has_sinks,
        FewRows(layers, "onednn"): onednn,
    }
    return [backend for backend, is_usable in backends.items() if is_usable]
