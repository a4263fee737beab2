"""`rollwise compare`"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from rollwise.cli.command import Command
from rollwise.cli.flags import comma_separated
from rollwise.errors import RollwiseError
from rollwise.settings.limits import PROCESSES
from rollwise.study.findings import findings
from rollwise.study.settings import Study, run_at
from rollwise.tables import table_lines


@click.command("compare", Command)
@click.argument("file", metavar="STUDY|RECIPE|RUN", help="A study's file; or a recipe or a run's folder, with --arms.")
@click.option("--out", type=Path, metavar="DIR", help="The same command resumes in it. [runs/compare-NAME]")
@click.option("--seeds", type=comma_separated, metavar="0,1,2", help="In place of the study's own.")
@click.option(
    "--arms", type=comma_separated, metavar="A,B", help="A study's, besides its baseline; or methods, baseline first."
)
@click.option("--search", is_flag=True, help="Search rates even for arms that have their own.")
@click.option("--jobs", type=int, metavar="N", help="Runs at once; by default one for each GPU or core.")
@click.option("--dry-run", is_flag=True, help="Check every arm, state the cost, and stop.")
def command(
    file: str,
    out: Path | None,
    seeds: list[str] | None,
    arms: list[str] | None,
    search: bool,
    jobs: int | None,
    dry_run: bool,
) -> None:
    """Compare methods at one budget, over seeds."""
    if jobs is not None and not 1 <= jobs <= PROCESSES:
        raise RollwiseError(f"--jobs cannot be {jobs}: it should be at least 1, and at most {PROCESSES:,}.")
    study = Study.open(file, seeds, arms, search=search)
    run = run_at(file)
    out = out or Path("runs", f"compare-{run.resolve().name if run else Path(file).stem}")
    from rollwise.study.compare import compare

    if summary := compare(study, out, jobs, dry_run=dry_run, origin=run):
        print(f"The report is {out / 'report.html'}", "", *_table(summary), "", *findings(summary), sep="\n")


def _table(summary: Mapping[str, Any]) -> list[str]:
    columns = {
        "accuracy": ("accuracy", ".1%"),
        "difference": ("difference", "+.1%"),
        "greedy": ("greedy", ".1%"),
        "pass_at_k": (f"pass@{summary['k']}", ".1%"),
        "token_saving": ("token saving", ".2f"),
        "time_saving": ("time saving", ".2f"),
    }
    start = {key: [value, None, None] for key, value in summary["start"].items()}
    rows = [["", *(title for title, _ in columns.values())]]
    for name, arm in {"(start)": start, **summary["arms"]}.items():
        rows.append([name, *(_with_interval(arm.get(key), spec) for key, (_, spec) in columns.items())])
    return table_lines(rows)


def _with_interval(estimate: Sequence[float | None] | None, spec: str) -> str:
    if not estimate:
        return "-"
    mean, low, high = estimate
    return f"{mean:{spec}}" if low is None else f"{mean:{spec}} ({low:{spec}} to {high:{spec}})"
