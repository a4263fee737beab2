"""The data that every stage passes on: a rollout is a tree of token segments."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Advantage = float | NDArray[np.float64]  # one for all tokens, or one for each


class Author(enum.Enum):
    PROMPT = "prompt"
    POLICY = "policy"
    ENVIRONMENT = "environment"


class Finish(enum.Enum):
    STOP = "stop"  # the policy wrote a stop token
    STRING = "string"  # it wrote a stop string, which ends in its last token
    LENGTH = "length"  # the answer ran into the length limit
    EDGE = "edge"  # the segment ended, and the answer can go on in children


class Origin(enum.Enum):
    FRESH = "fresh"
    ADDED = "added"  # the rest of an adaptive group, drawn as its first answer was
    EXPLORED = "explored"  # a second, hotter group
    REPLAYED = "replayed"


@dataclass(frozen=True, slots=True)
class Observation:
    """An environment's answer to a turn."""

    tokens: Sequence[int]
    """What is appended to the turn."""
    messages: Sequence[Mapping[str, Any]]
    """The turn and its replies, as reward functions see them."""
    facts: frozenset[str] = frozenset()
    """What it revealed. Episodes that know the same facts are in the same state."""
    calls: int = 0
    failures: int = 0
    outage: bool = False
    """Whether a call failed through a server's fault, and not the policy's."""


@dataclass(eq=False, slots=True, repr=False)
class Segment:
    """A run of token ids that continues its parent. Making one attaches it to that parent."""

    tokens: Tokens
    parent: Segment | None = None
    author: Author = Author.PROMPT
    key: int = 0
    """Names its random stream. A child's follows from its parent's and its place among its siblings."""
    images: Any = None
    """The pictures that a prompt's placeholder tokens stand for."""
    observation: Observation | None = None
    episode: ProgramEpisode | None = None

    # How the policy drew it.
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    temperature: float = 1.0
    version: int = 0
    """The number of optimiser steps that the weights had taken."""
    entropy: float = 0.0
    """The entropy of the untruncated distribution, summed over its tokens."""
    finish: Finish | None = None
    origin: Origin = Origin.FRESH

    # How a leaf was judged. A reward of None takes it out of its group.
    reward: float | None = None
    correct: bool = False
    parts: Mapping[str, float | None] = field(default_factory=dict)
    """Each reward function's own value."""
    failure: str | None = None
    """How a reward, or a server behind an agent's call, failed on it."""

    children: list[Segment] = field(default_factory=list, init=False)
    start: int = field(default=0, init=False)
    """The position of its first token in the whole sequence."""
    depth: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.parent is not None:
            self.key = stream(self.parent.key, len(self.parent.children))
            self.start = self.parent.end
            self.depth = self.parent.depth + 1
            self.parent.children.append(self)

    def __repr__(self) -> str:
        return f"Segment({self.author.value}, {self.start}:{self.end}, {len(self.children)} children)"

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def inputs(self) -> Tokens:
        """What the model reads to predict `tokens`: the parent's last token, then all but its own last.

        With this shift a segment owns exactly the positions that predict its tokens. So a child starts
        from its ancestors' keys and values alone, and no logits are kept or shared between siblings.
        """
        if self.parent is None:
            return self.tokens[:-1]
        return np.concatenate([self.parent.tokens[-1:], self.tokens])[:-1]

    @property
    def input_start(self) -> int:
        """The position of the first of `inputs`."""
        return max(self.start - 1, 0)

    @property
    def written(self) -> int:
        """How many tokens its `turns` have."""
        return sum(len(segment.tokens) for segment in self.turns())

    @property
    def unstopped(self) -> list[int]:
        """Its tokens, without the stop token if it ended in one."""
        return self.tokens[: -1 if self.finish is Finish.STOP else None].tolist()  # type: ignore[no-any-return]

    @property
    def is_leaf(self) -> bool:
        """Whether an answer ends with it."""
        return self is self.episode.turns[-1] if self.episode else not self.children

    @property
    def left_out(self) -> bool:
        """Whether a failure left it unjudged, so that it is neither right nor wrong."""
        return self.failure is not None and self.reward is None

    @property
    def is_judged(self) -> bool:
        """Whether `correct` says anything: a reward was asked, and it was not left out."""
        return (bool(self.parts) or self.reward is not None) and not self.left_out

    @property
    def above(self) -> Segment | None:
        """Its parent; or, after an observation, the turn which that answered."""
        parent = self.parent
        return parent.parent if parent is not None and parent.author is Author.ENVIRONMENT else parent

    @property
    def tip(self) -> Segment:
        """Where the answer goes on: after the observation that it got, if it got one."""
        return self.children[0] if self.children and self.children[0].author is Author.ENVIRONMENT else self

    def path(self) -> list[Segment]:
        """The segments from the root down to this one."""
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        return path[::-1]

    def sequence(self) -> Tokens:
        """All tokens from the root down to this segment's last."""
        return np.concatenate([segment.tokens for segment in self.path()])

    def turns(self) -> list[Segment]:
        """The policy's segments on the way here; or in a program's episode, those of all its branches."""
        if self.episode:
            return list(self.episode.turns)
        return [segment for segment in self.path() if segment.author is Author.POLICY]

    def history(self) -> list[Segment]:
        """Its `turns` and all that they read, parents before children. Without branches, that is its path."""
        if self.episode:
            return list(dict.fromkeys(segment for turn in self.episode.turns for segment in turn.path()))
        return self.path()

    def observations(self) -> list[Observation]:
        return [segment.observation for segment in self.history() if segment.observation]

    def answer(self) -> list[int]:
        """The tokens of its `turns`."""
        return [token for segment in self.turns() for token in segment.tokens.tolist()]

    def walk(self) -> list[Segment]:
        """This segment and all below it, depth first, parents before children."""
        order = []
        stack = [self]
        while stack:
            order.append(segment := stack.pop())
            if segment.children:
                stack += segment.children[::-1]
        return order


