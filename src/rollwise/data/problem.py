"""A problem, as every reader and generator delivers it, and the conversation that it opens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollwise.data.pictures import Picture

Message = dict[str, Any]
"""In the one form that `transcripts.py` describes."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """All that a chat template is given. Every layout of data is read into this."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    """Schemas, each as `{"type": "function", "function": {...}}`."""
    template_args: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Problem:
    prompt: str | list[Message]
    answer: str | None = None
    """The gold answer, as text; None where the data has none."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns but `prompt`, under their own names and unchanged, for users' reward functions."""
    where: str = field(default="", compare=False)
    """Its place in the data, for messages: `train.jsonl, line 3`."""
    alternatives: tuple[str, ...] = ()
    """Other answers that are just as right."""
    pictures: tuple[Picture, ...] = ()
    pieces: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Where dataset.template made the prompt: by turns the template's own text and a column's."""
    part: str = ""
    """Where a run has several data sets, the name of this problem's."""
    database: Path | None = field(default=None, compare=False)
    """The SQLite file that its question is about."""
    preamble: Sequence[Message] = ()
    """A system prompt and earlier turns from other columns. `prompt` stays the row's own, for users' functions."""
    tools: Sequence[dict[str, Any]] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    from_arrow: bool = field(default=False, compare=False, repr=False)
    """Whether a null in its columns' records may be Arrow's filler."""

    @property
    def conversation(self) -> Conversation:
        messages = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        start = 1 if self.preamble and messages[0]["role"] == "system" else 0
        return Conversation([*messages[:start], *self.preamble, *messages[start:]], self.tools, self.template_args)

    @property
    def whole_prompt(self) -> str | list[Message]:
        """With the preamble. It stays text where there is none."""
        return list(self.conversation.messages) if self.preamble else self.prompt

    def with_messages(self, messages: Sequence[Message]) -> "Problem":
        """These in place of all of its conversation's."""
        return replace(self, prompt=list(messages), preamble=())

    @property
    def picture_digests(self) -> str:
        return "".join(picture.digest for picture in self.pictures)

    @property
    def identity(self) -> str:
        """Equal for copies of one problem."""
        added = (self.preamble, self.tools, self.template_args)
        return str(self.prompt) + (str(added) if any(added) else "") + self.picture_digests
