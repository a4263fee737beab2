"""`rollwise train`"""

import argparse

from rollwise.cli.flags import add_flags, given
from rollwise.config import Config, read_recipe
from rollwise.errors import RollwiseError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.yaml", help="Settings in YAML. Flags override them.")
    parser.add_argument("--dry-run", action="store_true", help="Check everything, estimate peak memory, and stop.")
    parser.add_argument("--ranks", type=int, default=1, help="For --dry-run: how many ranks torchrun will start.")
    parser.add_argument("--gpu-gb", type=float, help="For --dry-run: estimate for GPUs with this many GiB.")
    add_flags(parser, Config)


def run(args: argparse.Namespace) -> None:
    config = Config.build(given(args), read_recipe(args.recipe) if args.recipe else None)
    if args.dry_run:
        _dry_run(config, max(1, args.ranks), args.gpu_gb)
    elif args.gpu_gb:
        raise RollwiseError("--gpu-gb is for --dry-run.")
    elif args.ranks != 1:
        raise RollwiseError(
            "--ranks is for --dry-run. Start several with: torchrun --nproc-per-node N -m rollwise train"
        )
    else:
        from rollwise.trainer import train

        train(config)


def _dry_run(config: Config, ranks: int, gpu_gb: float | None) -> None:
    from pathlib import Path

    from rollwise.policy.memory import GIB, Machine
    from rollwise.runs.folder import RunFolder
    from rollwise.runs.identity import check_same_run
    from rollwise.training.estimate import estimate_memory
    from rollwise.training.job import prepare

    with prepare(config) as job:
        if config.out and (earlier := RunFolder(Path(config.out)).find(config.resume)[0]):
            check_same_run(config.out, earlier, job.record())
        print(*job.summary(), sep="\n")
        machine = Machine.gpu(config.engine, gpu_gb) if gpu_gb else Machine.here(config.engine)
        estimate, total = estimate_memory(job, machine, ranks), machine.total
    print(
        f"Estimated peak memory: {estimate.peak / GIB:.1f} of {total / GIB:.1f} GiB. That is "
        f"{estimate.resident / GIB:.1f} for weights, optimiser and runtime, and the larger of "
        f"{estimate.sampling / GIB:.1f} for sampling and {estimate.learning / GIB:.1f} for learning."
    )
    if estimate.peak > total:
        print("That will not fit. Try --lora.rank 16, or lower --engine.batch-tokens and --engine.cache-gb.")
