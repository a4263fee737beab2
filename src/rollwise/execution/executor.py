"""Running users' functions, plain or async, under a time limit: rewards, tools and environments alike."""

import inspect
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from rollwise.execution.faults import Failure, Overrun
from rollwise.execution.interruption import interruptible
from rollwise.execution.jobs import AsyncJob, Job, PlainJob, WorkerThread

Call = Callable[[], Any]
Restarted = Callable[[], float]  # the latest moment, by `time.monotonic`, at which a call's clock went back to 0

_LONGEST_TICK = 0.1  # seconds between two looks at a call
_START_SECONDS = 10  # for a free thread to take up a call, on a busy machine
_COMPUTING_SHARE = 0.03  # of a core. Polling takes less, and a loop gets more even on a crowded machine.


def _never() -> float:
    return -math.inf


class Executor:
    """Each call gives its value or a `Failure`.

    A call's clock runs from its start, and stands while another call has its thread. One that overruns is
    interrupted, and one that is reported as failed before its start never starts.
    """

    def __init__(self, seconds: float | None, concurrency: int) -> None:
        self._seconds = seconds or math.inf
        self._tick = min(self._seconds / 10, _LONGEST_TICK)
        self._watchers = ThreadPoolExecutor(concurrency, "rollwise-call")
        self._is_closed = False

    def run(self, call: Call, worker: WorkerThread | None = None, restarted: Restarted = _never) -> Any:
        """Without a `worker`, a plain function gets a thread of its own."""
        return self._awaited(self._on_worker(call, worker, restarted), restarted)

    def submit(self, call: Call, worker: WorkerThread | None = None, restarted: Restarted = _never) -> Future[Any]:
        """`run`, as soon as fewer than `concurrency` calls are running."""
        return self._watchers.submit(self.run, call, worker, restarted)

    def run_in_turn(self, calls: Sequence[Call]) -> list[Any]:
        """Plain functions run one after the other, and async ones side by side.

        The plain ones stay in the caller's thread where they can: many set alarms, as Math-Verify does, and outside
        the main thread those fail.
        """
        results = [self._here(call) for call in calls]
        if any(map(inspect.isawaitable, results)):
            return list(self._watchers.map(self._awaited, results))
        return results

    def close(self) -> None:
        """End the calls that run, and drop those that wait."""
        self._is_closed = True
        self._watchers.shutdown(wait=False, cancel_futures=True)

    def _here(self, call: Call) -> Any:
        job = PlainJob(call)
        if self._seconds == math.inf:
            job.run()
            return job.result
        if threading.current_thread() is not threading.main_thread():  # where no signal can end a sleep
            return self._on_worker(call, None)
        with interruptible(lambda: job.thread is not None):
            watching = self._watchers.submit(self._watch, job)
            job.run()
            return watching.result()

    def _on_worker(self, call: Call, worker: WorkerThread | None, restarted: Restarted = _never) -> Any:
        if worker is None:
            with closing(WorkerThread()) as own:
                return self._on_worker(call, own, restarted)
        job = PlainJob(call, worker)
        worker.put(job)
        return self._watch(job, restarted)

    def _awaited(self, result: Any, restarted: Restarted = _never) -> Any:
        while inspect.isawaitable(result):
            job = AsyncJob(result)
            watched = self._watch(job, restarted)
            if job.has_begun or not job.is_stranded:  # otherwise the next event loop can have it
                return watched
        return result

    def _watch(self, job: Job, restarted: Restarted = _never) -> Any:
        used = 0.0
        waited = 0.0
        looked = time.monotonic()
        meter = _CpuMeter(job)
        try:
            while not job.ended.wait(self._tick):
                now = time.monotonic()
                passed = 0.0 if job.is_held_up else now - looked
                looked = now
                if job.has_begun:
                    used = min(used + passed, now - restarted())
                else:
                    waited += passed
                if self._is_closed:
                    raise CancelledError
                if used > self._seconds / 2:  # by then a client has long been set up, and only waits
                    meter.read()
                if job.is_stranded or used > self._seconds or waited > self._seconds + _START_SECONDS:
                    break
        finally:
            job.stop(grace=self._seconds)
        if not job.is_stopped:
            return job.result
        if not job.has_begun:
            return Failure("timeout", Overrun("not run, since an earlier call has not ended"))
        if job.is_stranded:
            return Failure("outage", Overrun("ended, since another async call blocks the event loop"))
        job.ended.wait(_LONGEST_TICK)  # its `finally` comes before the next call
        return Failure("timeout", Overrun(f"no result within {self._seconds:g} s", was_computing=meter.is_computing))


class _CpuMeter:
    """Whether a call used the processor between the first reading and the latest."""

    def __init__(self, job: Job) -> None:
        self.is_computing = False
        self._job = job
        self._first: tuple[float, float] | None = None

    def read(self) -> None:
        cpu = self._job.cpu_seconds()
        now = time.monotonic()
        if cpu is None:
            self._first = None
            self.is_computing = False
        elif self._first is None:
            self._first = (cpu, now)
        else:
            first_cpu, began = self._first
            self.is_computing = cpu - first_cpu > _COMPUTING_SHARE * (now - began)
