"""Rewards: verifiers, adapters for TRL and verl functions, and the worker pool."""
