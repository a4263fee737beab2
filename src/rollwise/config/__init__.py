"""The configuration of a run: all settings together, and how a recipe and flags become one."""
