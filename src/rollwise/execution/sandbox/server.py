"""A process that forks a confined child for each program, and watches it. Forking spares the interpreter's start.

A request is four open files for each program: its source and its three streams. The server never reads them, so a
child finds nothing of an earlier one in its memory. It imports only the standard library.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from rollwise.execution.sandbox import child, seccomp

_PRELOADED = "ast bisect collections copy datetime decimal fractions functools heapq re statistics string typing"
_FILES = 4
_TICK = 0.02
_MOST_THREADS = 32
_WALL_PER_SECOND = 20  # catches a program that is stuck in the kernel
_FILE_BYTES = 4096  # what even an empty one counts as


def serve(control: socket.socket, terms: child.Terms) -> None:
    for name in _PRELOADED.split():
        importlib.import_module(name)
    site.setquit()
    gc.freeze()
    system_calls = b""
    while files := socket.recv_fds(control, 16, 2 * _FILES)[1]:
        try:
            system_calls = system_calls or seccomp.compile_filter()
            # Not a TemporaryDirectory, whose finaliser the children would inherit.
            scratch = tempfile.mkdtemp(prefix="rollwise-", dir=os.path.realpath(terms.temporary))
            try:
                reply = _run(control, files, terms, scratch, system_calls)
            finally:
                shutil.rmtree(scratch)
        except OSError as error:
            reply = {"error": str(error)}
        for file in files:
            os.close(file)
        try:
            control.send(json.dumps(reply).encode())
        except ConnectionError:
            return


def _run(
    control: socket.socket, files: Sequence[int], terms: child.Terms, scratch: str, system_calls: bytes
) -> dict[str, Any]:
    programs = [list(files[start : start + _FILES]) for start in range(0, len(files), _FILES)]
    shared = [end.detach() for end in socket.socketpair()] if len(programs) > 1 else []
    complaints, complaint = os.pipe()
    pids: list[int] = []
    try:
        try:
            for index, (source, *streams) in enumerate(programs):
                if not (pid := os.fork()):
                    _become(source, streams + shared[index : index + 1], complaint, terms, scratch, system_calls)
                pids.append(pid)
        finally:
            for file in (complaint, *shared[1:]):
                os.close(file)
        if error := os.read(complaints, 1000):  # nothing, once every child is confined
            raise OSError(error.decode(errors="replace"))
        limit = _watch(control, pids, terms, scratch)
    finally:
        for file in (complaints, *shared[:1]):  # only now, or a peer would see the first end, and leave uncounted
            os.close(file)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    return {"status": statuses[0], "limit": limit or ("files" if _is_full(scratch, terms, pids=()) else None)}


def _become(
    source: int, streams: Sequence[int], complaint: int, terms: child.Terms, scratch: str, system_calls: bytes
) -> NoReturn:
    """In the child. `streams` become its file descriptors 0, 1, 2 and perhaps 3, and it keeps no others."""
    status = 1
    try:
        try:
            text = os.read(source, os.fstat(source).st_size).decode()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
                if int(name) >= len(streams) and int(name) != complaint:
                    os.closerange(int(name), int(name) + 1)
            child.confine(terms, scratch, system_calls)
        except Exception as error:
            os.write(complaint, (str(error) or repr(error)).encode())
            raise
        os.close(complaint)
        status = child.execute(text, terms)
    finally:
        os._exit(status)


def _watch(control: socket.socket, pids: Sequence[int], terms: child.Terms, scratch: str) -> str | None:
    """Wait until the first program ends or the client leaves, or return the limit that was broken.

    The time is what the programs computed or slept, and not what they waited for a core. So a busy machine
    makes no answer wrong.
    """
    ended = os.pidfd_open(pids[0])
    deadline = time.monotonic() + 5 + _WALL_PER_SECOND * terms.seconds
    computed = 0.0
    slept = 0.0
    try:
        while not select.select([ended, control.fileno()], [], [], _TICK)[0]:
            running, seconds, threads = zip(*map(_usage, pids), strict=True)
            if sum(seconds) == computed and not any(running):
                slept += _TICK
            computed = sum(seconds)
            if computed + slept > terms.seconds or time.monotonic() > deadline:
                return "time"
            if max(threads) > _MOST_THREADS:
                return "threads"
            if _is_full(scratch, terms, pids):
                return "files"
        # A checker can be done before the first tick, while the program that it called still holds its threads.
        return "threads" if any(_usage(pid)[2] > _MOST_THREADS for pid in pids) else None
    finally:
        os.close(ended)


def _usage(pid: int) -> tuple[bool, float, int]:
    """Whether any thread of a process wants a core, its CPU seconds, and its threads. See proc_pid_stat(5)."""
    fields = _stat(Path(f"/proc/{pid}"))
    is_running = False
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            is_running |= _stat(thread)[0] in (b"R", b"D")
    return is_running, (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[17])


def _stat(folder: Path) -> list[bytes]:
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def _is_full(scratch: str, terms: child.Terms, pids: Sequence[int]) -> bool:
    """A file that has lost its name still takes up the disk, as long as a program has it open or mapped."""
    threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
    mapped = _mapped_without_name(threads, scratch)
    sizes = {}
    for path in [*Path(scratch).iterdir(), *_open_files(threads, scratch)]:
        with contextlib.suppress(OSError):  # the program has just removed or closed it
            status = path.stat()
            sizes[status.st_ino] = max(status.st_size, _FILE_BYTES)
    # Nothing tells the size of a file that is only mapped, so it counts as too large, if a second look still finds it.
    unknown = mapped - sizes.keys()
    return sum(sizes.values()) >= terms.output or bool(unknown and unknown & _mapped_without_name(threads, scratch))


def _open_files(threads: Sequence[Path], scratch: str) -> Iterator[Path]:
    """Each thread may have descriptors of its own."""
    for thread in threads:
        with contextlib.suppress(OSError):  # it has just ended
            for descriptor in (thread / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if descriptor.readlink().is_relative_to(scratch):
                        yield descriptor


def _mapped_without_name(threads: Sequence[Path], scratch: str) -> set[int]:
    """Their inodes. See proc_pid_maps(5)."""
    lines = set()
    for thread in threads:
        with contextlib.suppress(OSError):
            lines.update((thread / "maps").read_bytes().splitlines())
    return {int(line.split()[4]) for line in lines if os.fsencode(scratch) in line and line.endswith(b"(deleted)")}


if __name__ == "__main__":
    os.open(os.devnull, os.O_RDONLY)  # descriptor 3 is taken, so no file of a request lies where a stream will go
    serve(socket.socket(fileno=int(sys.argv[1])), child.Terms(**json.loads(sys.argv[2])))
