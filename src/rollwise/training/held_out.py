"""Which problems a run trains on and which it is evaluated on. No problem is on both sides."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollwise.config.config import Config
from rollwise.data.benchmarks import Benchmark, load_benchmark, named_benchmarks
from rollwise.data.gym import default_reward
from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.sets import copies, question, split_problems
from rollwise.errors import RollwiseError, blamed
from rollwise.evaluation.inherit import UnfitTemplateError, load_alike
from rollwise.evaluation.measure import subset
from rollwise.evaluation.settings import HeldOutSettings
from rollwise.rewards.builtin import NAMES
from rollwise.rewards.mixed import OWN_REWARD, blamed_on_part
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.storage.rows import is_response

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    training: list[Problem]
    held_out: list[Problem]
    taken_out: list[int]
    """The places, among the training problems as they were read, of those that are also held out."""
    seen: int
    """How many held-out problems are left out, since the run had them for training."""


def read_parts(config: Config) -> dict[str, list[Problem]]:
    """The problems of `data`, under an empty name, or those of each part of a mixture."""
    parts = {}
    for name, part in config.parts.items():
        with blamed_on_part(name):
            parts[name] = _in_part(name, _load_training(part))
    return parts


def stored_run(config: Config) -> RunFolder | None:
    return RunFolder(Path(config.out)) if config.out and Path(config.out, "run.json").exists() else None


def split_data(config: Config, parts: Mapping[str, list[Problem]]) -> Split:
    """A run decides at its start which problems it trains on, and keeps to that."""
    settings = config.eval
    read: list[Problem] = []
    problems: list[Problem] = []
    candidates: list[Problem] = []
    held: list[Problem] = []
    for name, part in config.parts.items():
        own = parts[name]
        with blamed_on_part(name):
            kept, aside = split_problems(own, settings.holdout or 0, settings.seed, settings.by_wording)
            if part.eval.data is not None:
                aside = _in_part(name, _load_held_out(part))
        read += own
        problems += kept
        candidates += aside
        held += _chosen(settings, aside)
    folder = stored_run(config)
    # Data that is read with a row more or less is split anew, which would hold out what the run has trained on.
    if folder and settings.holdout and _is_split_anew(asked := _first_questions(folder), problems, candidates):
        problems = [problem for problem in read if question(problem.prompt) not in asked]
        held = [problem for problem in read if question(problem.prompt) in asked]
    taken_out = folder.record()["taken_out"] if folder else _to_take_out(config, problems, candidates, held)
    training = _without(problems, taken_out)
    if not training:
        raise RollwiseError(f"{config.out} holds a run on other data. Choose another --out.")
    if taken_out:
        log.warning(
            "%d of the %d training problems are held out too, and are not trained on.", len(taken_out), len(problems)
        )
    seen = copies(held, training, _reads_rows(config)) if folder else []
    if seen:
        log.warning(
            "%d of the %d held-out problems have been training problems of this run, and are not evaluated.",
            len(seen),
            len(held),
        )
    return Split(training, _without(held, seen), taken_out, len(seen))


def _load_training(config: Config) -> list[Problem]:
    assert config.data is not None
    if benchmarks := named_benchmarks(config.data):
        raise RollwiseError(
            f"{config.data} names a benchmark, which is for eval.data. To train on its source, give a file or a Hub "
            f"data set, such as {benchmarks[0].hub_id}."
        )
    return load_problems(config.data, config.dataset)


def _in_part(name: str, problems: Sequence[Problem]) -> list[Problem]:
    """A held-out set keeps its own name where the training data has none."""
    return [replace(problem, part=name or problem.part) for problem in problems]


def _chosen(settings: HeldOutSettings, candidates: Sequence[Problem]) -> list[Problem]:
    """Of one part's held-out problems, those that are evaluated."""
    if settings.half and candidates:
        validation, test = split_problems(candidates, 0.5, settings.seed + 1, settings.by_wording)
        candidates = test if settings.half == "test" else validation
    return subset(candidates, settings.limit, settings.seed)


