"""What goes into a reward, and what comes out."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from rollwise.data.problem import Message, Problem
from rollwise.data.reasoning import has_channels, split_reasoning
from rollwise.data.replies import ANY_FAMILY, Reply, ReplyReader
from rollwise.data.toolcalls import as_message
from rollwise.errors import RollwiseError

FailureKind = Literal["timeout", "error"]


class RewardError(RollwiseError):
    """A reward is broken, so that going on would train on noise."""


@dataclass(frozen=True)
class Response:
    problem: Problem
    text: str
    """As the model wrote it, with the marks of its reasoning and its calls."""
    token_ids: Sequence[int] = ()
    truncated: bool = False
    earlier: Sequence[Mapping[str, Any]] = ()
    """For an agent, `text` is the last turn, and these are the messages before it."""
    calls: int | None = None
    """How often an agent called a tool."""
    in_reasoning: bool = False
    """Whether `text` starts inside reasoning that the prompt, or its chat template, opened."""
    rendered: str | None = None
    """The prompt as the model saw it, where that is known."""
    outage: bool = False
    """Whether a server behind an agent's search or tool failed during the episode."""
    environment: Any = None
    """The episode's instance, in an environment with state."""
    environment_reward: Any = None
    """What its `get_reward` returned or raised."""
    verdict: "Outcome | None" = None
    """The reward that an agent's program returned, or how it failed. With one, no other reward is asked."""
    reader: ReplyReader = ANY_FAMILY

    @cached_property
    def reply(self) -> Reply:
        return self.reader.read(self.text, self.in_reasoning, self.problem.tools)

    @cached_property
    def answering(self) -> str:
        """The text that built-in rewards look for an answer in. A call is none, unless the gold is a call too."""
        if self.reply.calls and any(self.reader.read(gold).calls for gold in golds(self.problem)):
            return split_reasoning(self.text, self.in_reasoning)[1]
        return self.reply.answer

    @property
    def message(self) -> Message:
        """The last turn for users' functions. Tags such as `<think>` stay in its text, and channels do not."""
        reply = self.reply
        is_split = self._has_channels
        message = {"role": "assistant", "content": reply.answer if is_split else self.text}
        if calls := [call for call in reply.calls if call.arguments is not None]:
            message = as_message(calls, message["content"])
        return message | ({"reasoning_content": reply.reasoning.strip()} if is_split and reply.reasoning else {})

    @property
    def whole(self) -> str:
        """All that the policy wrote, and nothing that its environment did. Reasoning in a channel is left out."""
        turns = [message["content"] for message in self.earlier if message["role"] == "assistant"]
        if not self._has_channels:
            return "".join([*turns, self.text])
        last = split_reasoning(self.text, self.in_reasoning)[1] if self.reply.calls else self.reply.answer
        return "".join([*(split_reasoning(turn)[1] for turn in turns), last])

    @property
    def _has_channels(self) -> bool:
        opened = (self.rendered or "")[-40:] if self.in_reasoning else ""
        return bool(self.reader.response_template) or has_channels(opened + self.text)


@dataclass(frozen=True, slots=True)
class Score:
    reward: float | None
    """The weighted sum. None takes the response out of its group."""
    correct: bool
    parts: dict[str, float | None] = field(default_factory=dict)
    """Each reward's value, before its weight."""
    failure: FailureKind | None = None
    """With no reward beside it, the response was not judged, and is neither right nor wrong."""
    extracted: str | None = None
    """The normalised final answer, where a built-in reward knows it."""
    abstained: bool = False
    """Whether every reward that could call it correct gave None."""


@dataclass(frozen=True, slots=True)
class TrainerState:
    global_step: int = 0
    max_steps: int = 1
    """Never 0, since rewards divide by it."""
    epoch: float = 0.0


@dataclass(frozen=True, slots=True)
class Outcome:
    """One reward's verdict on one response."""

    value: float | None
    extracted: str | None = None
    failure: FailureKind | None = None
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Failed:
    """A check that gave no verdict. It may stand for several responses, each of which gets its `outcome`."""

    kind: FailureKind
    detail: str
    by_response: bool = True
    """Whether the response seems to have caused it."""

    def outcome(self, extracted: str | None = None) -> Outcome:
        # 0 and not None: a policy could otherwise escape a bad score by breaking the checker.
        return Outcome(0.0 if self.by_response else None, extracted, self.kind, self.detail)


@dataclass(slots=True)
class Log:
    """What the rewards have reported since it was last read."""

    means: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    extras: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def metric(self, name: str, value: float) -> None:
        self.means[name].append(float(value))

    def extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras[column].extend(values)

    def absorb(self, other: "Log") -> None:
        for name, values in other.means.items():
            self.means[name] += values
        for column, values in other.extras.items():
            self.extra(column, values)


class Reward(ABC):
    def check(self, problems: Sequence[Problem]) -> None:  # noqa: B027 (for some, any problem will do)
        """Raise where these problems lack something that the reward needs."""

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        """For each problem, whether the reward can make no sense of its gold."""
        return [False] * len(problems)

    @abstractmethod
    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]: ...


def golds(problem: Problem) -> tuple[str, ...]:
    return problem.alternatives if problem.answer is None else (problem.answer, *problem.alternatives)


def require_golds(name: str, problems: Sequence[Problem]) -> None:
    if lacking := [problem for problem in problems if not golds(problem)]:
        first = f" (first: {lacking[0].where})" if lacking[0].where else ""
        raise RollwiseError(
            f"The reward '{name}' needs a gold answer, and {len(lacking)} of {len(problems)} problems have "
            f"none{first}. Name the column that holds the answers with --dataset.answer, or give a --reward that "
            "needs none: your own function, or a generated task's (--reward countdown)."
        )
