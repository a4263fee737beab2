"""Growing many trees at once. Each tree's growth is a coroutine, which awaits `extend` and `batched`."""

import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rollwise.policy.sampler import Request, Sampler
from rollwise.tree import Segment

Item = TypeVar("Item")
Result = TypeVar("Result")
Growth = Coroutine[Any, Any, Result]


@dataclass(frozen=True, slots=True)
class _Extend:
    requests: Sequence[tuple[Segment, Request]]


@dataclass(frozen=True, slots=True)
class _Batched:
    function: Callable[[list[Any]], Sequence[Any]]
    items: Sequence[Any]


@types.coroutine
def extend(requests: Sequence[tuple[Segment, Request]]) -> Generator[Any, Any, list[Segment]]:
    """Have the policy write one child for each parent and request."""
    return (yield _Extend(requests)) if requests else []


@types.coroutine
def batched(
    function: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item]
) -> Generator[Any, Any, Sequence[Result]]:
    """`function(items)`, in one call with the items of all trees that ask for it once the sampler is idle."""
    return (yield _Batched(function, items)) if items else []


def grow(sampler: Sampler, growths: Sequence[Growth[Result]]) -> list[Result]:
    """Run all growths, and return what they return. The schedule depends on nothing but their requests."""
    owner: dict[Segment, int] = {}
    children: dict[int, list[Segment]] = {}
    unfinished: dict[int, int] = {}
    calls: dict[int, _Batched] = {}
    returned: dict[int, Result] = {}

    def resume(index: int, value: Any) -> None:
        try:
            wish = growths[index].send(value)
        except StopIteration as stop:
            returned[index] = stop.value
            return
        if isinstance(wish, _Batched):
            calls[index] = wish
        else:
            children[index] = [sampler.submit(parent, request) for parent, request in wish.requests]
            unfinished[index] = len(wish.requests)
            owner.update(dict.fromkeys(children[index], index))

    try:
        with sampler.session():
            for index in range(len(growths)):
                resume(index, None)
            while owner or calls:
                while owner:
                    for segment in sampler.step():
                        index = owner.pop(segment)
                        unfinished[index] -= 1
                        if not unfinished[index]:
                            resume(index, children.pop(index))
                for function in dict.fromkeys(calls[index].function for index in sorted(calls)):
                    asked = {i: calls.pop(i).items for i in sorted(calls) if calls[i].function == function}
                    results = iter(function([item for items in asked.values() for item in items]))
                    for index, items in asked.items():
                        resume(index, [next(results) for _ in items])
    finally:
        for growth in growths:
            growth.close()
    return [returned[index] for index in range(len(growths))]
