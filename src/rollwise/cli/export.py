"""`rollwise export`"""

from pathlib import Path

import click

from rollwise.cli.command import Command


@click.command("export", Command)
@click.argument("source", type=Path, metavar="RUN_OR_CHECKPOINT", help="For a run, its latest checkpoint.")
@click.option("--out", type=Path, required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--adapter", is_flag=True, help="Write the LoRA adapter alone, not a merged model.")
@click.option("--best", is_flag=True, help="Take the checkpoint with the best held-out accuracy.")
@click.option("--model", metavar="MODEL", help="The model that the run started from, if it has moved.")
@click.option("--engine.trust-remote-code", "trust", is_flag=True, help="Run the code that comes with the model.")
def command(source: Path, out: Path, adapter: bool, best: bool, model: str | None, trust: bool) -> None:
    """Turn a run or a checkpoint into a model folder or an adapter."""
    from rollwise.runs.export import export

    checkpoint, gap = export(source, out, adapter=adapter, best=best, base=model, trust_remote_code=trust)
    print(f"{checkpoint.path} is exported to {out}. Loaded again, its log-probs differ by at most {gap:.1e}.")
