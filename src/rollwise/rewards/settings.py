"""How rewards are combined, and the limits that they run under."""

from typing import Literal

from pydantic import Field

from rollwise.settings import Settings


class RewardSettings(Settings):
    weights: tuple[float, ...] = ()
    """One weight for each reward, in their order. All are 1 by default."""
    correct_by: str | None = None
    """The name of the reward that decides whether an answer is correct. The first by default."""
    threshold: float = 1.0
    """An answer is correct when that reward, before its weight, reaches this value."""
    truncated: Literal["score", "zero", "drop"] = "score"
    """What an answer gets that hit the length limit: its score as it stands, 0, or no part in its group."""
    overlong: float = Field(0.0, ge=0, le=1)
    """DAPO's soft penalty: the last share of the length limit, over which it falls from 0 to -1."""
    timeout: float | None = Field(None, gt=0)
    """Seconds for one call of your own function: a batch in TRL's style, a response in verl's."""
    concurrency: int | None = Field(None, ge=1)
    """Calls of your own function in flight at once. By default 1 if it is plain and 32 if it is async."""
    failure_share: float = Field(0.5, ge=0, le=1)
    """A reward fails a batch when it raises or times out on more than this share of it."""
    patience: int = Field(3, ge=1)
    """The run stops when a reward has failed this many batches in a row, or half of four times as many."""
    workers: int = Field(2, ge=1)
    """The most processes that check symbolic math. They start when an answer needs them."""
    worker_seconds: float = Field(5.0, gt=0)
    """CPU seconds for one symbolic check, after which its process is killed and replaced."""
    worker_gb: float = Field(1.0, ge=0.25)
    """GiB of memory for each of those processes."""
