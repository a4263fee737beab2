"""`rollwise inspect`"""

import dataclasses
import json
from pathlib import Path

import click

from rollwise.cli.command import Command
from rollwise.errors import RollwiseError


@click.command("inspect", Command)
@click.argument("run", type=Path, metavar="RUN", help="A run's folder.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every case in full.")
def command(run: Path, as_json: bool) -> None:
    """Show what a run still gets wrong, and what training fixed and broke."""
    if not (run / "run.json").exists():
        advice = " Of a study, name one of the runs under its runs/." if (run / "summary.json").exists() else ""
        raise RollwiseError(f"{run} holds no run, since it has no run.json.{advice}")
    from rollwise.runs.folder import RunFolder
    from rollwise.runs.inspection.findings import inspect_run
    from rollwise.runs.inspection.terminal import lines

    findings = inspect_run(RunFolder(run))
    print(json.dumps(dataclasses.asdict(findings)) if as_json else "\n".join(lines(findings)))
