"""A process of `pool.py`, which answers one JSON line with another. Its arguments are its seconds and its bytes."""

import contextlib
import ctypes
import importlib
import json
import logging
import os
import resource
import signal
import sys
import traceback

_PR_SET_PDEATHSIG = 1


def main(seconds: float, memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The kernel does all the killing, since no Python handler runs while big integers are multiplied.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    logging.disable(logging.WARNING)  # Math-Verify warns that its own alarm is off

    from rollwise.rewards.verifiers import symbolic

    symbolic.matches("x + 1", ["1 + x"])  # the parser builds its tables on first use, off the clock
    with contextlib.suppress(ValueError, OSError):  # macOS refuses, and so does a lower limit of the user's
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    replies.write(b"{}\n")
    for line in sys.stdin:
        module, name, *arguments = json.loads(line)
        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)  # off the clock
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time: a busy machine must not change a verdict
        try:
            reply = {"result": function(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc(limit=-5)}
        signal.setitimer(signal.ITIMER_PROF, 0)
        replies.write(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(float(sys.argv[1]), int(sys.argv[2]))
