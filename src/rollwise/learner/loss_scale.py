"""The factor on the loss that keeps a gradient within float16's range.

PyTorch's `GradScaler` drops an update that overflows, and with it the answers that were sampled for it. Here the
gradient is taken again.
"""

import torch
from torch import Tensor

_FIRST = 2.0**16
_LARGEST = 2.0**24
_BACKOFF = 4
_PATIENCE = 100  # updates without an overflow, after which the scale doubles


class LossScale:
    """It is always a power of two, so it rounds nothing."""

    def __init__(self) -> None:
        self._kept = {"value": _FIRST, "calm": 0.0}
        self._overflows = 0  # of the present update

    @property
    def value(self) -> float:
        return float(self._kept["value"] / _BACKOFF**self._overflows)

    def accept(self, is_finite: bool) -> bool:
        """Whether the gradient at the present value is the update's last. If not, the value is lower.

        One that is not finite even without scaling is no overflow, and leaves the scale as it was.
        """
        if not is_finite and self.value > 1:
            self._overflows += 1
            return False
        if is_finite:
            calm = 0 if self._overflows else self._kept["calm"] + 1
            value = min(2 * self.value, _LARGEST) if calm == _PATIENCE else self.value
            self._kept = {"value": value, "calm": calm % _PATIENCE}
        self._overflows = 0
        return True

    def state(self) -> dict[str, Tensor]:
        return {key: torch.tensor([value], dtype=torch.float32) for key, value in self._kept.items()}

    def restore(self, key: str, value: Tensor) -> None:
        self._kept[key] = float(value)
