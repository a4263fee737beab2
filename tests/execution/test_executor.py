"""A call gives its value or a failure, and what is reported as failed does nothing afterwards."""

import asyncio
import contextlib
import functools
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing

import psutil
import pytest

from rollwise.execution.executor import Executor
from rollwise.execution.faults import Failure
from rollwise.execution.interruption import innermost_frame
from rollwise.execution.jobs import WorkerThread

LIMIT = 0.3


@pytest.fixture
def executor():
    with closing(Executor(LIMIT, concurrency=8)) as executor:
        yield executor


@pytest.fixture
def released():
    """Waiting for it is native code, which no thread but the main one can be interrupted in."""
    event = threading.Event()
    yield event
    event.set()


def kinds(results):
    return [result.kind if isinstance(result, Failure) else result for result in results]


def spins():
    while True:
        pass


def swallows():
    while True:
        with contextlib.suppress(BaseException):
            spins()


def retries():
    while True:
        try:  # noqa: SIM105
            spins()
        except:  # noqa: E722
            pass


@pytest.mark.parametrize(
    ("loop", "where"),
    [(spins, "thread"), (swallows, "thread"), (retries, "main"), (retries, "async"), (spins, "subtask")],
)
def test_a_loop_is_ended(executor, loop, where):
    def plain():
        threads.append(threading.get_ident())
        loop()

    async def awaited():
        plain()

    async def gathers():
        await asyncio.gather(awaited())

    threads = []
    call = {"async": awaited, "subtask": gathers}.get(where, plain)
    assert kinds(executor.run_in_turn([call]) if where == "main" else [executor.run(call)]) == ["timeout"]
    deadline = time.monotonic() + 60
    while is_running(threads[0], plain):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(thread, function):
    frame = innermost_frame(thread)
    return any(each.f_code is function.__code__ for each, _ in (traceback.walk_stack(frame) if frame else ()))


def test_the_process_that_a_call_waits_for_ends_with_it(executor):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        assert kinds([executor.run(child.wait)]) == ["timeout"]
        child.wait(60)
        assert not psutil.pid_exists(child.pid)


def test_a_call_waits_its_turn_on_a_worker_and_runs_only_if_it_is_not_reported(executor, released):
    done = []

    def slow():
        released.wait()
        done.append("slow")

    with closing(WorkerThread()) as worker:
        results = [executor.run(call, worker) for call in (slow, lambda: done.append("behind"))]
        assert kinds(results) == ["timeout", "timeout"] and "not run" in str(results[1])
        released.set()
        while worker.is_busy:
            time.sleep(0.01)
        assert executor.run(lambda: done, worker) == []


def test_a_blocking_async_call_costs_others_neither_their_results_nor_their_time():
    async def call(blocks):
        await asyncio.sleep(0)
        time.sleep(blocks)
        return blocks

    with closing(Executor(1, concurrency=8)) as executor:  # together they block for longer than that
        blocks = [0, 0.25, 0.25, 0.25, 0.25, 0.25, 0]
        assert executor.run_in_turn([functools.partial(call, each) for each in blocks]) == blocks


def test_calls_leave_a_loop_that_is_blocked_for_good(executor, released):
    begun = threading.Event()
    done = []
    loops = []

    async def victim():
        begun.set()
        while not loops:
            await asyncio.sleep(0)
        done.append("victim")

    async def blocks():
        loops.append(asyncio.get_running_loop())
        released.wait()
        done.append("blocks")

    async def later():
        return asyncio.get_running_loop() is not loops[0]

    waiting = executor.submit(victim)
    begun.wait()
    assert kinds([executor.run(blocks), executor.run(later), waiting.result()]) == ["timeout", True, "outage"]
    released.set()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loops[0]).result()
    assert done == []


@pytest.mark.parametrize("sleep", [time.sleep, asyncio.sleep])
def test_a_call_whose_clock_keeps_restarting_does_not_overrun(sleep):
    with closing(Executor(0.05, 1)) as executor:
        assert executor.submit(lambda: sleep(0.2), restarted=time.monotonic).result() is None
