"""The device, and how its memory is shared out."""

from typing import Any

import psutil
import torch

from rollwise.errors import RollwiseError
from rollwise.policy.settings import EngineSettings

GIB = 2**30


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
    return int(torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total)


def cache_bytes(settings: EngineSettings, device: torch.device) -> int:
    if settings.cache_gb:
        return int(settings.cache_gb * GIB)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(0.7 * torch.cuda.mem_get_info(device)[0])
    return total_bytes(device) // (4 if device.type == "cpu" else 8)  # MPS takes its pages up front


def activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """About what one layer keeps of one token for the backward pass."""
    text = config.get_text_config()
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    inner = max(inner) if isinstance(inner, list) else inner
    return int(4 * 4 * text.hidden_size + dtype.itemsize * (7 * text.hidden_size + 4 * inner))


def batch_tokens(settings: EngineSettings, config: Any, device: torch.device) -> int:
    """The learner's token budget. On a CPU, more than about 2 GiB of activations buys no speed."""
    if settings.batch_tokens:
        return settings.batch_tokens
    budget = total_bytes(device) // 4 if device.type == "cuda" else min(2 * GIB, total_bytes(device) // 6)
    per_token = activation_bytes(config, choose_dtype(settings, device)) * config.get_text_config().num_hidden_layers
    return int(min(max(budget // per_token, 512), 32768))
