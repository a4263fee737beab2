"""Moved to `buffer.py`."""

from rollwise.algorithms.buffer import from_arrays, to_arrays

__all__ = ["from_arrays", "to_arrays"]
