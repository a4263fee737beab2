"""Ending the code that a thread runs. A loop that was only left behind would compete for the interpreter for good."""

import contextlib
import ctypes
import gc
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import psutil

_MOST_CAUGHT = 2
_WAITS = (subprocess.Popen.wait.__code__, subprocess.Popen.communicate.__code__)
_RUNNERS = ("rollwise.execution.jobs", "asyncio.events")  # the frames from here outwards are not the user's
_collector_lock = threading.Lock()

raised: ContextVar[Iterator[int]] = ContextVar("raised")
"""Counts the interruptions of the call in hand."""


class Interrupted(BaseException):
    """Ends a call that is out of time. Not an `Exception`, which users' functions like to swallow."""

    def __init__(self) -> None:
        """Python makes it in the interrupted thread. A function that keeps catching it gets it in its handler too."""
        if next(raised.get(iter(())), 0) < _MOST_CAUGHT:
            return
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            module = frame.f_globals.get("__name__", "")
            if module in _RUNNERS:
                break
            if module != __name__:
                frame.f_trace = _raise_at_next_line
        sys.settrace(lambda *_: None)  # a frame's own trace function is called only while the thread has one


def interrupt(thread: int) -> None:
    """Raise `Interrupted` in a thread as soon as it runs Python code. The main one must be `interruptible`."""
    processes = _awaited_processes(thread)
    if thread == threading.main_thread().ident:
        signal.pthread_kill(thread, signal.SIGVTALRM)  # which also ends a sleep, and leaves a function its own alarm
    else:
        _raise_in(thread, Interrupted)
        # Up to Python 3.12, all threads run slower while an exception is under way, until any of them receives one.
        with contextlib.suppress(InterruptedError):
            _raise_in(threading.get_ident(), InterruptedError)
            time.sleep(0)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def cpu_seconds(thread: int) -> float:
    """Of a thread that is running, and of the processes that it waits for. macOS has no clock for the thread."""
    seconds = time.clock_gettime(time.pthread_getcpuclockid(thread)) if sys.platform == "linux" else 0.0
    for process in _awaited_processes(thread):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds


@contextlib.contextmanager
def interruptible(is_running: Callable[[], bool]) -> Iterator[None]:
    """For the main thread. The signal may arrive just after the call has returned."""

    def expire(*_: object) -> None:
        if is_running():
            raise Interrupted

    earlier = signal.signal(signal.SIGVTALRM, expire)
    try:
        yield
    finally:
        signal.signal(signal.SIGVTALRM, earlier)


def innermost_frame(thread: int) -> FrameType | None:
    """Python 3.11 can deadlock if the garbage collector runs while the threads' frames are listed."""
    with _collector_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames().get(thread)
        finally:
            if was_enabled:
                gc.enable()


def _raise_in(thread: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _raise_at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise Interrupted
    return _raise_at_next_line


def _awaited_processes(thread: int) -> list[psutil.Process]:
    """The child that the thread waits for in `subprocess`, and that one's descendants: the loop may be in them."""
    innermost = innermost_frame(thread)
    frames = traceback.walk_stack(innermost) if innermost else ()
    children = [frame.f_locals["self"] for frame, _ in frames if frame.f_code in _WAITS]
    if children and children[0].returncode is None:
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(children[0].pid)
            return [child, *child.children(recursive=True)]
    return []
