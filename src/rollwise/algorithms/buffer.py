"""What the stages that store answers share: records, and first-in, first-out queues of them."""

import math
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwise.algorithms.batch import Advantages, token_mean
from rollwise.tree import Author, Origin, ProgramEpisode, Segment

_PROMPT = -1  # as a parent
_NOTHING = -2
_OVERHEAD = 900  # bytes of Python objects around a record's arrays
_ARRAYS = {"tokens": "int32", "logprobs": "float32", "parents": "int32", "lengths": "int32", "advantages": "float64"}
_SCALARS = {"problem": "int64", "version": "int64", "temperature": "float64", "reward": "float64", "used": "bool"}


@dataclass(eq=False, slots=True)
class Record:
    """A stored answer or a whole stored tree, in a few flat arrays, without its problem's prompt."""

    problem: int
    version: int
    temperature: float
    reward: float
    """The answer's reward, or the mean over a tree's leaves."""
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    parents: NDArray[np.int32]
    """For each segment, the index of its parent, or `_PROMPT`. A program's own prompts follow `_NOTHING`."""
    lengths: NDArray[np.int32]
    advantages: NDArray[np.float64]
    """NaN for a segment that only leads to a trained one. An observation's log-probs are NaN too."""
    used: bool = False

    @classmethod
    def of(cls, problem: int, advantages: Advantages) -> Self:
        """Freeze segments with their advantages, and all that lies between them and the prompt."""
        history = dict.fromkeys(segment for trained in advantages for segment in trained.history())
        segments = [segment for segment in history if segment.author is not Author.PROMPT]
        index: dict[Segment | None, int] = {segment: place for place, segment in enumerate(segments)}
        index[None] = _NOTHING
        first = next(iter(advantages))
        rewards = [s.reward for s in advantages if s.reward is not None]
        return cls(
            problem,
            first.version,
            first.temperature,
            sum(rewards) / len(rewards),
            np.concatenate([segment.tokens for segment in segments]),
            np.concatenate([_logprobs(segment) for segment in segments]),
            np.array([index.get(segment.parent, _PROMPT) for segment in segments], np.int32),
            np.array([len(segment.tokens) for segment in segments], np.int32),
            np.array([token_mean(advantages.get(segment, math.nan)) for segment in segments], np.float64),
        )

    @property
    def nbytes(self) -> int:
        return _OVERHEAD + 8 * len(self.tokens) + 16 * len(self.lengths)

    def graft(self, root: Segment) -> Advantages:
        """Attach the record under its prompt. Returns its segments with their frozen advantages."""
        segments: list[Segment] = []
        above = {_PROMPT: root, _NOTHING: None}
        start = 0
        for parent, length in zip(self.parents.tolist(), self.lengths.tolist(), strict=True):
            segments.append(
                Segment(
                    self.tokens[start : start + length],
                    above[parent] if parent < 0 else segments[parent],
                    Author.ENVIRONMENT if math.isnan(self.logprobs[start]) else Author.POLICY,
                    logprobs=self.logprobs[start : start + length],
                    temperature=self.temperature,
                    version=self.version,
                    origin=Origin.REPLAYED,
                    reward=self.reward,
                )
            )
            start += length
        if self.parents[0] == _NOTHING:
            ProgramEpisode([segment for segment in segments if segment.author is Author.POLICY])
        return {s: a for s, a in zip(segments, self.advantages.tolist(), strict=True) if not math.isnan(a)}


def _logprobs(segment: Segment) -> NDArray[np.float32]:
    return segment.logprobs if segment.author is Author.POLICY else np.full(len(segment.tokens), np.nan, np.float32)


def to_arrays(records: Sequence[Record]) -> dict[str, NDArray[Any]]:
    arrays = {name: np.array([getattr(r, name) for r in records], kind) for name, kind in _SCALARS.items()}
    for name, kind in _ARRAYS.items():
        arrays[name] = np.concatenate([np.empty(0, kind), *(getattr(record, name) for record in records)])
        arrays[f"{name}_ends"] = np.cumsum([len(getattr(record, name)) for record in records], dtype=np.int64)
    return arrays


def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> list[Record]:
    columns = {name: arrays[name].tolist() for name in _SCALARS}
    for name in _ARRAYS:  # copies, or one surviving record would keep all the others' memory
        columns[name] = [part.copy() for part in np.split(arrays[name], arrays[f"{name}_ends"])[:-1]]
    return [Record(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


class Buffer:
    """One queue of `capacity` records for each problem, or one for all, under one bound on memory."""

    def __init__(self, capacity: int, max_gb: float, *, per_problem: bool) -> None:
        self._capacity = capacity
        self._max_bytes = max_gb * 2**30
        self._per_problem = per_problem
        self._queues: dict[int, deque[Record]] = {}
        self._by_age: OrderedDict[Record, None] = OrderedDict()
        self._bytes = 0
        self._evicted_unused = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def records(self, problem: int = 0) -> list[Record]:
        """A queue's records, oldest first."""
        return list(self._queues.get(self._queue_of(problem), ()))

    def problems(self) -> list[int]:
        return sorted(self._queues)

    def add(self, record: Record) -> None:
        queue = self._queues.setdefault(self._queue_of(record.problem), deque())
        queue.append(record)
        self._by_age[record] = None
        self._bytes += record.nbytes
        if len(queue) > self._capacity:
            self._evict(queue[0])
        while self._bytes > self._max_bytes:
            self._evict(next(iter(self._by_age)))

    def extend(self, records: Sequence[Record]) -> None:
        for record in records:
            self.add(record)

    def metrics(self) -> dict[str, float]:
        return {"records": len(self), "bytes": self._bytes, "evicted_unused": self._evicted_unused}

    def state(self) -> dict[str, NDArray[Any]]:
        return to_arrays(list(self._by_age)) | {"evicted_unused": np.array([self._evicted_unused], np.int64)}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Fill an empty buffer."""
        self._evicted_unused = int(state["evicted_unused"][0])
        self.extend(from_arrays(state))

    def _queue_of(self, problem: int) -> int:
        return problem if self._per_problem else 0

    def _evict(self, oldest: Record) -> None:
        key = self._queue_of(oldest.problem)
        self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        del self._by_age[oldest]
        self._bytes -= oldest.nbytes
        if not oldest.used:
            self._evicted_unused += 1
