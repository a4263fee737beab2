"""`rollwise export`"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT", help="For a run, its latest checkpoint.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="A new or empty folder.")
    parser.add_argument("--adapter", action="store_true", help="Write the LoRA adapter alone, not a merged model.")
    parser.add_argument("--best", action="store_true", help="Take the checkpoint with the best held-out accuracy.")
    parser.add_argument("--model", help="The model that the run started from, if it has moved.")
    parser.add_argument(
        "--engine.trust-remote-code", dest="trust", action="store_true", help="Run the code that comes with the model."
    )


def run(args: argparse.Namespace) -> None:
    from rollwise.runs.export import export

    checkpoint, gap = export(
        args.source, args.out, adapter=args.adapter, best=args.best, base=args.model, trust_remote_code=args.trust
    )
    print(f"{checkpoint.path} is exported to {args.out}. Loaded again, its log-probs differ by at most {gap:.1e}.")
