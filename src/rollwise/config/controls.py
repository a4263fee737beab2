"""Settings of the controls."""

from typing import Annotated

from pydantic import Field, PositiveInt

from rollwise.settings import Settings
from rollwise.settings.limits import GROUP, TOKENS, Limit


class ControlEffort(Settings):
    examples: int = Field(4, ge=0, le=64)
    """How many of the run's right answers to training problems the untrained model is shown."""
    max_tokens: Annotated[PositiveInt | None, Limit(TOKENS)] = None
    """Its room to finish; by default eight times the held-out limit, as far as its context allows."""
    samples: Annotated[int, Limit(GROUP)] = Field(8, ge=0, le=1024)
    """The k of pass@k before and after; 0 leaves that out."""


class ControlSettings(ControlEffort):
    """Whether training beat the untrained model at its best."""

    enabled: bool = False
    """End the run by evaluating the untrained model at its best, and say whether training beat that."""
