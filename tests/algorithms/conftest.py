import pytest

from rollwise.training import loop


@pytest.fixture
def batches(monkeypatch):
    """A list that receives the batch of every step of the real loop."""
    seen, roll_out = [], loop.roll_out
    monkeypatch.setattr(loop, "roll_out", lambda *args: seen.append(roll_out(*args)) or seen[-1])
    return seen
