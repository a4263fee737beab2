"""Calling users' functions, plain or async, under a time limit and a limit on concurrency."""

import asyncio
import contextlib
import ctypes
import inspect
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from rollwise.rewards.base import Failed
from rollwise.rewards.settings import RewardSettings

Call = Callable[[], Any]
_ASYNC_CONCURRENCY = 32


class _Expired(BaseException):
    """Ends a call that is out of time. Not an `Exception`, which reward functions like to swallow."""


class Caller:
    def __init__(self, settings: RewardSettings) -> None:
        self._seconds, self._concurrency = settings.timeout, settings.concurrency
        # One loop for all batches, since clients that a function keeps are bound to their first loop.
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Each call's result, or `Failed`."""
        # Plain functions stay in the caller's thread where they can: many set alarms, as Math-Verify does,
        # and outside the main thread those fail.
        alone = len(calls) == 1 or self._concurrency in (None, 1)
        if alone and (self._seconds is None or threading.current_thread() is threading.main_thread()):
            results = [self._call_here(call) for call in calls]
        else:
            results = self._gather([_in_thread(call) for call in calls], self._concurrency or 1)
        if pending := [i for i, result in enumerate(results) if inspect.isawaitable(result)]:
            done = self._gather([results[i] for i in pending], self._concurrency or _ASYNC_CONCURRENCY)
            for i, result in zip(pending, done, strict=True):
                results[i] = result
        return results

    def close(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.call_soon_threadsafe(loop.stop)

    def _call_here(self, call: Call) -> Any:
        try:
            with _deadline(self._seconds) if self._seconds else contextlib.nullcontext():
                return call()
        except _Expired:
            return self._timed_out()
        except Exception as error:
            return _failed(error)

    def _gather(self, jobs: Sequence[Awaitable[Any]], limit: int) -> list[Any]:
        async def one(job: Awaitable[Any], slots: asyncio.Semaphore) -> Any:
            async with slots:
                clock = asyncio.timeout(self._seconds)
                try:
                    async with clock:
                        return await job
                except (Exception, SystemExit) as error:
                    return self._timed_out() if clock.expired() else _failed(error)

        async def every() -> list[Any]:
            slots = asyncio.Semaphore(limit)
            return await asyncio.gather(*(one(job, slots) for job in jobs))

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(self._loop,), name="rollwise-rewards", daemon=True).start()
        future = asyncio.run_coroutine_threadsafe(every(), self._loop)
        # An async function that blocks stops its loop's clock too, so all jobs together have a limit.
        allowance = self._seconds and self._seconds * (len(jobs) // limit + 1) + 1
        try:
            return future.result(allowance)
        except TimeoutError:
            future.cancel()
            self.close()
            return [self._timed_out()] * len(jobs)
        except BaseException:
            future.cancel()
            raise

    def _timed_out(self) -> Failed:
        return Failed("timeout", f"The call took over {self._seconds:g} s (--rewards.timeout).")


def _failed(error: BaseException) -> Failed:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return Failed("error", "".join(traceback.format_exception(type(error), error, frames)).rstrip())


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # cancels what is left, and closes the loop
        runner.get_loop().run_forever()


async def _in_thread(call: Call) -> Any:
    """Like `asyncio.to_thread`, but a call that hangs holds neither a pool's place nor the program's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        with contextlib.suppress(_Expired):
            try:
                future.set_result(call())
            except (Exception, SystemExit) as error:
                future.set_result(_failed(error))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        if not future.done():  # an endless loop would otherwise compete for the interpreter for good
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Expired))


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Raise `_Expired` in the main thread, by a signal that leaves the function its own alarm."""
    main, finished, running = threading.get_ident(), threading.Event(), True

    def expire(*_: object) -> None:
        if running:
            raise _Expired

    def watch() -> None:
        delay = seconds
        while not finished.wait(delay):
            signal.pthread_kill(main, signal.SIGVTALRM)
            delay = 0.1  # again and again, in case a bare `except` caught it

    previous = signal.signal(signal.SIGVTALRM, expire)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        running = False
        finished.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
