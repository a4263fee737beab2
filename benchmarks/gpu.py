"""All that needs a GPU, in under ten minutes and with no network: parity tests, a kill and resume, and benchmarks.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --small    # the same stages on the CPU, with tiny models: its figures mean nothing

It runs this checkout, which need not be installed. Each stage has a process of its own and a time limit, and one that
fails does not stop the others.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import json
import logging
import multiprocessing
import os
import re
import shlex
import signal
import sys
import tempfile
import time
import tomllib
import traceback
from pathlib import Path

LAUNCH = time.monotonic()
ROOT = Path(__file__).resolve().parent.parent
UNUSED = ("math-verify",)  # only a reward needs it


def missing_packages():
    """The requirements that nothing here answers to, whatever its version. It imports none of them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["lora"], "pytest"]
    names = {re.match(r"[\w-]+", requirement)[0]: requirement for requirement in requirements}
    return [
        requirement
        for name, requirement in names.items()
        if name not in UNUSED and not any(importlib.metadata.distributions(name=name))
    ]


class Figures(collections.UserDict):
    """Each is written to a file at once, so a stage that fails or is killed keeps those that it has."""

    def __init__(self, path):
        super().__init__()
        self._path = path

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self.data))
        partial.replace(self._path)


class Warnings(logging.Handler):
    def __init__(self, figures):
        super().__init__(logging.WARNING)
        self._figures = figures

    def emit(self, record):
        self._figures["warnings"] = [*self._figures.get("warnings", ()), record.getMessage()]


def work(stage, bench, log, result):
    os.setsid()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    figures = Figures(result)
    logging.getLogger("rollwise").addHandler(Warnings(figures))
    try:
        figures["status"] = stage(bench, figures) or "passed"
    except Exception as error:
        traceback.print_exc()
        figures.update(error=f"{type(error).__name__}: {error}", status="failed")


def run_together(stages, bench, seconds, logs, processes):
    """The outcome of each stage, by its name."""
    if seconds <= 0:
        return {stage.__name__: {"status": "failed", "error": "no time was left for it"} for stage in stages}
    began = time.monotonic()
    files = {stage: (logs / f"{stage.__name__}.log", bench.folder / f"{stage.__name__}.json") for stage in stages}
    running = {stage: processes.Process(target=work, args=(stage, bench, *files[stage])) for stage in stages}
    outcomes = {}
    with contextlib.ExitStack() as stack:
        for process in running.values():
            process.start()
            stack.callback(end, process)
        for stage, process in running.items():
            process.join(max(0, began + seconds - time.monotonic()))
            log, result = files[stage]
            cause = (
                f"it took over {seconds:.0f} s" if process.is_alive() else f"it ended with status {process.exitcode}"
            )
            outcome = json.loads(result.read_text()) if result.exists() else {}
            if "status" not in outcome:
                outcome |= {"status": "failed", "error": cause}
            outcomes[stage.__name__] = outcome | {"seconds": round(time.monotonic() - began, 1), "log": str(log)}
    return outcomes


def end(process):
    """With all that it started, which would hold the GPU's memory."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def run(plan, bench, out, processes, deadline):
    """The report is written after each stage. Returns whether none failed."""
    logs = out.with_suffix("")
    logs.mkdir(parents=True, exist_ok=True)
    for seconds, *stages in plan:
        outcomes = run_together(stages, bench, min(seconds, deadline - time.monotonic()), logs, processes)
        bench.report.update(outcomes)
        out.write_text(json.dumps({"version": 1, "small": bench.small, "stages": bench.report}, indent=1) + "\n")
        for name, outcome in outcomes.items():
            print(f"{name}: {outcome['status']}")
            print(*(f"    {key}: {value}" for key, value in outcome.items() if key != "status"), sep="\n", flush=True)
    return all(outcome["status"] != "failed" for outcome in bench.report.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    parser.add_argument("--seconds", type=float, default=570, help="for everything, from the launch")
    args = parser.parse_args()
    if missing := missing_packages():
        sys.exit(f"Packages are missing. Install them with: pip install {shlex.join(missing)}")
    sys.path.insert(0, str(ROOT / "src"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # transformers would spread a batch over several
    if args.small:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

    import torch

    if not args.small and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here. To try the script itself on the CPU, add --small.")

    import gpu_peers as peers
    import gpu_stages as own

    plan = [  # the most seconds, and the stages that run side by side; those that are timed run alone
        (60, own.card),
        (200, own.kernel_tests, own.runner_tests, own.loop_tests, own.kill_and_resume),
        (120, own.step),
        (120, peers.plain),
        (120, own.hybrid_step),
        (120, peers.hybrid_plain),
        (120, own.decode),
        (90, own.learner),
        (150, peers.vllm),
        (200, peers.trl),
    ]
    processes = multiprocessing.get_context("fork" if args.small else "spawn")  # CUDA does not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        passed = run(plan, own.Bench(args.small, Path(folder)), args.out, processes, LAUNCH + args.seconds)
    print(f"The report is in {args.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
