"""What every sandbox does: it runs a program on some input, and says what came of it."""

import inspect
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Literal, TypeVar

from rollwise.errors import RollwiseError
from rollwise.execution.faults import Outage
from rollwise.execution.sandbox.settings import SandboxSettings

Item = TypeVar("Item")
Result = TypeVar("Result")
Limit = Literal["time", "output", "files", "threads"]

_MOST_WORKERS = 16
_FORK_PEER = """\
import os, socket
ends = [end.detach() for end in socket.socketpair()]
is_peer = not os.fork()
os.close(ends[not is_peer])
os.dup2(ends[is_peer], 3)
if is_peer:
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
exec(compile({peer!r} if is_peer else {code!r}, "main.py", "exec"), {{"__name__": "__main__"}})
"""


class SandboxUnavailable(RollwiseError, Outage):
    """The program was not run, through no fault of its own."""


@dataclass(frozen=True, slots=True)
class Run:
    stdout: str
    stderr: str
    status: int
    limit: Limit | None = None
    """The limit that it broke. Memory is not among them: an allocation fails, and the program raises."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and self.limit is None


class Sandbox(ABC):
    """Runs programs from any thread. Closing it ends its processes until it is next used."""

    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings
        self._worker = threading.local()

    def run(self, code: str, stdin: str = "", peer: str | None = None) -> Run:
        """`peer` is a second program, in a process of its own. The two share a socket, as file descriptor 3."""
        abandoned = getattr(self._worker, "abandoned", None)
        if abandoned and abandoned.is_set():
            raise CancelledError
        return self._run(code, stdin, peer)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Call a function that runs programs on `workers` items at once. After an interrupt no more programs start."""
        abandoned = threading.Event()
        workers = self.settings.workers or min(os.cpu_count() or 1, _MOST_WORKERS)
        with ThreadPoolExecutor(workers, "rollwise-sandbox", setattr, (self._worker, "abandoned", abandoned)) as pool:
            try:
                return list(pool.map(function, items))
            finally:
                abandoned.set()

    def map_distinct(self, function: Callable[[Item], Result], items: Iterable[Item]) -> dict[Item, Result]:
        """By item, what `map` gives. Equal items are run once."""
        distinct = list(dict.fromkeys(items))
        return dict(zip(distinct, self.map(function, distinct), strict=True))

    def embedded(self, module: ModuleType) -> str:
        """The start of a program that has the names of this module, which imports only the standard library."""
        return inspect.getsource(module)

    def check(self) -> None:
        """Raise unless programs can be run."""
        run = self.run("print(input())", "ready")
        if not run.ok or run.stdout.strip() != "ready":
            why = f"it broke the limit on {run.limit}" if run.limit else run.stderr.strip()[-300:] or repr(run.stdout)
            raise SandboxUnavailable(f"The sandbox cannot run even a one-line program: {why}. See sandbox.*.")

    def close(self) -> None:  # noqa: B027
        """End its processes and connections."""

    @abstractmethod
    def _run(self, code: str, stdin: str, peer: str | None) -> Run: ...


def as_one_program(code: str, peer: str | None) -> str:
    """For a sandbox that runs one program: it forks the peer first, before anything is read from standard input."""
    return code if peer is None else _FORK_PEER.format(code=code, peer=peer)


def fill(file: IO[bytes], text: str) -> IO[bytes]:
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file


def read_run(outputs: Sequence[IO[bytes]], status: int, limit: Limit | None, most: int) -> Run:
    """From the files that took standard output, standard error and any other output, of `most` bytes at most."""
    if any(os.fstat(file.fileno()).st_size >= most for file in outputs):
        limit = "output"
    stdout, stderr = (os.pread(file.fileno(), most, 0).decode(errors="replace") for file in outputs[:2])
    return Run(stdout, stderr, status, limit)
