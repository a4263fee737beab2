"""Runs `rollwise` again and again in forked children, killing each at a random moment, until one finishes.

Forking from a process that has already imported everything makes a start take milliseconds.
Arguments: a seed, and a JSON list of command lines. Prints, for each, what the kills interrupted.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import transformers

import rollwise.trainer  # noqa: F401
from rollwise.cli import main
from rollwise.runs.report.charts import Chart

transformers.LlamaForCausalLM, transformers.PreTrainedTokenizerFast  # noqa: B018 (imported on first use)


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
            signal.signal(signal.SIGALRM, die)
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.1))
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


if __name__ == "__main__":
    Chart.svg = lambda _: ""  # as in conftest.py
    rng = random.Random(int(sys.argv[1]))
    print(json.dumps([survive(argv, rng) for argv in json.loads(sys.argv[2])]))
