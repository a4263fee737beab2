"""Moved to `verifiers/`."""

from rollwise.rewards.verifiers.calculator import calculator

__all__ = ["calculator"]
