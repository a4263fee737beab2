"""The built-in rewards, which find the answer in a response and check it. `rewards/builtin.py` gives their names."""
