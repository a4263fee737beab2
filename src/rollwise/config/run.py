"""Settings of a run's length, order, checkpoints, logs, controls and push to the Hub."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from rollwise.settings import Settings
from rollwise.settings.limits import AMOUNT, GROUP, TOKENS, Limit
from rollwise.settings.marks import Help, Needs


class StopSettings(Settings):
    """Limits on a run's length, besides steps."""

    epochs: Annotated[PositiveFloat | None, Limit(AMOUNT)] = None
    """Stop after drawing this many times the number of problems. With no rule at all, one sweep of the data."""
    tokens: PositiveInt | None = None
    """Stop after generating this many tokens, discarded ones and summaries included."""
    compute: PositiveInt | None = None
    """Stop after this many tokens through the model, where a backward pass counts as two more."""
    minutes: Annotated[PositiveFloat | None, Limit(AMOUNT)] = None
    """Stop after this much training time, without evaluation and saving."""


class OrderSettings(Settings):
    """The order in which problems are drawn."""

    shuffle: bool = True
    """Shuffle the problems anew for each sweep."""
    revisit: PositiveInt | None = None
    """Bring each prompt back after this many steps, so that a large data set has something to replay. By default up
    to 8 in a run that would otherwise replay nothing, unless stop.epochs is set; with null, never."""
    visits: Annotated[int, Needs("order.revisit")] = Field(3, ge=2)
    """With order.revisit, how often a prompt is drawn before the run moves on."""


class CheckpointSettings(Settings):
    """When checkpoints are saved, and how many stay."""

    minutes: Annotated[PositiveFloat | None, Limit(AMOUNT)] = 15
    """Also save when this much time has passed since the last checkpoint."""
    keep: PositiveInt | None = 2
    """How many of the latest stay, besides the best. With null all stay, but those of checkpoint.minutes."""


class LogSettings(Settings):
    """Loggers and the terminal."""

    to: Annotated[list[Literal["tensorboard", "wandb", "mlflow", "trackio"]], Help.COMMON] = Field([])
    """Where metrics go besides metrics.jsonl."""
    samples: int = Field(4, ge=0)
    """Answers of each step to write to samples.jsonl, to different prompts. With 0 there is no attempts.jsonl."""
    quiet: bool = False
    """Print nothing but warnings."""


class ControlSettings(Settings):
    """Whether training beat the untrained model at its best."""

    enabled: bool = False
    """End the run by evaluating the untrained model at its best, and say whether training beat that. On under
    the default of eval.holdout."""
    brief: Annotated[bool, Needs("controls.enabled")] = False
    """Give extra room and pass@k only as far as evaluations and controls stay within a fifth of the run's work. On
    where the controls were not asked for."""
    examples: int = Field(4, ge=0, le=64)
    """How many of the run's right answers to training problems the untrained model is shown."""
    max_tokens: Annotated[PositiveInt | None, Limit(TOKENS)] = None
    """Its room to finish; by default eight times the held-out limit, as far as its context allows."""
    samples: Annotated[int, Limit(GROUP)] = Field(8, ge=0, le=1024)
    """The k of pass@k before and after; 0 leaves that out."""


class HubSettings(Settings):
    """Pushing the final model to the Hugging Face Hub."""

    repo: str | None = Field(None, pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")
    """Push the final model and its card to this repository, NAME or OWNER/NAME."""
    private: bool = True
    """Whether it is private, if it is new."""
