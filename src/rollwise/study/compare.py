"""`rollwise compare`: search each arm's learning rate, run all arms on all seeds, and sum up."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rollwise.errors import RollwiseError
from rollwise.runs.files import atomically
from rollwise.runs.folder import locked
from rollwise.runs.signals import Interrupts
from rollwise.study.report import write_study_report
from rollwise.study.runner import Run, find_slots, run_all
from rollwise.study.settings import Study
from rollwise.study.summary import Outcome, summarise
from rollwise.training.estimate import estimate_memory
from rollwise.training.job import prepare

log = logging.getLogger(__name__)


def compare(study: Study, out: Path, jobs: int | None, *, dry_run: bool) -> dict[str, Any] | None:
    def trial(arm: str, lr: float, seed: int) -> Run:
        return Run(study.config(arm, seed, lr, searching=True), out / "search" / arm / f"lr-{lr:g}-seed-{seed}")

    def finals(arm: str, lr: float | None) -> list[Run]:
        return [Run(study.config(arm, s, lr, searching=False), out / "runs" / arm / f"seed-{s}") for s in study.seeds]

    trials = {
        arm: {lr: [trial(arm, lr, seed) for seed in study.search_seeds] for lr in study.learning_rates}
        for arm in filter(study.is_searched, study.arms)
    }
    search = [run for rates in trials.values() for runs in rates.values() for run in runs]
    planned = {arm: finals(arm, None) for arm in study.arms}
    peak = max(_check(arm, runs[0]) for arm, runs in planned.items())
    slots = find_slots(planned[study.baseline][0].config, peak, jobs)
    print(_cost(study, search, [run for runs in planned.values() for run in runs], len(slots)), flush=True)
    if dry_run:
        return None

    with locked(out), Interrupts().installed():
        _finish(search, slots)
        scores = {arm: _scores(rates, study) for arm, rates in trials.items()}
        runs = {arm: finals(arm, _best(arm, scores[arm]) if arm in scores else None) for arm in study.arms}
        _finish([run for same_seed in zip(*runs.values(), strict=True) for run in same_seed], slots)
        summary = summarise(study, runs, scores)
        with atomically(out / "summary.json") as partial:
            partial.write_text(json.dumps(summary, indent=1) + "\n", "utf-8")
        write_study_report(out)
    return summary


def _check(arm: str, run: Run) -> float:
    """Refuse a bad arm before any has run. Returns its peak memory."""
    try:
        with prepare(run.config) as job:
            return estimate_memory(job).peak
    except RollwiseError as error:
        raise RollwiseError(f"Arm '{arm}': {error}") from error


def _cost(study: Study, search: Sequence[Run], finals: Sequence[Run], slots: int) -> str:
    (unit, amount), left = study.budget.limit, sum(not run.is_done for run in (*search, *finals))
    unit = {"tokens": "generated tokens", "compute": "tokens of compute"}.get(unit, unit)
    return (
        f"{len(search)} runs search for learning rates, and {len(finals)} compare {len(study.arms)} arms, with "
        f"{amount:,.0f} {unit} each. {left} are still to do, {slots} at a time: {left * amount:,.0f} {unit} in all."
    )


def _finish(runs: Sequence[Run], slots: Sequence[Sequence[str]]) -> None:
    for run in runs:
        run.check()
    run_all(runs, slots)


def _scores(rates: Mapping[float, Sequence[Run]], study: Study) -> dict[float, float]:
    return {lr: fmean(Outcome.of(run, study).curve["accuracy"][-1] for run in runs) for lr, runs in rates.items()}


def _best(arm: str, scores: Mapping[float, float]) -> float:
    best = max(sorted(scores), key=scores.__getitem__)
    print(f"{arm}: lr {best:g}. Validation accuracy: {', '.join(f'{a:.1%} at {lr:g}' for lr, a in scores.items())}.")
    if len(scores) > 1 and best in (min(scores), max(scores)):
        log.warning("The best rate for %s is at the end of learning_rates, so a better one may lie beyond.", arm)
    return best
