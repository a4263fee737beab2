"""The device, its precision and its memory."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from rollwise.errors import RollwiseError
from rollwise.models.host_memory import host_bytes
from rollwise.models.settings import EngineSettings

GIB = 2**30
_OLD_CARDS = 16  # GiB; the commonest cards of up to this size, the T4 and the V100, have no bfloat16
# By the start of their model types. vLLM or Unsloth report that these overflow in float16, forward or backward.
_OVERFLOWING = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "qwen3_5", "qwen3_moe", "qwen3_next")


def choose_device(settings: EngineSettings) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(k for k in present if present[k]) if settings.device == "auto" else settings.device)
    if not present[device.type]:
        raise RollwiseError(f"engine.device is {settings.device}, but PyTorch finds no such device here.")
    return device


def choose_dtype(settings: EngineSettings, device: torch.device, model_config: Any = None) -> torch.dtype:
    if device.type != "cuda":
        return _named_or(settings, torch.float32)
    return _named_or(settings, card_dtype(torch.cuda.is_bf16_supported(including_emulation=False), model_config))


def card_dtype(has_bfloat16: bool, model_config: Any) -> torch.dtype:
    """The default on a GPU."""
    if has_bfloat16:
        return torch.bfloat16
    overflows = model_config is not None and model_config.get_text_config().model_type.startswith(_OVERFLOWING)
    return torch.float32 if overflows else torch.float16


def _named_or(settings: EngineSettings, default: torch.dtype) -> torch.dtype:
    return default if settings.dtype == "auto" else getattr(torch, settings.dtype)


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_bytes())


@dataclass(frozen=True)
class Machine:
    """What budgets and estimates depend on. It need not be this one."""

    kind: str
    dtype: torch.dtype
    total: int

    @classmethod
    def here(cls, settings: EngineSettings, model_config: Any = None) -> Self:
        device = choose_device(settings)
        return cls(device.type, choose_dtype(settings, device, model_config), total_bytes(device))

    @classmethod
    def gpu(cls, settings: EngineSettings, gib: float, model_config: Any = None) -> Self:
        return cls("cuda", _named_or(settings, card_dtype(gib > _OLD_CARDS, model_config)), int(gib * GIB))


def taken_bytes(device: torch.device) -> int:
    """Of a GPU's memory, by any process."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return total - free
