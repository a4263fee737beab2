"""`rollwise compare`: search each arm's learning rate, run all arms on all seeds, and sum up."""

import datetime
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollwise.config.config import Config
from rollwise.errors import RollwiseError, blamed
from rollwise.migrations import pinned_settings
from rollwise.models.memory import Machine
from rollwise.plugins import guarded, load_function
from rollwise.runs.report.page import check_page
from rollwise.settings.keys import dotted, nested
from rollwise.signals import Interrupts
from rollwise.storage.files import atomically, locked
from rollwise.storage.records import write_json
from rollwise.study.decodings import measure_decodings
from rollwise.study.report import write_study_report
from rollwise.study.reuse import Reuse, check_maker, note_maker
from rollwise.study.runner import Run, find_slots, run_all
from rollwise.study.search import Search, best
from rollwise.study.settings import Study
from rollwise.study.summary import summarise
from rollwise.training.estimate import estimate_memory
from rollwise.training.job import prepare
from rollwise.training.outlook import check_arm

log = logging.getLogger(__name__)

_SUMMARY_START = re.compile(rb'{\s*"format": \d+,\s*"baseline"')


def compare(study: Study, out: Path, jobs: int | None, *, dry_run: bool) -> dict[str, Any] | None:
    _check_folder(study, out)
    study = _as_it_began(study, out)
    model = out / "start"
    if study.make_model:
        study = study.model_copy(update={"base": study.base | {"model": str(model)}})

    def final_runs(arm: str, lr: float | None) -> list[Run]:
        return [Run(study.config(arm, s, lr, searching=False), out / "runs" / arm / f"seed-{s}") for s in study.seeds]

    search = Search(study, out / "search")
    planned = {arm: final_runs(arm, None) for arm in study.arms}
    print(_describe_cost(study, search.runs, [run for runs in planned.values() for run in runs]), flush=True)
    if study.make_model and not model.exists():
        make = guarded(load_function(study.make_model), "make_model")
        print(f"First, {study.make_model} makes the model. The arms are checked against it then.", flush=True)
        if dry_run:
            return None
        with locked(out), atomically(model) as partial:
            make(partial)
            if not partial.is_dir():
                raise RollwiseError(f"{study.make_model} must save a model in the folder that it is given.")
            note_maker(partial, study.make_model)
    if study.make_model:
        check_maker(model, study.make_model)
    reuse = Reuse(study, is_finished=all(run.is_done for runs in planned.values() for run in runs))
    peak = max(_peak_memory(arm, runs[0], reuse, dry_run=dry_run) for arm, runs in planned.items())
    # The rates of searched arms are not known yet.
    reuse.check([*search.runs, *(run for arm in study.arms if not study.is_searched(arm) for run in planned[arm])])
    slots = find_slots(planned[study.baseline][0].config, peak, jobs)
    print(f"Runs go {len(slots)} at a time.", flush=True)
    if dry_run:
        return None

    with locked(out), Interrupts().installed():
        scores = search.finish(slots, reuse)
        runs = {arm: final_runs(arm, best(scores[arm]) if arm in scores else None) for arm in study.arms}
        by_seed = [run for same_seed in zip(*runs.values(), strict=True) for run in same_seed]
        reuse.check(by_seed)
        run_all(by_seed, slots)
        reuse.check(by_seed, with_model=False)  # the files may have changed between one run and the next
        for arm, per_seed in runs.items():
            measure_decodings(per_seed, with_start=arm == study.baseline)
        summary = summarise(study, runs, scores)
        write_json(out / "summary.json", summary)
        write_study_report(out)
    return summary


def _check_folder(study: Study, out: Path) -> None:
    """A study writes only over its own files. A damaged summary beside its runs is one of them."""
    check_page(out)
    if (out / "run.json").exists():
        raise RollwiseError(f"{out} holds a run, whose report a study would overwrite. Choose another --out.")
    summary = out / "summary.json"
    has_runs = any(_stored_runs(out, arm) for arm in study.arms)
    if summary.exists() and not (has_runs and _SUMMARY_START.match(summary.read_bytes())):
        raise RollwiseError(f"{summary} is not this study's, and would be overwritten. Choose another --out.")


def _as_it_began(study: Study, out: Path) -> Study:
    """With the settings that its stored runs have pinned. All share one date, which their prompts may show."""
    firsts = {arm: runs[0] for arm in study.arms if (runs := _stored_runs(out, arm))}
    pinned = {arm: pinned_settings(run) for arm, run in firsts.items()}
    dates = [own["chat.date"] for own in pinned.values() if own]
    base = dotted(Config, {"chat.date": min(dates, default=datetime.date.today().isoformat())}, study.base)
    unset = {arm: {key: value for key, value in own.items() if key not in base} for arm, own in pinned.items()}
    arms = {arm: nested(Config, unset.get(arm, {}), own) for arm, own in study.arms.items()}
    return study.model_copy(update={"base": base, "arms": arms})


def _stored_runs(out: Path, arm: str) -> list[Path]:
    records = (*out.glob(f"runs/{arm}/seed-*/run.json"), *out.glob(f"search/{arm}/lr-*/run.json"))
    return sorted(record.parent for record in records)


def _peak_memory(arm: str, run: Run, reuse: Reuse, *, dry_run: bool) -> float:
    """Estimated bytes. Preparing the job also refuses a bad arm before any run starts."""
    with blamed(f"Arm '{arm}'"), prepare(run.config) as job:
        reuse.remember(job)
        if not (run.path / "run.json").exists():  # a study that has begun goes on
            check_arm(run.config, job.curriculum, job.budget, dry_run=dry_run)
        machine = Machine.here(run.config.engine)
        estimate = estimate_memory(job, machine)
        if misfit := estimate.misfit(machine.total):
            if dry_run:
                raise RollwiseError(misfit)
            log.warning("Arm '%s': %s", arm, misfit)
        return estimate.peak


def _describe_cost(study: Study, search: Sequence[Run], final_runs: Sequence[Run]) -> str:
    unit, amount = study.budget.limit
    left = [run.limit[1] for run in (*search, *final_runs) if not run.is_done]
    unit = {"tokens": "generated tokens", "compute": "tokens of compute"}.get(unit, unit)
    up_to = "up to " if study.shares else ""
    further = f" The search may add {study.search_beyond} rates for an arm." if search and study.search_beyond else ""
    return (
        f"{len(search)} runs search for learning rates, and {len(final_runs)} compare {len(study.arms)} arms, with "
        f"{up_to}{amount:,.0f} {unit} each. {len(left)} are still to do: "
        f"{sum(left):,.0f} {unit} in all.{further}"
    )
