"""`rollwise compare`: search each arm's learning rate, run all arms on all seeds, and sum up."""

import datetime
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise.config.config import Config
from rollwise.errors import RollwiseError, blamed
from rollwise.migrations import pinned_settings, read_run
from rollwise.models.memory import Machine
from rollwise.plugins import guarded, load_function
from rollwise.runs.report.page import check_page
from rollwise.settings.keys import dotted, nested
from rollwise.signals import Interrupts
from rollwise.storage.files import atomically, locked
from rollwise.storage.records import write_json
from rollwise.study.decodings import measure_decodings
from rollwise.study.pilot import Pilot
from rollwise.study.report import write_study_report
from rollwise.study.reuse import Reuse, check_maker, note_maker
from rollwise.study.runner import Run, find_slots, run_all
from rollwise.study.search import Search, best
from rollwise.study.settings import BudgetSettings, Study
from rollwise.study.summary import summarise
from rollwise.training.cost import Cost, Speed, disk_in_words, time_in_words, usual_lengths
from rollwise.training.defaults import FITTED
from rollwise.training.estimate import estimate_memory
from rollwise.training.job import prepare
from rollwise.training.outlook import check_arm

log = logging.getLogger(__name__)

_SUMMARY_START = re.compile(rb'{\s*"format": \d+,\s*"baseline"')


@dataclass(frozen=True)
class _Plan:
    """Of one arm's runs."""

    fitted: dict[str, Any]
    peak: float
    """Bytes of memory."""
    cost: Cost


def compare(
    study: Study, out: Path, jobs: int | None, *, dry_run: bool, origin: Path | None = None
) -> dict[str, Any] | None:
    """`origin` is the run that the study was made from, if it was."""
    _check_folder(study, out)
    study = _as_it_began(study, out)
    if maker := study.make_model:
        model = out / "start"
        study = study.model_copy(update={"base": study.base | {"model": str(model)}})
        if not model.exists():
            make = guarded(load_function(maker), "make_model")
            print(_describe_budget(study, out), flush=True)
            print(f"First, {maker} makes the model. The arms are checked against it then.", flush=True)
            if dry_run:
                return None
            with locked(out):
                _make_model(make, maker, model)
        check_maker(model, maker)

    study = _in_steps(study)
    finals = _final_runs(study, out, {})
    reuse = Reuse(study, is_finished=all(run.is_done for runs in finals.values() for run in runs))
    plans = {arm: _plan(arm, runs[0], reuse, dry_run=dry_run) for arm, runs in finals.items()}
    study = _with_fitted_defaults(study, plans)
    pilot = Pilot.of(study, out, origin) if study.budget.needs_pilot else None
    reuse.check(pilot.runs if pilot else [])
    if pilot and pilot.is_done:
        study = pilot.in_tokens(study)
    print(_describe_budget(study, out), flush=True)
    # The rates of searched arms are not known yet.
    unsearched = [runs for arm, runs in _final_runs(study, out, {}).items() if not study.is_searched(arm)]
    reuse.check([*Search(study, out / "search").runs, *(run for runs in unsearched for run in runs)])
    slots = find_slots(finals[study.baseline][0].config, max(plan.peak for plan in plans.values()), jobs)
    print(f"Runs go {len(slots)} at a time.", *_describe_cost(study, out, plans, pilot, slots), sep="\n", flush=True)
    if dry_run:
        return None

    with locked(out), Interrupts().installed():
        if pilot and not pilot.is_done:
            run_all(pilot.runs, slots)
            study = pilot.in_tokens(study)
            print(_describe_budget(study, out), flush=True)
        return _run(study, out, slots, reuse)


def _run(study: Study, out: Path, slots: Sequence[Sequence[str]], reuse: Reuse) -> dict[str, Any]:
    scores = Search(study, out / "search").finish(slots, reuse)
    runs = _final_runs(study, out, {arm: best(by_rate) for arm, by_rate in scores.items()})
    by_seed = [run for same_seed in zip(*runs.values(), strict=True) for run in same_seed]
    reuse.check(by_seed)
    run_all(by_seed, slots)
    reuse.check(by_seed, with_model=False)  # the files may have changed between one run and the next
    if study.both_decodings:
        for arm, per_seed in runs.items():
            measure_decodings(per_seed, with_start=arm == study.baseline)
    summary = summarise(study, runs, scores)
    write_json(out / "summary.json", summary)
    write_study_report(out)
    return summary


def _final_runs(study: Study, out: Path, rates: Mapping[str, float]) -> dict[str, list[Run]]:
    def run(arm: str, seed: int) -> Run:
        return Run(study.config(arm, seed, rates.get(arm), searching=False), out / "runs" / arm / f"seed-{seed}")

    return {arm: [run(arm, seed) for seed in study.seeds] for arm in study.arms}


def _make_model(make: Callable[[Path], Any], name: str, model: Path) -> None:
    with atomically(model) as partial:
        make(partial)
        if not partial.is_dir():
            raise RollwiseError(f"{name} must save a model in the folder that it is given.")
        note_maker(partial, name)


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
    for arm in filter(study.is_searched, pinned):
        pinned[arm].pop("lr", None)  # or the arm would have a rate of its own
    dates = [own["chat.date"] for own in (*pinned.values(), pinned_settings(out / "pilot")) if own]
    pinned = {arm: own and _left_unfitted(firsts[arm]) | own for arm, own in pinned.items()}
    base = dotted(Config, {"chat.date": min(dates, default=datetime.date.today().isoformat())}, study.base)
    unset = {arm: {key: value for key, value in own.items() if key not in base} for arm, own in pinned.items()}
    arms = {arm: nested(Config, unset.get(arm, {}), own) for arm, own in study.arms.items()}
    return study.model_copy(update={"base": base, "arms": arms})


