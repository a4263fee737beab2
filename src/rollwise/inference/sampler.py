"""What every sampler does: it takes requests for children of a segment, and finishes them in its own order."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from rollwise.inference.request import Request
from rollwise.inference.sampling import sample_tokens
from rollwise.inference.stop_strings import TextFinder
from rollwise.ledger import Ledger
from rollwise.models.head import Targets
from rollwise.models.policy import Policy
from rollwise.models.truncation import Truncation
from rollwise.models.vocabulary import check_known
from rollwise.tree import Author, Finish, Segment


@dataclass(eq=False, slots=True)
class SampledSequence:
    """A segment that is being written."""

    segment: Segment
    request: Request
    room: int
    last: int
    """The token that the model reads next."""
    before: Sequence[int] = ()
    """What the policy wrote just before it, in earlier edges, where a stop string may have begun."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def left(self) -> int:
        """The most tokens that it may still get."""
        edge = self.request.edge
        return max(1, min(self.room, (edge and edge.tokens) or self.room) - len(self.tokens))

    def publish(self) -> None:
        self.segment.tokens = np.array(self.tokens, np.int32)
        self.segment.logprobs = np.array(self.logprobs, np.float32)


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
        """The most tokens that a decode step adds to an answer."""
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
        self._waiting.append(SampledSequence(child, request, room, int(parent.tokens[-1]), before))
        return child

    def _advance(self, sequences: Sequence[SampledSequence], logits: Tensor) -> None:
        """Give each sequence one more token. A sequence that ends with it has its `finish` set."""
        drawn = sample_tokens(
            logits,
            [sequence.request.temperature for sequence in sequences],
            [sequence.segment.key for sequence in sequences],
            [len(sequence.tokens) for sequence in sequences],
            self.truncation,
        )
        if any(sequence.request.scored_at for sequence in sequences):
            tokens = torch.tensor([token for token, _, _ in drawn], device=logits.device)
            temperatures = torch.tensor(
                [sequence.segment.temperature or 1 for sequence in sequences], device=logits.device
            )
            targets = Targets(tokens, temperatures, self.truncation)
            scores = targets.pick(targets.logprobs(logits)).tolist()
            drawn = [(token, score, entropy) for (token, _, entropy), score in zip(drawn, scores, strict=True)]
        for sequence, own in zip(sequences, drawn, strict=True):
            self._append(sequence, *own)

    def _append(self, sequence: SampledSequence, token: int, logprob: float, entropy: float) -> None:
        sequence.last = token
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        sequence.segment.entropy += entropy
        sequence.segment.finish = self._finish(sequence)
        if sequence.segment.finish:
            sequence.publish()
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
