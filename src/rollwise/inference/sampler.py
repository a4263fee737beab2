"""What every sampler does: it takes requests for children of a segment, and finishes them in its own order."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from rollwise.backends.base import Policy
from rollwise.backends.sampling import Draft
from rollwise.inference.request import Request
from rollwise.inference.stop_strings import TextFinder
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.models.vocabulary import check_known
from rollwise.tree import Author, Finish, Segment


@dataclass(eq=False, slots=True, kw_only=True)
class SampledSequence(Draft):
    """A draft with what ends it."""

    request: Request
    room: int
    before: Sequence[int] = ()
    """What the policy wrote just before it, in earlier edges, where a stop string may have begun."""
    logprobs: list[float] = field(default_factory=list)

    @property
    def left(self) -> int:
        """The most tokens that it may still get."""
        edge = self.request.edge
        return max(1, min(self.room, (edge and edge.tokens) or self.room) - len(self.tokens))


class Sampler(ABC):
    def __init__(self, policy: Policy, truncation: Truncation, ledger: Ledger) -> None:
        self.policy = policy
        self.truncation = truncation
        self.ledger = ledger
        self._waiting: deque[SampledSequence] = deque()
        self._finders: dict[tuple[str, ...], TextFinder] = {}

    @property
    def width(self) -> int:
        """How many answers it can write at once."""
        return self.policy.settings.max_rows

    @property
    def stride(self) -> int:
        """The most tokens that a step adds to an answer, within a session."""
        return 1

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """The weights must stand still within a session, and all its memory is released at the end."""

    @abstractmethod
    def step(self) -> list[Segment]:
        """Do some work, and return the segments that it finished."""

    def submit(self, parent: Segment, request: Request) -> Segment:
        """Attach an empty child, which has its tokens by the time `step` returns it."""
        check_known(self.policy.model, self.policy.tokenizer, int(parent.sequence().max()))
        child = Segment(
            np.empty(0, np.int32),
            parent,
            Author.POLICY,
            temperature=request.scored_at or request.temperature,
            version=self.policy.version,
            origin=request.origin,
        )
        room = request.max_tokens - parent.written
        before = _written_last(parent) if request.stop else ()
        last = int(parent.tokens[-1])
        is_rescored = bool(request.scored_at)
        self._waiting.append(
            SampledSequence(child, last, request.temperature, is_rescored, request=request, room=room, before=before)
        )
        return child

    def _append(self, sequence: SampledSequence, token: int, logprob: float, entropy: float) -> None:
        """A sequence that ends with this token has its `finish` set."""
        sequence.last = token
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        sequence.segment.entropy += entropy
        sequence.segment.finish = self._finish(sequence)
        if sequence.segment.finish:
            sequence.segment.tokens = np.array(sequence.tokens, np.int32)
            sequence.segment.logprobs = np.array(sequence.logprobs, np.float32)
            self.ledger.add(sequence.request.cost, len(sequence.tokens))

    def _finish(self, sequence: SampledSequence) -> Finish | None:
        edge = sequence.request.edge
        if sequence.last in self.policy.stop_ids:
            return Finish.STOP
        if self._wrote(sequence.request.stop, sequence.tokens, sequence.before):
            return Finish.STRING
        if len(sequence.tokens) >= sequence.room:
            return Finish.LENGTH
        if edge and (len(sequence.tokens) == edge.tokens or self._wrote(edge.texts, sequence.tokens)):
            return Finish.EDGE
        return None

    def _wrote(self, texts: tuple[str, ...], tokens: Sequence[int], before: Sequence[int] = ()) -> bool:
        if not texts:
            return False
        if texts not in self._finders:
            self._finders[texts] = TextFinder(texts, self.policy.tokenizer)
        return self._finders[texts].ends(tokens, before)


def _written_last(segment: Segment) -> list[int]:
    """The policy's tokens since the prompt or the last observation."""
    edges = list(takewhile(lambda edge: edge.author is Author.POLICY, reversed(segment.path())))
    return [token for edge in reversed(edges) for token in edge.tokens.tolist()]


Samplers = Callable[[Truncation, Ledger], Sampler]
