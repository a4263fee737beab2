"""A forked child of the server: it gives up its rights, and then runs a program as `python main.py` would."""

import atexit
import ctypes
import gc
import linecache
import math
import os
import random
import resource
import signal
import struct
import sys
import threading
import traceback
import types
from collections.abc import Sequence
from dataclasses import dataclass

from rollwise.execution.sandbox import landlock, seccomp

_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522
_OPEN_FILES = 64
_STACK = 120 * 2**20  # Linux leaves at least 128 MiB free for it

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Terms:
    seconds: float
    memory: int
    output: int
    temporary: str
    """The folder in which scratch folders are made."""
    path: Sequence[str]
    """The program's `sys.path`."""
    readable: Sequence[str]


def confine(terms: Terms, scratch: str, system_calls: bytes) -> None:
    os.chdir(scratch)
    os.environ.clear()
    os.putenv("OPENBLAS_NUM_THREADS", "1")  # for NumPy, which would start a thread for each core
    limits = {
        resource.RLIMIT_AS: terms.memory,
        resource.RLIMIT_FSIZE: terms.output,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_STACK: _STACK,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: math.ceil(terms.seconds) + 1,  # in case the server is held up
    }
    for kind, limit in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling),) * 2)
    _succeed(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))  # or root could raise them again
    _succeed(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
    _succeed(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    readable = dict.fromkeys([*terms.readable, "/dev/urandom"], landlock.READ)
    landlock.restrict(readable | dict.fromkeys([scratch, os.devnull], landlock.WRITE))
    seccomp.install(system_calls)


def execute(source: str, terms: Terms) -> int:
    """The program's exit status."""
    sys.argv = ["main.py"]
    sys.path[:] = terms.path
    random.seed(0)
    linecache.cache["main.py"] = (len(source), None, source.splitlines(keepends=True), "main.py")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    status = _status_of(source, main)
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", False):
            stream.flush()
    vars(main).clear()  # files that it left open are flushed
    gc.collect()
    return status


def _status_of(source: str, main: types.ModuleType) -> int:
    try:
        exec(compile(source, "main.py", "exec"), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        return 1
    return 0


def _succeed(result: int) -> None:
    if result:
        raise OSError(f"dropping privileges: {os.strerror(ctypes.get_errno())}")