def _to_take_out(
    config: Config, problems: Sequence[Problem], candidates: Sequence[Problem], held: Sequence[Problem]
) -> list[int]:
    """Also those beyond `eval.limit` and in the other half, for later evaluations, unless that leaves nothing."""
    if config.eval.holdout and not config.mixture:  # copies were kept on one side, and no other part can have any
        return []
    for unseen in (candidates, held):
        taken_out = copies(problems, unseen, _reads_rows(config))
        emptied = {problem.part for problem in problems} - {problem.part for problem in _without(problems, taken_out)}
        if not emptied:
            return taken_out
    name = f"mixture.{min(emptied)}" if min(emptied) else "the training data"
    raise RollwiseError(
        f"Every problem of {name} is held out too, which leaves none to train on. Set some aside with eval.holdout, "
        "or give other held-out problems. A generated task has others under another seed, as in generated:words,seed=1."
    )


def _is_split_anew(asked: set[str], problems: Sequence[Problem], candidates: Sequence[Problem]) -> bool:
    """Whether a question that the run first held out is now among the training problems, or is gone."""
    held = {question(problem.prompt) for problem in candidates}
    missing = asked - held
    if missing & {question(problem.prompt) for problem in problems}:
        return True
    # A corrected reading or an environment may have added words to a question that is still held out.
    others = held - asked
    gone = (text for text in missing if not any(text in other or other in text for other in others))
    return bool(asked & held) and any(gone)


def _first_questions(folder: RunFolder) -> set[str]:
    """Those of the run's first evaluation."""
    for curve in ("earlier-evaluations-1", "evaluations"):
        if first := min((folder.path / curve).glob("step-*.jsonl"), default=None):
            return {question(row["prompt"]) for row in Journal(first, is_response)}
    return set()


def _reads_rows(config: Config) -> bool:
    """Whether an environment may make different problems of rows that have one prompt."""
    return config.is_stateful or bool(config.agent.environment or config.agent.program)


def _without(problems: Sequence[Problem], places: Sequence[int]) -> list[Problem]:
    gone = set(places)
    return [problem for place, problem in enumerate(problems) if place not in gone]


def _load_held_out(config: Config) -> list[Problem]:
    """They are asked in the way that the training problems are."""
    settings = config.eval
    assert settings.data is not None
    if settings.sets:
        return [
            replace(problem, part=name)
            for name in settings.sets
            for problem in _load_held_out(config.model_copy(update={"eval": settings.of_set(name)}))
        ]
    if benchmarks := named_benchmarks(settings.data):
        return _load_benchmarks(config, benchmarks)
    own = {"template": settings.template, "prompt": None} if settings.template else {}
    layout = config.dataset.model_copy(update={"split": settings.split, **own})
    is_same_source = isinstance(config.data, str) and config.data == settings.data
    optional = ["prompt", "answer", "pictures"] + ([] if is_same_source else ["config"])
    with blamed("eval.data"):
        try:
            return load_alike(settings.data, layout, optional)
        except UnfitTemplateError as error:
            if settings.template:
                raise RollwiseError(str(error).replace("--dataset.template", "--eval.template")) from error
            raise RollwiseError(
                f"{error} Without the template, the held-out problems would be another question. "
                "Rename their columns, or give them their own with --eval.template."
            ) from error


def _load_benchmarks(config: Config, benchmarks: Sequence[Benchmark]) -> list[Problem]:
    """Each has its own reward, unless the run has another than its data's default."""
    settings = config.eval
    names_reward = config.reward != [default_reward(config.data)]
    runs_no_code = names_reward and all(reward in NAMES and reward != "code" for reward in config.reward)
    if runs_no_code and (programs := [benchmark.name for benchmark in benchmarks if benchmark.reward == "code"]):
        raise RollwiseError(
            f"eval.data is scored by this run's reward, which cannot judge the programs of {programs[0]}. "
            f"Measure that afterwards: rollwise eval --model RUN --data {programs[0]}"
        )
    if settings.template or config.dataset.template:
        key = "eval.template" if settings.template else "dataset.template"
        log.warning("%s does not apply to %s, which is asked in its own words.", key, benchmarks[0].name)
    folder = Path(settings.benchmark_dir) if settings.benchmark_dir else None
    problems = []
    for benchmark in benchmarks:
        added = {"data_source": benchmark.name}
        if not names_reward and config.reward != [benchmark.reward]:
            added[OWN_REWARD] = benchmark.reward
        problems += [replace(each, columns={**each.columns, **added}) for each in load_benchmark(benchmark, folder)]
    return problems
