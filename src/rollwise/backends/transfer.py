"""Arrays from the host to the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """The host does not wait for the device. CUDA stages the bytes at once, so the array may go."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