@dataclass(eq=False, slots=True)
class ProgramEpisode:
    """The replies that one run of an agent's program got, which are one answer. Making one attaches it to them.

    A program writes its own prompts, so they may lie on several branches, under roots that are the environment's.
    """

    turns: Sequence[Segment]
    """The last is the leaf, which stands for all."""
    result: Any = None
    """What the program returned, or how it failed."""

    def __post_init__(self) -> None:
        for turn in self.turns:
            turn.episode = self


@dataclass(eq=False, slots=True)
class Tree:
    """All segments of one problem."""

    problem: int
    """The problem's index in its data set."""
    root: Segment
    visit: int = 1
    """How often the problem has been drawn, this time included."""
    classes: dict[Segment, list[Segment]] = field(default_factory=dict)
    """For each inner node whose state is known, all nodes in that state. Members share one list."""
    similarity: dict[Segment, float] = field(default_factory=dict)
    """How alike the states before and after a segment are, where that is known."""
    moved: int = 0
    """Children that redundant nodes gave up to novel ones."""
    episodes: list[ProgramEpisode] = field(default_factory=list)
    """A program's. None of their segments is below `root`."""

    def segments(self) -> list[Segment]:
        """The root, all below it, and the turns of `episodes`."""
        return self.root.walk() + [turn for episode in self.episodes for turn in episode.turns]

    def edges(self, origin: Origin = Origin.FRESH) -> list[Segment]:
        policy = Author.POLICY  # looking up an enum's member costs more than the rest
        return [s for s in self.segments() if s.author is policy and s.origin is origin]

    def leaves(self, origin: Origin = Origin.FRESH) -> list[Segment]:
        return [segment for segment in self.edges(origin) if segment.is_leaf]

    def group(self) -> list[Segment]:
        """The answers that are neither explored nor replayed."""
        return self.leaves() + self.leaves(Origin.ADDED)

    @property
    def is_hard(self) -> bool:
        """Whether answers of its group were judged, and none was correct."""
        verdicts = [leaf.correct for leaf in self.group() if not leaf.left_out]
        return bool(verdicts) and not any(verdicts)


@dataclass(frozen=True, slots=True)
class Term:
    """All that the learner is told about a segment: each of its tokens adds `weight` times its loss."""

    segment: Segment
    advantage: Advantage
    weight: float
    imitated: bool = False
    """Whether its loss is the plain likelihood, with no ratio to the policy that drew it."""


def is_nonzero(advantage: Advantage) -> bool:
    return bool(advantage.any() if isinstance(advantage, np.ndarray) else advantage)


def stream(*names: int | str) -> int:
    """A 64-bit key for the random stream with these names, the same on every machine."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, names)).encode(), digest_size=8).digest())
