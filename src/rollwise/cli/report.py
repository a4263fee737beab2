"""`rollwise report`"""

import argparse
from pathlib import Path

from rollwise.errors import RollwiseError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="A run's folder or a study's.")


def run(args: argparse.Namespace) -> None:
    if (args.folder / "run.json").exists():
        from rollwise.runs.folder import RunFolder
        from rollwise.runs.report.run import write_run_report

        print(write_run_report(RunFolder(args.folder)))
    elif (args.folder / "summary.json").exists():
        from rollwise.study.report import write_study_report

        print(write_study_report(args.folder))
    else:
        raise RollwiseError(f"{args.folder} has neither a run (run.json) nor a finished study (summary.json).")
