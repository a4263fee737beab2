"""How rewards are combined, and the limits that they run under."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from rollwise.settings import Settings
from rollwise.settings.limits import AMOUNT, GROUP, PROCESSES, Limit
from rollwise.settings.marks import OnResume, ReadBy


class RewardSettings(Settings):
    """How rewards are combined, and the limits that they run under."""

    weights: tuple[float, ...] = ()
    """One weight for each reward, in their order. All are 1 by default."""
    correct_by: str | tuple[str, ...] | None = None
    """The rewards that decide whether an answer is correct: each that applies to it must agree. By default the
    first that applies, where those named for format or length come last."""
    threshold: float = 1.0
    """An answer is correct when that reward, before its weight, reaches this value."""
    truncated: Literal["score", "zero", "drop"] = "score"
    """What an answer gets that hit the length limit: what its rewards give (built-in ones pay only a marked
    answer), 0 at most, or no part in its group."""
    overlong: Annotated[float, ReadBy.ROLLOUT] = Field(0.0, ge=0, le=1)
    """DAPO's soft penalty: the last share of the length limit, over which it falls from 0 to -1."""
    with_prompt: bool = False
    """Give verl functions the prompt before the response, as TinyZero's and Search-R1's expect."""
    timeout: Annotated[float | None, Limit(AMOUNT), OnResume.FREE] = Field(None, gt=0)
    """Seconds for one call of your own function: a batch in TRL's style, a response in verl's."""
    concurrency: Annotated[int | None, Limit(GROUP), OnResume.FREE] = Field(None, ge=1)
    """Calls of your own function in flight at once. By default 1 if it is plain and 32 if it is async."""
    retries: Annotated[int, OnResume.FREE] = Field(3, ge=0, le=20)
    """How often a call is repeated that met an outage or a time-out, after pauses that double."""
    failed: Literal["auto", "drop", "lowest"] = "auto"
    """What an answer gets whose reward failed: no part in its group, or the lowest score. By default no part
    after an outage or a time-out, and the lowest score after any other error."""
    failure_share: Annotated[float, OnResume.FREE] = Field(0.5, ge=0, le=1)
    """A reward fails a batch when it raises or times out on more than this share of it."""
    patience: Annotated[int, OnResume.FREE] = Field(3, ge=1)
    """The run stops when a reward has failed this many batches in a row, or half of four times as many."""
    workers: Annotated[int, Limit(PROCESSES), OnResume.FREE] = Field(2, ge=1)
    """The most processes that check symbolic math. They start when an answer needs them."""
    worker_seconds: Annotated[float, Limit(AMOUNT), OnResume.FREE] = Field(5.0, gt=0)
    """CPU seconds for one symbolic check, after which its process is killed and replaced."""
    worker_gb: Annotated[float, Limit(AMOUNT), OnResume.FREE] = Field(1.0, ge=0.25)
    """GiB of memory for each of those processes."""

    @field_validator("correct_by")
    @classmethod
    def _one_spelling(cls, names: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        """One name stands alone, however it was given, so that equal settings compare as equal."""
        if isinstance(names, str):
            names = tuple(name.strip() for name in names.split(","))
        return names[0] if names and len(names) == 1 else names or None
