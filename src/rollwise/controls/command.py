"""The controls as the end of a run, or afterwards."""

import logging
from pathlib import Path
from typing import Any

from rollwise.config.config import Config
from rollwise.controls.run import run_controls
from rollwise.errors import RollwiseError
from rollwise.runs.controls import HEADLINES, explanation, read_findings, table
from rollwise.runs.display import Display
from rollwise.runs.folder import RunFolder
from rollwise.runs.identity import check_as_it_ran, same_held_out
from rollwise.runs.report.run import write_run_report
from rollwise.storage.files import locked
from rollwise.training.job import Job, prepare
from rollwise.training.record import comparable, reading_of, record_of

log = logging.getLogger(__name__)


def end_run(job: Job, folder: RunFolder) -> dict[str, Any] | None:
    """Nobody has asked for brief controls, so they replace no findings, and their failure is not the run's."""
    config = job.config
    if not config.controls.brief:
        return conclude(job, folder, config.log.quiet)
    if findings := read_findings(folder):
        _state(findings, Display(config.log.quiet))
        return findings
    try:
        return conclude(job, folder, config.log.quiet, reuse=not config.eval.temperature)
    except RollwiseError as error:
        log.warning("The model is saved, but the controls have no verdict. %s", error)
        return None


def conclude(job: Job, folder: RunFolder, quiet: bool = False, reuse: bool = False) -> dict[str, Any]:
    """Run the controls, and state what they show in the terminal and in the report."""
    display = Display(quiet)
    with locked(folder.path):
        findings = run_controls(job, folder, display.say, reuse)
        write_run_report(folder)
    _state(findings, display)
    return findings


def _state(findings: dict[str, Any], display: Display) -> None:
    for line in ("", *table(findings), "", HEADLINES[findings["verdict"]], *explanation(findings)):
        display.say(line)


def control_finished_run(config: Config) -> dict[str, Any]:
    folder = RunFolder(Path(config.out or ""))
    if not folder.model.exists():
        raise RollwiseError(f"{folder.path} has no final model. Finish the run first, with --resume.")
    if config.eval.data is None and not config.eval.holdout:
        raise RollwiseError(
            f"{folder.path} has no held-out problems. Give it some, and it ends in the controls without another "
            f"step: rollwise train {folder.path / 'config.yaml'} --resume --eval.data FILE --controls.enabled"
        )
    record = folder.stored_record()
    if given_in_python := [key for key in record["given_in_python"] if key != "callbacks"]:
        raise RollwiseError(
            f"{folder.path} got its {given_in_python[0]} from Python. Run that program again with the same `out`, "
            "resume=True and controls={'enabled': True}. It takes no further step."
        )
    with prepare(config) as job:
        now = record_of(job)
        then = comparable(record, now, reading_of(job), folder)
        if job.held_out is None or (job.split.seen and not same_held_out(then, now)):
            other = "" if job.held_out else " --eval.data FILE"
            raise RollwiseError(
                f"{folder.path} was evaluated on problems that it trained on. This evaluates it without them, and "
                f"takes no step: rollwise train {folder.path / 'config.yaml'} --resume --controls.enabled{other}"
            )
        check_as_it_ran(str(folder.path), then, now)
        return conclude(job, folder)
