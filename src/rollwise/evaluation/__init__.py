"""Measuring a model on held-out problems and on benchmarks."""
