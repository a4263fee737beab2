"""Frozen linear layers in four bits, as in QLoRA, on the kernels of bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from rollwise.errors import RollwiseError, import_extra

BYTES = 1 / 2 + 4 / 64  # of a weight: its code, and its part of the scale of a block
_SAMPLED = 4096  # values of each weight, roughly


class FourBitLinear(nn.Module):
    """The library's own layer repacks its weights in evaluation mode on some CPUs, and then passes no gradient."""

    def __init__(self, linear: nn.Linear, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        weight = linear.weight.detach().to(device, dtype)
        codes, self._scales = _bnb().functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Any:
        return _bnb().matmul_4bit(x.to(self._scales.dtype), self.weight, self._scales, bias=self.bias)

    def expanded(self) -> nn.Linear:
        """A plain layer on the host, with the weights that this one computes with."""
        linear = nn.Linear(1, 1, device="meta")
        linear.out_features, linear.in_features = self._scales.shape
        linear.weight = nn.Parameter(_bnb().functional.dequantize_4bit(self.weight, self._scales).cpu())
        linear.bias = None if self.bias is None else nn.Parameter(self.bias.to("cpu", copy=True))
        return linear


def sample_of(weight: Tensor) -> Tensor:
    """What a model's fingerprint reads of a weight."""
    stride = weight.numel() // _SAMPLED
    odd_stride = stride if stride % 2 else stride + 1  # an even one would keep to a few columns
    return weight.detach().flatten()[::odd_stride].to("cpu", copy=True)


def quantisable(model: Any) -> list[str]:
    """The names of the frozen linear layers of the language model, which leaves out its head and a vision tower."""
    if any("experts" in name for name, _ in model.named_modules()):
        raise RollwiseError("lora.four_bit cannot shrink experts, which are most of this model. Unset it.")
    inside = set(model.get_decoder().modules()) - set(model.get_output_embeddings().modules())
    linears = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
    names = [name for name, linear in linears.items() if linear in inside and not linear.weight.requires_grad]
    if not names:
        raise RollwiseError("lora.four_bit finds no plain linear layers in this model. Unset it.")
    return names


def quantise(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """One layer after the other, so that the device never holds the whole model in more bits."""
    for name in quantisable(model):
        model.set_submodule(name, FourBitLinear(model.get_submodule(name), device, dtype))


def _bnb() -> Any:
    return import_extra("bitsandbytes", "bitsandbytes")
