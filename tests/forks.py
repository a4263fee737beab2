"""Processes that start at once. Importing torch and transformers takes far longer than a tiny run does."""

import atexit
import multiprocessing
import os
import sys
from multiprocessing.forkserver import ensure_running, set_forkserver_preload
from unittest import mock


def start_server():
    """One for each process of pytest. The runs of studies fork from it too."""
    set_forkserver_preload(["preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        ensure_running()


def start(function, *arguments, log, environment=None, fresh=False):
    """A process that calls the function and exits with its value. Only `fresh` ones differ in their hash seeds."""
    if not fresh:
        start_server()
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    process = context.Process(target=_call, args=(function, arguments, log, os.environ | (environment or {})))
    process.start()
    return process


def status(process, seconds):
    process.join(seconds)
    assert not process.is_alive()
    return process.exitcode


def _call(function, arguments, log, environment):
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.clear()  # the server has that of the test that started it
    os.environ.update(environment)
    atexit._clear()  # the server's
    import preloaded  # noqa: F401 (a fresh process lacks it)

    try:
        sys.exit(function(*arguments))
    finally:
        atexit._run_exitfuncs()  # a fork would skip them, and a rank could hang in one
