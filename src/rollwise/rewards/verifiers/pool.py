"""Worker processes for symbolic math: started on demand, and replaced when one hangs or dies.

`multiprocessing` would not do: it imports the user's script again, and cannot kill a single task.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollwise.rewards.base import Failed, RewardError
from rollwise.rewards.settings import RewardSettings

Request = tuple[Any, ...]
"""A module of this package, the name of a function in it, and its arguments."""

_START_SECONDS = 120
_WALL_PER_CPU_SECOND = 10  # a worker times itself in CPU seconds; this catches one that gets no CPU


class Pool:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._workers: _Workers | None = None

    def map(self, requests: Sequence[Request]) -> list[Any]:
        """For each request, its result or how it `Failed`."""
        if not requests:
            return []
        workers = self._workers = self._workers or _Workers(self._settings)
        try:
            return list(workers.threads.map(workers.ask, requests))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        workers = self._workers
        self._workers = None
        if workers:
            workers.close()


class _Workers:
    """One thread for each worker. Linux kills a worker when the thread that started it ends."""

    def __init__(self, settings: RewardSettings) -> None:
        self.threads = ThreadPoolExecutor(settings.workers, thread_name_prefix="rollwise-math")
        self._settings = settings
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._dismissed = False

    def ask(self, request: Request) -> Any:
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.poll() is not None:
            worker = self._replace(worker)
        assert worker.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(json.dumps(request).encode() + b"\n")
            worker.stdin.flush()
        seconds = self._settings.worker_seconds
        line = _read_line(worker, 5 + _WALL_PER_CPU_SECOND * seconds)
        if line:
            reply = json.loads(line)
            return Failed("error", reply["error"]) if "error" in reply else reply["result"]
        _end(worker)
        if line is None or worker.returncode == -signal.SIGPROF:
            return Failed("timeout", f"The check took over {seconds:g} s (--rewards.worker-seconds).")
        return Failed("error", f"The worker process ended with status {worker.returncode}.")

    def close(self) -> None:
        with self._lock:
            self._dismissed = True
        for worker in self._workers.values():
            worker.kill()
        self.threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            _end(worker)

    def _replace(self, old: subprocess.Popen[bytes] | None) -> subprocess.Popen[bytes]:
        if old:
            _end(old)
        limits = [str(self._settings.worker_seconds), str(int(self._settings.worker_gb * 2**30))]
        path = os.pathsep.join(filter(None, sys.path))
        with self._lock:
            if self._dismissed:
                raise RewardError("The scorer was closed while it was scoring.")
            worker = self._workers[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-P", "-m", "rollwise.rewards.verifiers.worker", *limits],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        if not _read_line(worker, _START_SECONDS):
            _end(worker)
            raise RewardError(
                f"The worker for symbolic math did not start (status {worker.returncode}); its own message "
                "is on standard error. Check that `import math_verify` works."
            )
        return worker


def _read_line(worker: subprocess.Popen[bytes], seconds: float) -> bytes | None:
    """The worker's next line: empty if it has ended, None if it stays silent."""
    assert worker.stdout is not None
    with selectors.DefaultSelector() as selector:
        selector.register(worker.stdout, selectors.EVENT_READ)
        return worker.stdout.readline() if selector.select(seconds) else None


def _end(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:  # closes its pipes
        worker.kill()
    worker.wait()
