"""The device, its precision and its memory."""

from dataclasses import dataclass
from typing import Self

import torch

from rollwise.errors import RollwiseError
from rollwise.models.host_memory import host_bytes
from rollwise.models.settings import EngineSettings

GIB = 2**30
_OLD_CARDS = 16  # GiB; the commonest cards of up to this size, the T4 and the V100, have no bfloat16


def choose_device(settings: EngineSettings) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(k for k in present if present[k]) if settings.device == "auto" else settings.device)
    if not present[device.type]:
        raise RollwiseError(f"engine.device is {settings.device}, but PyTorch finds no such device here.")
    return device


def choose_dtype(settings: EngineSettings, device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    half = native if settings.dtype == "auto" else settings.dtype == "bfloat16"
    return torch.bfloat16 if half else torch.float32


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_bytes())


@dataclass(frozen=True)
class Machine:
    """What budgets and estimates depend on. It need not be this one."""

    kind: str
    dtype: torch.dtype
    total: int

    @classmethod
    def here(cls, settings: EngineSettings) -> Self:
        device = choose_device(settings)
        return cls(device.type, choose_dtype(settings, device), total_bytes(device))

    @classmethod
    def gpu(cls, settings: EngineSettings, gib: float) -> Self:
        half = gib > _OLD_CARDS if settings.dtype == "auto" else settings.dtype == "bfloat16"
        return cls("cuda", torch.bfloat16 if half else torch.float32, int(gib * GIB))


def taken_bytes(device: torch.device) -> int:
    """Of a GPU's memory, by any process."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return total - free
