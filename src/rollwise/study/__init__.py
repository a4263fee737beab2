"""Comparing methods at one budget, over seeds."""
