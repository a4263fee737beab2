"""One call on the thread that runs it: a plain function on a worker thread, or a coroutine on the event loop."""

import asyncio
import contextlib
import itertools
import math
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, ClassVar

from rollwise.execution import interruption
from rollwise.execution.faults import Failure
from rollwise.execution.interruption import Interrupted, interrupt

_INTERRUPT_EVERY = 0.2  # seconds, in case a bare `except` has caught the last one
_ANSWER_SECONDS = 1.0


class Job(ABC):
    def __init__(self) -> None:
        self.result: Any = None
        """The value or the `Failure`, once it has ended."""
        self.ended = threading.Event()
        self.has_begun = False
        self.is_stopped = False
        self._lost_at = math.inf
        self._lock = threading.Lock()

    @property
    @abstractmethod
    def is_held_up(self) -> bool:
        """Whether another call has its thread."""

    @property
    @abstractmethod
    def is_stranded(self) -> bool:
        """Whether that call is not going to give it back."""

    @property
    def is_lost(self) -> bool:
        """Whether it goes on long after it was stopped, as it does in native code."""
        return time.monotonic() > self._lost_at and not self.ended.is_set()

    @abstractmethod
    def cpu_seconds(self) -> float | None:
        """A reading of the processor time of its thread. None unless its own code is running there."""

    def stop(self, grace: float) -> None:
        """If it has not begun, it never will. Otherwise it is interrupted until it ends, and is lost after `grace`."""
        with self._lock:
            if self.is_stopped or self.ended.is_set():
                return
            self.is_stopped = True
        if self.has_begun:
            self._lost_at = time.monotonic() + grace
            threading.Thread(target=self._interrupt_until_ended, name="rollwise-interrupt", daemon=True).start()

    def _begin(self) -> bool:
        with self._lock:
            self.has_begun = not self.is_stopped
        return self.has_begun

    def _interrupt_until_ended(self) -> None:
        self._interrupt()
        while not self.ended.wait(_INTERRUPT_EVERY):
            self._interrupt()

    @abstractmethod
    def _interrupt(self) -> None: ...


class PlainJob(Job):
    def __init__(self, call: Callable[[], Any], worker: "WorkerThread | None" = None) -> None:
        super().__init__()
        self.thread: int | None = None
        """Set while the user's code runs."""
        self._call = call
        self._worker = worker

    @property
    def is_held_up(self) -> bool:
        return self._worker is not None and not self.has_begun

    @property
    def is_stranded(self) -> bool:
        return self._worker is not None and self.is_held_up and self._worker.is_lost

    def cpu_seconds(self) -> float | None:
        with self._lock:  # so that the thread cannot end meanwhile
            thread = self.thread
            return interruption.cpu_seconds(thread) if thread else None

    def run(self) -> None:
        if not self._begin():
            return
        interruption.raised.set(itertools.count())
        try:
            self.result = self._interruptibly()
        except BaseException as error:  # sys.exit() in a user's function must not end the run as if all were well
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            self.result = Failure.of(error)
        finally:
            self.ended.set()

    def _interruptibly(self) -> Any:
        try:
            self.thread = threading.get_ident()
            return self._call()
        finally:
            self.thread = None
            with self._lock:  # an interruption that is under way arrives here at the latest
                pass

    def _interrupt(self) -> None:
        with self._lock:
            if thread := self.thread:
                interrupt(thread)


class WorkerThread:
    """A thread for calls that must all run on the same one, as those of an SQLite connection."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[PlainJob | None] = queue.SimpleQueue()
        self._latest: PlainJob | None = None
        threading.Thread(target=self._serve, name="rollwise-worker", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and self._latest.has_begun and not self._latest.ended.is_set()

    @property
    def is_lost(self) -> bool:
        return self._latest is not None and self._latest.is_lost

    def put(self, job: PlainJob) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._latest = job
            job.run()


class AsyncJob(Job):
    def __init__(self, awaitable: Awaitable[Any]) -> None:
        super().__init__()
        self._awaitable = awaitable
        self._task: asyncio.Task[Any] | None = None
        self._loop = _Loop.current()
        self._loop.events.call_soon_threadsafe(self._start)

    @property
    def is_held_up(self) -> bool:
        return self._loop.holder not in (None, self)

    @property
    def is_stranded(self) -> bool:
        return self._loop.is_abandoned

    def cpu_seconds(self) -> float | None:
        return interruption.cpu_seconds(self._loop.thread) if self._loop.holder is self else None

    def _start(self) -> None:
        _owner.set(self)
        interruption.raised.set(itertools.count())
        self._task = self._loop.events.create_task(self._run())

    async def _run(self) -> None:
        if self._loop.is_abandoned or not self._begin():
            return
        try:
            self.result = await self._awaitable
        except BaseException as error:
            self.result = Failure.of(error)
        self.ended.set()

    def _interrupt(self) -> None:
        assert self._task is not None
        if not self._loop.is_abandoned:
            self._loop.events.call_soon_threadsafe(self._task.cancel)
        if self._loop.holder is self:
            interrupt(self._loop.thread)
        if self.is_lost and not self.is_held_up:
            self._loop.abandon_if_blocked()


_owner: ContextVar[AsyncJob] = ContextVar("owner")


class _Loop:
    """One event loop serves all async functions as long as it can, since their clients are bound to their first."""

    _lock = threading.Lock()
    _of_process: ClassVar[dict[int, "_Loop"]] = {}  # a fork inherits no threads

    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self.events.set_task_factory(self._new_task)
        self.is_abandoned = False
        self._owners: dict[asyncio.Task[Any], AsyncJob | None] = {}
        thread = threading.Thread(target=self._serve, name="rollwise-async", daemon=True)
        thread.start()
        self.thread = thread.ident or 0

    @classmethod
    def current(cls) -> "_Loop":
        with cls._lock:
            loop = cls._of_process.get(os.getpid())
            if loop is None or loop.is_abandoned:
                loop = cls._of_process[os.getpid()] = cls()
            return loop

    @property
    def holder(self) -> AsyncJob | None:
        """The call whose code is running at this moment, in its own task or in one that it has started."""
        task = asyncio.current_task(self.events)
        job = self._owners.get(task) if task else None
        return None if job is None or job.ended.is_set() else job

    def abandon_if_blocked(self) -> None:
        answered = threading.Event()
        if not self.is_abandoned:
            self.events.call_soon_threadsafe(answered.set)
            if not answered.wait(_ANSWER_SECONDS):
                # From this thread, so that none of them takes another step if the loop ever comes back.
                for task in asyncio.all_tasks(self.events):
                    task.cancel()
                self.is_abandoned = True

    def _new_task(self, events: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=events, **options)
        self._owners[task] = _owner.get(None)
        task.add_done_callback(self._owners.pop)
        return task

    def _serve(self) -> None:
        asyncio.set_event_loop(self.events)
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt, Interrupted):  # they have failed their task
                self.events.run_forever()