def _left_unfitted(run: Path) -> dict[str, Any]:
    """Of the defaults that are fitted to a run, those that this one has as they stand."""
    stored = read_run(run / "run.json", Config)["config"]
    return {key: stored[key] for key, field in Config.leaves() if key in FITTED and stored[key] == field.default}


def _stored_runs(out: Path, arm: str) -> list[Path]:
    records = (*out.glob(f"runs/{arm}/seed-*/run.json"), *out.glob(f"search/{arm}/lr-*/run.json"))
    return sorted(record.parent for record in records)


def _in_steps(study: Study) -> Study:
    """A budget of epochs, as the baseline's steps. Arms that bring prompts back are not held to its epochs."""
    if not study.budget.epochs:
        return study
    with prepare(study.config(study.baseline, study.seeds[0], None, searching=False)) as job:
        steps = job.budget.most_steps(job.config.problems_per_step)
    return study.model_copy(update={"budget": BudgetSettings(steps=steps)})


def _plan(arm: str, run: Run, reuse: Reuse, *, dry_run: bool) -> _Plan:
    """Preparing the job also refuses a bad arm before any run starts."""
    with blamed(f"Arm '{arm}'"), prepare(run.config) as job:
        reuse.remember(job)
        if not (run.path / "run.json").exists():  # a study that has begun goes on
            check_arm(job.config, job.curriculum, job.budget, dry_run=dry_run)
        machine = Machine.here(run.config.engine, job.model_config)
        estimate = estimate_memory(job, machine)
        if misfit := estimate.misfit(machine.total):
            if dry_run:
                raise RollwiseError(misfit)
            log.warning("Arm '%s': %s", arm, misfit)
        given = run.config.values()
        fitted = {key: value for key, value in job.config.values().items() if key in FITTED and value != given[key]}
        return _Plan(fitted, estimate.peak, Cost(job))


def _with_fitted_defaults(study: Study, plans: Mapping[str, _Plan]) -> Study:
    """A run's recipe states every setting. The length limit is the base's, which all arms are evaluated under."""
    limits = [plan.fitted["max_tokens"] for plan in plans.values() if "max_tokens" in plan.fitted]
    base = study.base | ({"max_tokens": min(limits)} if limits else {})
    arms = dict(study.arms)
    for arm, plan in plans.items():
        if revisit := plan.fitted.get("order.revisit"):
            print(f"{arm} brings its prompts back for replay, with order.revisit {revisit}.")
            arms[arm] = nested(Config, arms[arm], {"order.revisit": revisit})
    return study.model_copy(update={"base": base, "arms": arms})


def _describe_budget(study: Study, out: Path) -> str:
    search = Search(study, out / "search").runs
    finals = [run for runs in _final_runs(study, out, {}).values() for run in runs]
    left = [run.limit[1] for run in (*search, *finals) if not run.is_done]
    unit, amount = study.budget.limit
    runs = f"{len(search)} runs search for learning rates, and {len(finals)}" if search else f"{len(finals)} runs"
    runs += f" compare {len(study.arms)} arms"
    further = f" The search may add {study.search_beyond} rates for an arm." if search and study.search_beyond else ""
    if study.budget.needs_pilot:
        return (
            f"{runs}, with as many tokens as a pilot run of {study.baseline} generates in {amount:g} {unit}.{further}"
        )
    unit = {"tokens": "generated tokens", "compute": "tokens of compute"}.get(unit, unit)
    up_to = "up to " if study.shares else ""
    return (
        f"{runs}, with {up_to}{amount:,.0f} {unit} each. {len(left)} are still to do: "
        f"{sum(left):,.0f} {unit} in all.{further}"
    )


def _describe_cost(
    study: Study, out: Path, plans: Mapping[str, _Plan], pilot: Pilot | None, slots: Sequence[Sequence[str]]
) -> list[str]:
    """The time and the disk for the runs that are still to do."""
    finals = _final_runs(study, out, {})
    search = Search(study, out / "search")
    runs = {arm: [*search.runs_of(arm), *finals[arm]] for arm in study.arms}
    runs[study.baseline] += pilot.runs if pilot else []
    left = [plans[arm].cost for arm, own in runs.items() for run in own if not run.is_done]
    if not left:
        return []
    config = finals[study.baseline][0].config
    speed = Speed.measure(config.engine)
    is_shared = Machine.here(config.engine).kind != "cuda" and not study.budget.minutes  # runs share the cores
    at_once = 1 if is_shared else len(slots)
    seconds = {}
    for length in [pilot.answer_length] if pilot and pilot.is_done else usual_lengths(config):
        tokens = plans[study.baseline].cost.tokens(length) if pilot else None
        seconds[length] = sum(cost.seconds(speed, length, tokens=tokens) for cost in left) / at_once
    disk = sum(cost.disk(at_end=True) for cost in left) + len(slots) * max(cost.checkpoint for cost in left)
    return [time_in_words(seconds, config), disk_in_words(disk, out)]
