"""The user's objects behind episodes: made, called on a thread each, and cleaned up or used again."""

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from rollwise.execution.executor import Executor
from rollwise.execution.faults import Failure, Overrun
from rollwise.execution.jobs import WorkerThread

log = logging.getLogger(__name__)


class Instance:
    """Its calls all run on one thread, which objects such as SQLite's connections insist on."""

    def __init__(self, make: Callable[[], Any], calls: Executor, is_copy: bool) -> None:
        self.object: Any = None
        self.is_copy = is_copy
        self.has_overrun = False
        """Whether a call was ended half way, so that not even `reset` can be trusted to mend its state."""
        self._calls = calls
        self._worker = WorkerThread()
        self._submitted: list[Future[Any]] = []
        self.made = self.submit(functools.partial(self._make, make))

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        self._submitted.append(self._calls.submit(call, self._worker))
        return self._submitted[-1]

    def clean_up(self, call: Callable[[], Any]) -> Future[Any]:
        """On another thread if a call still has its own: closing may be what ends that call."""
        return self._calls.submit(call, None if self._worker.is_busy else self._worker)

    def settle(self) -> None:
        """Drop the calls that have not started, and wait for the others."""
        results = [future.result() for future in self._submitted if not future.cancel()]
        self.has_overrun |= any(isinstance(each, Failure) and isinstance(each.error, Overrun) for each in results)
        self._submitted.clear()

    def retire(self) -> None:
        self._worker.close()

    def _make(self, make: Callable[[], Any]) -> Any:
        self.object = make()
        enter = _method(self.object, "__enter__", "__aenter__")
        return enter() if enter and not self.is_copy else None


class Instances:
    """One that has a clean-up serves one episode. Any other is reset and used again, as TRL does."""

    def __init__(self, factory: Callable[[], Any], calls: Executor, closes: bool) -> None:
        """`closes` says that a method `close` is a clean-up, and not a tool."""
        self._factory = factory
        self._calls = calls
        self._closes = closes
        self._busy: set[Instance] = set()
        self._idle: list[Instance] = []
        self._has_warned = False

    def take(self) -> Instance:
        instance = self._idle.pop() if self._idle else Instance(self._factory, self._calls, is_copy=False)
        self._busy.add(instance)
        return instance

    def copy(self, original: Instance) -> Instance:
        instance = Instance(functools.partial(copy.deepcopy, original.object), self._calls, is_copy=True)
        self._busy.add(instance)
        return instance

    def is_shared(self, instance: Instance) -> bool:
        return any(other.object is instance.object for other in self._busy if other is not instance)

    def release(self, instances: Sequence[Instance], *, was_reset: bool = True) -> None:
        """Returns when they are cleaned up. A clean-up may well fail where there was no reset."""
        cleanings = []
        for instance in instances:
            instance.settle()
            self._busy.discard(instance)
            if clean_up := self._clean_up(instance.object):
                cleanings.append((instance, instance.clean_up(clean_up)))
            elif instance.has_overrun or instance.is_copy or instance.object is None:
                instance.retire()
            else:
                self._idle.append(instance)
        for instance, cleaning in cleanings:
            if isinstance(failure := cleaning.result(), Failure) and was_reset and not self._has_warned:
                self._has_warned = True
                log.warning("Cleaning up an environment failed (%.200s).", failure)
            instance.retire()

    def close(self) -> None:
        self.release(list(self._busy))
        while self._idle:
            self._idle.pop().retire()

    def _clean_up(self, own: Any) -> Callable[[], Any] | None:
        if leave := _method(own, "__exit__", "__aexit__"):
            return functools.partial(leave, None, None, None)
        return _method(own, "close") if self._closes else None


def _method(own: Any, *names: str) -> Callable[..., Any] | None:
    return next((getattr(own, name) for name in names if hasattr(type(own), name)), None)
