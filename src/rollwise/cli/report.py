"""`rollwise report`"""

from pathlib import Path

import click

from rollwise.cli.command import Command
from rollwise.errors import RollwiseError


@click.command("report", Command)
@click.argument("folder", type=Path, metavar="DIR", help="A run's folder or a study's.")
def command(folder: Path) -> None:
    """Write the HTML report of a run or a study."""
    if (folder / "run.json").exists():
        from rollwise.runs.folder import RunFolder
        from rollwise.runs.report.run import write_run_report

        print(write_run_report(RunFolder(folder)))
    elif (folder / "summary.json").exists():
        from rollwise.study.report import write_study_report

        print(write_study_report(folder))
    else:
        raise RollwiseError(f"{folder} has neither a run (run.json) nor a finished study (summary.json).")
