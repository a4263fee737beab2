"""The stock model with FlashAttention for packed rows and prefill, and Triton's kernels for decode steps."""

import dataclasses
import os

import torch

from rollwise.backends.base import Policy
from rollwise.backends.cuda.runner import CapturedRunner, PagedRunner, TritonRunner
from rollwise.backends.cuda.varlen import VarlenTree
from rollwise.backends.kv_cache import Layers
from rollwise.backends.stock.attention import Plan
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.runner import StockRunner
from rollwise.backends.tolerances import Tolerance

_RUNNERS: dict[str, type[PagedRunner]] = {"triton": TritonRunner, "captured": CapturedRunner, "paged": PagedRunner}
_FUSED_FAMILIES = ("llama", "qwen2", "qwen3")
_FLASH_GRADIENT = 0.08  # 0.04 was measured, beyond the error of masked attention


@dataclasses.dataclass(frozen=True)
class Cuda(Stock):
    """Its name says which runner decodes. With the name `torch` that is the stock one."""

    flash: bool = False

    def attention(self, policy: Policy, packed: Packed) -> Plan:
        return VarlenTree(packed, packed.positions) if self.flash else packed

    def runner(self, policy: Policy) -> StockRunner:
        return _RUNNERS[self.name](self, policy, self.flash) if self.name in _RUNNERS else super().runner(policy)

    def tolerance(self, policy: Policy) -> Tolerance:
        usual = super().tolerance(policy)
        if not self.flash:
            return usual
        return dataclasses.replace(usual, backward=_FLASH_GRADIENT, baseline=Stock(self.layers))

    def finer(self, policy: Policy) -> tuple[Policy, Tolerance] | None:
        """FlashAttention has no float32."""
        return super().finer(dataclasses.replace(policy, backend=dataclasses.replace(self, flash=False)))


def flash_serves(policy: Policy) -> bool:
    is_served = policy.device.type == "cuda" and policy.dtype == torch.bfloat16
    return is_served and policy.settings.kernels != "torch"


def available(policy: Policy, layers: Layers, flash: bool) -> list[Stock]:
    """The best first."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and policy.settings.kernels in _RUNNERS
    if not (policy.device.type == "cuda" or is_interpreted):
        return []
    config = policy.model.config
    # Under capture, transformers would copy an expert's weights for each token.
    can_capture = not (policy.vision or policy.has_experts)
    can_fuse = can_capture and config.model_type in _FUSED_FAMILIES and config.hidden_act == "silu"
    names = {"triton": can_fuse, "captured": can_capture, "paged": True}
    return [Cuda(layers, name, flash) for name, is_usable in names.items() if is_usable]
