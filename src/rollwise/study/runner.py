"""Running many trainings side by side, each as a process of its own that can resume."""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from rollwise.config.config import Config, to_yaml
from rollwise.errors import RollwiseError
from rollwise.models.memory import choose_device, total_bytes
from rollwise.runs.folder import RunFolder
from rollwise.settings.secrets import secret_flags
from rollwise.storage.files import atomically
from rollwise.study.settings import BudgetSettings


@dataclass(frozen=True)
class Run:
    config: Config
    path: Path

    @property
    def is_done(self) -> bool:
        return RunFolder(self.path).model.exists()

    @property
    def limit(self) -> tuple[str, float]:
        """Its budget: the column in its curve, and the amount."""
        return BudgetSettings.of_run(self.config).limit

    @property
    def log(self) -> Path:
        return self.path / "output.txt"

    def start(self, flags: Sequence[str]) -> BaseProcess:
        self.path.mkdir(parents=True, exist_ok=True)
        with atomically(self.path / "recipe.yaml") as partial:
            partial.write_text(to_yaml(self.config.plain()), "utf-8")
        arguments = ["train", str(self.path / "recipe.yaml"), "--out", str(self.path), "--resume", *flags]
        arguments += secret_flags(self.config)  # the recipe hides them, and these reach the run through a pipe
        # Importing torch and transformers takes as long as a small run, so runs fork from a process that has.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rollwise.trainer", "transformers.modeling_utils"])
        process = context.Process(target=_run_command, args=(arguments, self.log, dict(os.environ)))
        process.start()
        return process


def _run_command(arguments: Sequence[str], log: Path, environment: dict[str, str]) -> None:
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module("rollwise", run_name="__main__")


def _stop_with_parent() -> None:
    """A study that is killed cannot stop its runs. So each stops itself, by the signal on which it saves its state."""
    if study := multiprocessing.parent_process():
        study.join()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def find_slots(config: Config, peak_bytes: float, jobs: int | None) -> list[list[str]]:
    """The flags for each parallel run: one run for each GPU, or for each core as far as memory allows."""
    device = choose_device(config.engine)
    if device.type == "cuda" and device.index is None:
        count = torch.cuda.device_count()
        return [["--engine.device", f"cuda:{slot % count}"] for slot in range(jobs or count)]
    if device.type != "cpu":
        return [[]] * (jobs or 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs = jobs or max(1, min(cores // (config.engine.threads or 1), int(0.8 * total_bytes(device) / peak_bytes)))
    return [["--engine.threads", str(config.engine.threads or max(1, cores // jobs))]] * jobs


def run_all(runs: Sequence[Run], slots: Sequence[Sequence[str]]) -> None:
    """After a failure no more runs start. Those still running are stopped, and save their state."""
    waiting = [run for run in runs if not run.is_done]
    running: dict[int, tuple[Run, BaseProcess]] = {}
    total = len(waiting)
    began = time.monotonic()
    try:
        while waiting or running:
            for slot, flags in enumerate(slots):
                if waiting and slot not in running:
                    run = waiting.pop(0)
                    running[slot] = run, run.start(flags)
            time.sleep(0.2)
            for slot in [slot for slot, (_, process) in running.items() if process.exitcode is not None]:
                run, process = running.pop(slot)
                if process.exitcode:
                    end = run.log.read_text("utf-8", errors="replace").splitlines()[-12:]
                    raise RollwiseError("\n".join([f"A run ended with status {process.exitcode}. {run.log}:", *end]))
                left = len(waiting) + len(running)
                done = total - left + len(running) / 2  # those that are running count as half done
                seconds = (time.monotonic() - began) / done * (total - done)
                print(f"{run.path} is done; {left} to go, about {timedelta(seconds=round(seconds))}.", flush=True)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()
