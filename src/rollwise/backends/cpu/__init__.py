"""The backends for a CPU."""
