"""What a run still gets wrong, from its folder alone. `rollwise inspect` and the report show the same `Findings`."""
