"""Reinforcement learning with verifiable rewards, on an engine where every rollout is a tree."""

import importlib
from typing import TYPE_CHECKING, Any

from rollwise.errors import RollwiseError

if TYPE_CHECKING:
    from rollwise.algorithms.grpo import GRPO
    from rollwise.evaluation.command import evaluate
    from rollwise.trainer import Trainer

__all__ = ["GRPO", "RollwiseError", "Trainer", "evaluate"]

# Importing these takes up to seconds. The command line and the reward workers should not pay for that.
_LAZY = {
    "GRPO": "rollwise.algorithms.grpo",
    "Trainer": "rollwise.trainer",
    "evaluate": "rollwise.evaluation.command",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rollwise' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)
