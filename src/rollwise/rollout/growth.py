"""Growing many trees at once. Each tree's growth is a coroutine, which awaits the functions below, or a future."""

from __future__ import annotations

import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from rollwise.inference.request import Request
from rollwise.tree import Segment

if TYPE_CHECKING:
    from rollwise.inference.sampler import Sampler

Item = TypeVar("Item")
Result = TypeVar("Result")
GrowthCoroutine = Coroutine[Any, Any, Result]


@dataclass(frozen=True, slots=True)
class _Extend:
    requests: Sequence[tuple[Segment, Request]]
    keys: Sequence[int]


@dataclass(frozen=True, slots=True)
class _Batched:
    function: Callable[[list[Any]], Sequence[Any]]
    items: Sequence[Any]


@dataclass(frozen=True, slots=True)
class _Together:
    growths: Sequence[GrowthCoroutine[Any]]


@dataclass(frozen=True, slots=True)
class _Beside:
    growth: GrowthCoroutine[Any]


@types.coroutine
def extend(requests: Sequence[tuple[Segment, Request]], keys: Sequence[int] = ()) -> Generator[Any, Any, list[Segment]]:
    """Have the policy write one child for each parent and request. `keys` replace those that children get by order."""
    return (yield _Extend(requests, keys)) if requests else []


@types.coroutine
def batched(
    function: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item]
) -> Generator[Any, Any, Sequence[Result]]:
    """`function(items)`, in one call with the items of all trees that ask for it once all else is idle."""
    return (yield _Batched(function, items)) if items else []


@types.coroutine
def together(growths: Sequence[GrowthCoroutine[Result]]) -> Generator[Any, Any, list[Result]]:
    """Run growths side by side, none waiting for another, and return what they return."""
    return (yield _Together(growths)) if growths else []


@types.coroutine
def beside(growth: GrowthCoroutine[Result]) -> Generator[Any, Any, Future[Result]]:
    """Start a growth, and go on without waiting for it."""
    return (yield _Beside(growth))  # type: ignore[no-any-return]


def grow(sampler: Sampler, growths: Sequence[GrowthCoroutine[Result]]) -> list[Result]:
    """Run all growths, and return what they return. Without futures, their requests alone decide the schedule."""

    async def everything() -> list[Result]:
        return await together(growths)

    scheduler = _Scheduler(sampler)
    try:
        with sampler.session():
            return scheduler.run(everything())  # type: ignore[no-any-return]
    finally:
        for growth in (*scheduler.started, *growths):
            growth.close()


@dataclass(eq=False, slots=True)
class _Job:
    growth: GrowthCoroutine[Any]
    place: tuple[int, ...] = ()
    """Its index among its siblings, after those of its ancestors."""
    parent: _Job | None = None
    returned: Future[Any] = field(default_factory=Future)
    """For one without a parent."""
    results: list[Any] = field(default_factory=list)
    """The segments or the children's results that it waits for, of which `missing` are not there yet."""
    missing: int = 0


class _Scheduler:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._writing: dict[Segment, _Job] = {}
        self._waiting: dict[_Job, Future[Any]] = {}
        self._calls: dict[_Job, _Batched] = {}
        self.started: list[GrowthCoroutine[Any]] = []

    def run(self, growth: GrowthCoroutine[Any]) -> Any:
        self.started.append(growth)
        main = _Job(growth)
        self._resume(main, None)
        while self._writing or self._waiting or self._calls:
            if self._writing:
                for segment in self._sampler.step():
                    self._arrived(self._writing.pop(segment))
            elif self._waiting:
                wait(self._waiting.values(), return_when=FIRST_COMPLETED)
            else:
                self._call()
            while ready := [job for job, future in self._waiting.items() if future.done()]:
                for job in ready:
                    del self._waiting[job]
                    self._resume(job, None)
        return main.returned.result()

    def _resume(self, job: _Job, value: Any) -> None:
        try:
            awaited = job.growth.send(value)
        except StopIteration as stop:
            return self._return(job, stop.value)
        match awaited:
            case _Extend(requests, keys):
                job.results = [self._sampler.submit(*request) for request in requests]
                for child, key in zip(job.results, keys, strict=False):
                    child.key = key
                job.missing = len(requests)
                self._writing.update(dict.fromkeys(job.results, job))
            case _Together(growths):
                job.results = [None] * len(growths)
                job.missing = len(growths)
                self.started += growths
                for index, growth in enumerate(growths):
                    self._resume(_Job(growth, (*job.place, index), job), None)
            case _Beside(growth):
                self.started.append(growth)
                other = _Job(growth, job.place)
                self._resume(other, None)
                self._resume(job, other.returned)
            case _Batched():
                self._calls[job] = awaited
            case _:
                self._waiting[job] = awaited
        return None

    def _return(self, job: _Job, result: Any) -> None:
        if job.parent is None:
            job.returned.set_result(result)
        else:
            job.parent.results[job.place[-1]] = result
            self._arrived(job.parent)

    def _arrived(self, job: _Job) -> None:
        job.missing -= 1
        if not job.missing:
            self._resume(job, job.results)

    def _call(self) -> None:
        """One call of each function that is asked for, with the items in the order of the trees."""
        for function in dict.fromkeys(self._calls[job].function for job in self._callers()):
            asked = {
                job: self._calls.pop(job).items for job in self._callers() if self._calls[job].function == function
            }
            results = iter(function([item for items in asked.values() for item in items]))
            for job, items in asked.items():
                self._resume(job, [next(results) for _ in items])

    def _callers(self) -> list[_Job]:
        return sorted(self._calls, key=lambda job: job.place)
