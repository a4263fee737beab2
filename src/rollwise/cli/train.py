"""`rollwise train`"""

from pathlib import Path
from typing import Any

import click

from rollwise.cli.command import Command
from rollwise.config.config import Config, read_recipe
from rollwise.errors import RollwiseError
from rollwise.settings.limits import GROUP


@click.command("train", Command, settings=Config)
@click.argument("recipe", required=False, metavar="[RECIPE.yaml]", help="Settings in YAML. Flags override them.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Check everything, estimate time, disk and memory, and stop; with status 2 if it will not fit.",
)
@click.option("--ranks", default=1, metavar="N", help="For --dry-run: how many ranks torchrun will start.")
@click.option("--gpu-gb", type=float, metavar="GIB", help="For --dry-run: estimate for GPUs with this many GiB.")
def command(recipe: str | None, dry_run: bool, ranks: int, gpu_gb: float | None, given: dict[str, Any]) -> None:
    """Train a model."""
    config = Config.build(given, read_recipe(recipe) if recipe else None)
    if dry_run:
        _dry_run(config, ranks, gpu_gb)
    elif gpu_gb is not None:
        raise RollwiseError("--gpu-gb is for --dry-run.")
    elif ranks != 1:
        raise RollwiseError(
            "--ranks is for --dry-run. Start several with: torchrun --nproc-per-node N -m rollwise train"
        )
    else:
        from rollwise.trainer import train

        train(config)


def _dry_run(config: Config, ranks: int, gpu_gb: float | None) -> None:
    if not 1 <= ranks <= GROUP:
        raise RollwiseError(f"--ranks cannot be {ranks}: it should be from 1 to {GROUP:,}.")
    if gpu_gb is not None and not 0 < gpu_gb <= GROUP:
        raise RollwiseError(f"--gpu-gb cannot be {gpu_gb:g}: it should be above 0, and at most {GROUP:,}.")
    from rollwise.inference.vllm.placement import memory_share
    from rollwise.models.memory import GIB, Machine
    from rollwise.runs.folder import RunFolder
    from rollwise.trainer import load_callbacks
    from rollwise.training.cost import Cost, Speed, disk_in_words, time_in_words, usual_lengths
    from rollwise.training.estimate import estimate_memory, other_precision
    from rollwise.training.job import prepare
    from rollwise.training.record import record_of
    from rollwise.training.start import find_earlier

    if gpu_gb:  # the GPUs need not be here
        config = config.model_copy(update={"engine": config.engine.model_copy(update={"device": "cpu"})})
    load_callbacks(config)
    with prepare(config) as job:
        if config.out:
            find_earlier(job, RunFolder(Path(config.out)), record_of(job))
        shape = job.model_config
        machine = Machine.gpu(config.engine, gpu_gb, shape) if gpu_gb else Machine.here(config.engine, shape)
        print(*job.summary(_describe_hardware(machine.kind, ranks, gpu_gb)), sep="\n")
        cost = Cost(job)
        if gpu_gb:
            print("Time is estimated only on the machine that is to train.")
        else:
            speed = Speed.measure(config.engine, shape)
            devices = ranks if machine.kind == "cuda" else 1  # without GPUs, ranks share the cores
            seconds = {length: cost.seconds(speed, length, devices) for length in usual_lengths(job.config)}
            print(time_in_words(seconds, job.config))
        print(disk_in_words(cost.disk(), None if gpu_gb else Path(config.out or "runs")))
        estimate = estimate_memory(job, machine, ranks)
        note = other_precision(job, machine, ranks) if gpu_gb else None
    total = machine.total if machine.kind == "cuda" else machine.total / ranks  # without GPUs, ranks share the memory
    print(
        f"Estimated peak memory: {estimate.peak / GIB:.1f} of {total / GIB:.1f} GiB{' for each rank' * (ranks > 1)}. "
        f"That is {estimate.resident / GIB:.1f} for weights, optimiser and runtime, and the largest of "
        f"{estimate.sampling / GIB:.1f} for sampling, {estimate.learning / GIB:.1f} for learning "
        f"and {estimate.loading_or_saving / GIB:.1f} for loading or saving."
    )
    if note:
        print(note)
    if misfit := estimate.misfit(total):
        raise RollwiseError(misfit)
    if config.vllm.command and machine.kind == "cuda" and not config.vllm.nccl:
        left = memory_share(machine.total, estimate.beside_server(config.vllm.sleep))
        print(f"If vLLM has no GPU of its own, it gets {left:.0%} of the learner's: {left * total / GIB:.1f} GiB.")


def _describe_hardware(kind: str, ranks: int, gpu_gb: float | None) -> str | None:
    if gpu_gb:
        return f"{ranks} GPUs of {gpu_gb:g} GiB" if ranks > 1 else f"a GPU of {gpu_gb:g} GiB"
    return f"{ranks} {kind} ranks" if ranks > 1 else None
