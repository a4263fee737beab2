"""One sampler made of all ranks' own. They write a few tokens, report what is finished, and take new requests."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rollwise.backends.base import Policy
from rollwise.data.image_processor import ImageProcessor
from rollwise.distributed.mirror import Payload, Sender, unpack
from rollwise.distributed.process_group import ProcessGroup
from rollwise.distributed.scatter import scatter
from rollwise.errors import RollwiseError
from rollwise.inference.request import Request
from rollwise.inference.sampler import SampledSequence, Sampler
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

_TOKENS = 16  # of an answer, between reports
_WRITTEN = ("tokens", "logprobs", "entropy", "finish")

Submission = tuple[int, int, int, Request]  # the new segment's number and key, its parent's number, and the request


class ScatterSampler(Sampler):
    """Rank 0's side."""

    def __init__(self, process_group: ProcessGroup, policy: Policy, truncation: Truncation, ledger: Ledger) -> None:
        super().__init__(policy, truncation, ledger)
        self._process_group = process_group
        self._senders: list[Sender] = []
        self._running: list[dict[int, SampledSequence]] = []
        self._writers: dict[Segment, int] = {}

    @property
    def width(self) -> int:
        return super().width * self._process_group.size

    @contextmanager
    def session(self) -> Iterator[None]:
        self._senders = [Sender() for _ in range(self._process_group.size)]
        self._running = [{} for _ in range(self._process_group.size)]
        try:  # a signal that comes during the order takes effect as it returns
            self._process_group.call_all("open_sampling_job", self.truncation, self.policy.backend.name)
            yield
        finally:
            self._senders = []
            self._running = []
            self._writers = {}
            self._waiting.clear()
            self._process_group.worker.close_sampling_job()
            with suppress(RollwiseError):  # the failure that put them out of step is the one to report
                self._process_group.call_all("close_sampling_job")

    def step(self) -> list[Segment]:
        shards = self._scatter()
        finished = []
        reports = self._process_group.call(
            "write", [self._submissions(rank, sequences) for rank, sequences in enumerate(shards)]
        )
        for running, (written, costs) in zip(self._running, reports, strict=True):
            self.ledger.absorb(costs)
            for number, values in written.items():
                finished.append(segment := running.pop(number).segment)
                for name, value in zip(_WRITTEN, values, strict=True):
                    setattr(segment, name, value)
        return finished

    def _scatter(self) -> list[list[SampledSequence]]:
        """A branch stays on the rank whose cache holds its path. Sequences that start at a prompt may go anywhere."""
        shards: list[list[SampledSequence]] = [[] for _ in self._running]
        fresh: dict[Segment | None, list[SampledSequence]] = {}
        while self._waiting:
            above = (sequence := self._waiting.popleft()).segment.above
            (shards[self._writers[above]] if above in self._writers else fresh.setdefault(above, [])).append(sequence)
        loads = [
            sum(sequence.room for sequence in (*own.values(), *new))
            for own, new in zip(self._running, shards, strict=True)
        ]
        scattered = scatter(
            fresh.values(),
            lambda sequences: sequences[0].segment.start + sum(sequence.room for sequence in sequences),
            loads,
        )
        return [kept + new for kept, new in zip(shards, scattered, strict=True)]

    def _submissions(self, rank: int, sequences: Sequence[SampledSequence]) -> tuple[Payload, list[Submission]]:
        sender = self._senders[rank]
        submissions = []
        for sequence in sequences:
            assert sequence.segment.parent is not None
            parent = sender.send(sequence.segment.parent)
            number = sender.enrol(sequence.segment)
            self._running[rank][number] = sequence
            self._writers[sequence.segment] = rank
            submissions.append((number, sequence.segment.key, parent, sequence.request))
        return sender.take(), submissions


class SamplingJob:
    """Every rank's side, for one session."""

    def __init__(self, sampler: Sampler, image_processor: ImageProcessor | None) -> None:
        self._sampler = sampler
        self._image_processor = image_processor
        self._stack = ExitStack()
        self._segments: dict[int, Segment] = {}
        self._unfinished: dict[Segment, int] = {}
        self._stack.enter_context(sampler.session())

    def write(
        self, payload: Payload, submissions: Sequence[Submission]
    ) -> tuple[dict[int, list[Any]], Mapping[str, float]]:
        unpack(payload, self._segments, self._image_processor)
        for number, key, parent, request in submissions:
            self._segments[number] = child = self._sampler.submit(self._segments[parent], request)
            child.key = key
            self._unfinished[child] = number
        written = {}
        for _ in range(max(1, _TOKENS // self._sampler.stride)):
            for segment in self._sampler.step() if self._unfinished else ():
                written[self._unfinished.pop(segment)] = [getattr(segment, name) for name in _WRITTEN]
        return written, self._sampler.ledger.take_counts()

    def close(self) -> None:
        self._stack.close()
