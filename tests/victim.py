"""Runs `rollwise` again and again in forked children, killing each at a random moment, until one finishes."""

import json
import os
import random
import signal
from pathlib import Path

from rollwise.cli import main


def doom(rng):
    """Have this process die in the middle of a save, or at whatever it is doing a little after a step."""
    sync, in_save, calls = os.fsync, rng.random() < 0.5, rng.randint(1, 25)

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def counted(descriptor):
        nonlocal calls
        calls -= 1
        if not calls and in_save:
            die()
        if not calls:
            signal.signal(signal.SIGPROF, die)
            signal.setitimer(signal.ITIMER_PROF, rng.uniform(0.001, 0.1))  # on a busy machine too, it gets as far
        sync(descriptor)

    os.fsync = counted


def survive(argv, rng):
    out, kills = Path(argv[argv.index("--out") + 1]), []
    for _ in range(300):
        seed = rng.random()
        if not (child := os.fork()):
            doom(random.Random(seed))
            os._exit(main(argv))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            return {"code": code, "kills": kills}
        kills.append("save" if any(out.glob("checkpoints/.step-*")) else "other")
    return {"code": None, "kills": kills}


def survive_all(commands, seed, report):
    """The report says, for each command line, what the kills interrupted."""
    rng = random.Random(seed)
    report.write_text(json.dumps([survive(argv, rng) for argv in commands]))
