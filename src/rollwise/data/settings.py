"""How data is read, and how a prompt becomes the model's input."""

import datetime
import io
import logging
from typing import Annotated, Any, Literal, Self

import pydantic

from rollwise.data.columns import fold
from rollwise.data.nesting import check_row
from rollwise.settings import Place, Settings
from rollwise.settings.marks import Needs, OnResume, ReadBy, Text

log = logging.getLogger(__name__)

ANY_UNKNOWN = "*"  # in `dataset.ignore`

Reading = Literal["label", "text", "from-0", "from-1"]


class DataSettings(Settings):
    """Splits, columns and limits of the data."""

    config: Annotated[str | None, ReadBy.ROLLOUT] = None
    """The configuration of a Hub data set, such as `main`."""
    split: str | None = None
    """The split of a data set that has several."""
    prompt: str | None = None
    """The column that holds the prompt, where it is not recognised. `a.b` reaches into a column."""
    answer: str | None = None
    """The column that holds the gold answer, where it is not recognised. `a.b` reaches into a column."""
    completion: Annotated[str | None, Needs("method", "sft")] = None
    """For the method sft, the column that holds what the assistant writes, where it is not `completion`."""
    ignore: Annotated[tuple[str, ...], OnResume.NOTED] = ()
    """Columns, such as `system` or `tools`, and keys of messages that are to stay out of the conversation.
    * leaves out whatever is not understood."""
    gold_is: Annotated[Reading | None, OnResume.FREE] = None
    """How a multiple-choice gold names its option: by label, by text, or by place. By default the rows decide."""
    gold_lists: Annotated[bool | None, OnResume.FREE] = None
    """Whether a gold spelled ['a', 'b'] is a list of right answers. By default it is if all of a CSV file's are."""
    template: Annotated[str | None, Text.PROSE] = None
    """A prompt made of columns, such as '{context} {question}'."""
    pictures: str | None = None
    """The column that holds pictures, where it is neither `images` nor `image`; or none, to leave them out."""
    databases: Place | None = None
    """The folder of the SQLite files that the column `db_id` names; by default `database`, beside the data."""
    max_pixels: Annotated[pydantic.PositiveInt, OnResume.FREE] = 40_000_000
    """Refuse a picture with more pixels than this. vision.shrink_to scales pictures down instead."""
    encoding: str | None = None
    """The encoding of a text file that is not Unicode, such as cp1252."""
    max_row_chars: Annotated[pydantic.PositiveInt, OnResume.FREE] = 1_000_000
    """Refuse a row with more characters than this."""
    max_prompt_tokens: Annotated[pydantic.PositiveInt | None, ReadBy.ROLLOUT] = None
    """The longest prompt allowed, under sft with its completion. The model's context is a limit in any case."""
    overlong: Annotated[Literal["error", "drop"], ReadBy.ROLLOUT] = "error"
    """What to do about longer prompts. They are never cut."""

    def ignores(self, column: str) -> bool:
        return fold(column) in map(fold, self.ignore)

    def warn_unread(self, source: object) -> None:
        """For a source that brings its own split and columns."""
        unread = ("config", "split", "prompt", "answer", "template", "gold_is", "gold_lists")
        if given := [key for key in unread if getattr(self, key)]:
            log.warning("dataset.%s will have no effect on %s, which brings its own.", given[0], source)

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError(f"'{name}' is not an encoding. Try utf-8, utf-16 or cp1252.") from None
        return name

    @pydantic.model_validator(mode="after")
    def _one_source_of_prompts(self) -> Self:
        if self.prompt and self.template:
            raise ValueError("give either a prompt column or a template, not both.")
        return self


class ChatSettings(Settings):
    """The chat template."""

    args: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Arguments for the chat template, such as enable_thinking=false."""
    template: Annotated[Place | None, Text.PROSE, OnResume.UNCOMPARED] = None
    """A Jinja file or text to use in place of the model's chat template, or `none` for raw text."""
    date: Annotated[str | None, OnResume.NOTED] = None
    """The day that a template takes for today, as 2026-01-31. A run keeps the day on which it began."""

    @pydantic.field_validator("date", mode="before")
    @classmethod
    def _is_a_day(cls, day: Any) -> str | None:
        return None if day is None else datetime.date.fromisoformat(str(day)).isoformat()

    @pydantic.field_validator("args")
    @classmethod
    def _shallow(cls, args: dict[str, Any]) -> dict[str, Any]:
        check_row("chat.args", args)
        return args


class VisionSettings(Settings):
    """Pictures."""

    shrink_to: pydantic.PositiveInt | None = None
    """Scale larger pictures down to this many pixels before the model's processor sees them."""
    args: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Arguments for the image processor, such as do_image_splitting=false."""


class TrainedVisionSettings(VisionSettings):
    """Pictures, and whether their encoder is trained."""

    frozen: bool = False
    """Train only the language model. A picture's features are then kept from one visit to the next."""
