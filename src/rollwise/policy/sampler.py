"""What every sampler does: it takes requests for children of a segment, and finishes them in its own order."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.ledger import Cost, Ledger
from rollwise.policy.drawing import Truncation, draw
from rollwise.policy.head import Targets
from rollwise.policy.model import Policy
from rollwise.tree import Author, Finish, Origin, Segment


@dataclass(frozen=True, slots=True)
class Edge:
    """Where a segment ends with its answer unfinished: at a length, or at one of some texts."""

    tokens: int | None = None
    texts: tuple[str, ...] = ()

    def ends(self, tokens: Sequence[int], tokenizer: Any) -> bool:
        if len(tokens) == self.tokens or not self.texts:
            return len(tokens) == self.tokens
        reach = max(len(text.encode()) for text in self.texts) + 1  # no token is shorter than a byte
        tail = tokenizer.decode(tokens[-reach:])
        return any(text in tail for text in self.texts)


@dataclass(frozen=True, slots=True)
class Request:
    """How to draw a child."""

    temperature: float
    max_tokens: int
    """The limit on all that the policy writes on the path, ancestors included."""
    edge: Edge | None = None
    origin: Origin = Origin.FRESH
    cost: Cost = "tokens/generated"
    scored_at: float | None = None
    """Record the child as if it had been drawn at this other temperature."""
    continued: bool = False
    """Whether more may follow even after a stop token, as it does in an agent's episode."""


@dataclass(eq=False, slots=True)
class Row:
    """A segment that is being written."""

    segment: Segment
    request: Request
    room: int
    last: int
    """The token that the model reads next."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def publish(self) -> None:
        self.segment.tokens = np.array(self.tokens, np.int32)
        self.segment.logprobs = np.array(self.logprobs, np.float32)


class Sampler(ABC):
    def __init__(self, policy: Policy, truncation: Truncation, ledger: Ledger) -> None:
        self.policy = policy
        self.truncation = truncation
        self.ledger = ledger
        self._waiting: deque[Row] = deque()

    @property
    def width(self) -> int:
        """How many answers it can write at once."""
        return self.policy.settings.max_rows

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """The weights must stand still within a session, and all its memory is released at the end."""

    @abstractmethod
    def step(self) -> list[Segment]:
        """Do some work, and return the segments that it finished."""

    def submit(self, parent: Segment, request: Request) -> Segment:
        """Attach an empty child, which has its tokens by the time `step` returns it."""
        child = Segment(
            np.empty(0, np.int32),
            parent,
            Author.POLICY,
            temperature=request.scored_at or request.temperature,
            version=self.policy.version,
            origin=request.origin,
        )
        self._waiting.append(Row(child, request, request.max_tokens - parent.written, int(parent.tokens[-1])))
        return child

    def _advance(self, rows: Sequence[Row], logits: Tensor) -> None:
        """Give each row one more token. A row that ends with it has its `finish` set."""
        drawn = draw(
            logits,
            [row.request.temperature for row in rows],
            [row.segment.key for row in rows],
            [len(row.tokens) for row in rows],
            self.truncation,
        )
        if any(row.request.scored_at for row in rows):
            tokens = torch.tensor([token for token, _, _ in drawn], device=logits.device)
            temperatures = torch.tensor([row.segment.temperature or 1 for row in rows], device=logits.device)
            targets = Targets(tokens, temperatures, self.truncation)
            scores = targets.pick(targets.logprobs(logits)).tolist()
            drawn = [(token, score, entropy) for (token, _, entropy), score in zip(drawn, scores, strict=True)]
        for row, own in zip(rows, drawn, strict=True):
            self._append(row, *own)

    def _append(self, row: Row, token: int, logprob: float, entropy: float) -> None:
        row.last = token
        row.tokens.append(token)
        row.logprobs.append(logprob)
        row.segment.entropy += entropy
        if token in self.policy.stop_ids:
            row.segment.finish = Finish.STOP
        elif len(row.tokens) >= row.room:
            row.segment.finish = Finish.LENGTH
        elif row.request.edge and row.request.edge.ends(row.tokens, self.policy.tokenizer):
            row.segment.finish = Finish.EDGE
        if row.segment.finish:
            row.publish()
            self.ledger.add(row.request.cost, len(row.tokens))


Samplers = Callable[[Truncation, Ledger], Sampler]
