"""The settings of an evaluation: those that were given, over the protocol of the run that a model comes from."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from rollwise.data import gym
from rollwise.data.benchmarks import named_benchmarks
from rollwise.data.load import Source, load_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.environments.settings import ENVIRONMENTS
from rollwise.errors import RollwiseError
from rollwise.evaluation.origin import Origin, is_same_source, origin_of
from rollwise.evaluation.protocol import Values, protocol_of
from rollwise.evaluation.settings import EvalConfig
from rollwise.plugins import plain_value
from rollwise.settings import listed
from rollwise.settings.keys import dotted
from rollwise.settings.marks import Names
from rollwise.settings.secrets import check_secrets, without_secrets

log = logging.getLogger(__name__)

_FUNCTIONS = sorted(EvalConfig.keys_with(Names.FUNCTION))
_OF_THE_REWARD = ("rewards.weights", "rewards.correct_by", "rewards.threshold", "rewards.with_prompt")
_OF_ONE_FILE = ("dataset.config", "dataset.split", "dataset.encoding", "dataset.gold_is", "dataset.gold_lists")
_OF_THE_COLUMNS = ("dataset.template", "dataset.prompt", "dataset.answer", "dataset.pictures", "dataset.databases")
# A model that is evaluated with another run's value of one of these is asked or judged in a way that it never learned.
_MUST_AGREE = (
    *("system", "chat.template", "chat.args", "dataset.template", "sampling.stop", "sampling.stop_tokens"),
    *("vision.shrink_to", "vision.args", "reward", "rewards.correct_by", "rewards.threshold", *ENVIRONMENTS),
)


class UnfitTemplateError(RollwiseError):
    """A template is part of the question, and is never given up."""


@dataclass(frozen=True)
class Plan:
    config: EvalConfig
    origins: Mapping[str, Origin]
    """For each model that comes from a run."""
    source: Origin | None
    """The run whose protocol is inherited."""
    inherited: frozenset[str]
    """The keys that have its values."""


def plan_evaluation(settings: Mapping[str, Any]) -> Plan:
    """A setting that is given as None is not inherited, and has its default."""
    given = dotted(EvalConfig, settings)
    stated = {key: value for key, value in given.items() if value is not None}
    sides = EvalConfig.read({key: stated[key] for key in ("model", "data", "against") if key in stated})
    stated["data"] = sides.data  # an iterator has been used up
    origins = {model: origin for model in (sides.model, sides.against) if model and (origin := origin_of(model))}
    runs = [run for run in origins.values() if not any(_started_from(other, run) for other in origins.values())]
    protocols = [_inheritance(run, sides.data, given) for run in runs]
    inherited = _shared(runs, protocols) if len(runs) > 1 else next(iter(protocols), {})
    config = EvalConfig.read(inherited, stated)
    check_secrets(config)
    return Plan(config, origins, next(iter(runs), None), frozenset(inherited))


def load_alike(source: Source, layout: DataSettings, optional: Collection[str]) -> list[Problem]:
    """Read held-out data with a run's layout. Of the `optional` settings, only one that does not fit is given up."""
    try:
        return load_problems(source, layout, default_split="test")
    except RollwiseError as error:
        named = [key for key in ("template", "prompt", "answer", "pictures") if f"--dataset.{key}" in str(error)]
        unfit = [key for key in (*named, "config") if getattr(layout, key)]
        if "template" in unfit:
            raise UnfitTemplateError(str(error)) from error
        if not unfit or unfit[0] not in optional:
            raise
        problems = load_alike(source, layout.model_copy(update={unfit[0]: None}), optional)
        log.warning("The data is laid out unlike the run's, and is read without dataset.%s. %s", unfit[0], error)
        return problems


def _started_from(later: Origin, earlier: Origin) -> bool:
    """Then the earlier run's model is the later one's baseline, and its own protocol is beside the point."""
    is_other_run = later.record.get("id") != earlier.record.get("id")
    return is_other_run and Path(later.config["model"]) in (earlier.folder, earlier.folder / "model")


def _shared(runs: Sequence[Origin], protocols: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One protocol for two runs, with the room that the wordier needs."""
    first, second = protocols
    for key in _MUST_AGREE:
        if _comparable(key, first.get(key)) != _comparable(key, second.get(key)):
            ours, theirs = (without_secrets(EvalConfig, protocol).get(key) for protocol in protocols)
            raise RollwiseError(
                f"Two models are compared under one protocol, and {key} is {ours!r:.80} in {runs[0].folder} "
                f"and {theirs!r:.80} in {runs[1].folder}. Choose it for both with {_flag(key)}."
            )
    if "max_tokens" not in first:  # it was given
        return first
    return first | {"max_tokens": max(first["max_tokens"], second["max_tokens"])}


def _inheritance(origin: Origin, data: Any, given: Values) -> dict[str, Any]:
    run = _as_one_set(origin, data, given)
    benchmarks = named_benchmarks(data)
    values = protocol_of(run) | _layout(run, data, bool(benchmarks))
    del values["sandbox.unconfined"]  # a permission, which no file can give
    if values["chat.template"]:  # its file may have moved or changed
        values["chat.template"] = origin.record["template"] or "none"

    if benchmarks:
        measured = [each for source in _held_out_sources(run) for each in named_benchmarks(source)]
        names_reward = values["reward"] != [gym.default_reward(run["data"])]
        fits_reward = names_reward and all(benchmark in measured for benchmark in benchmarks)
    elif gym.is_gym(data):
        fits_reward = gym.is_gym(run["data"])
    else:
        fits_reward = values["reward"] != [gym.NAME]
    outdated = _outdated(values, given)
    if not fits_reward and "reward" not in given:  # the data brings its own
        outdated += ["reward", *_OF_THE_REWARD]
    kept = {key: value for key, value in values.items() if key not in outdated and value is not None}
    kept = {key: value for key, value in kept.items() if key not in given or _is_merged(key, given)}
    _check_functions(origin, kept)
    return kept


def _is_merged(key: str, given: Values) -> bool:
    return key in ("chat.args", "vision.args") and given[key] is not None


def _outdated(values: Values, given: Values) -> list[str]:
    """The run's settings that only go with a value which was replaced."""
    changed = {key for key in given.keys() & values if _comparable(key, given[key]) != _comparable(key, values[key])}
    outdated = list(_OF_THE_REWARD) if "reward" in changed else []
    if "chat.template" in changed:
        outdated += ["chat.args"]
    if given.get("dataset.prompt") or given.get("dataset.template"):
        outdated += ["dataset.prompt", "dataset.template"]
    if given.get("sandbox.unconfined"):
        outdated += ["sandbox.url"]
    return outdated + _of_former_environment(values, given)


def _of_former_environment(values: Values, given: Values) -> list[str]:
    then = {key for key in ENVIRONMENTS if values.get(key)}
    chosen = {key for key in ENVIRONMENTS if given.get(key)}
    joins = (then | chosen) == {"agent.tools", "agent.factory"}  # tools are added to a factory's methods
    now = chosen if chosen and not joins else chosen | (then - given.keys())
    if now == then:
        return []
    in_use = {"agent", *(key.partition(".")[0] for key in now)} if now else set()
    idle = [key for key in values if key.partition(".")[0] in {"agent", "search"} - in_use]
    limits = ["agent.turns", "agent.concurrency", "agent.observation_tokens"] if "agent.program" in then ^ now else []
    return [*(then - now), "agent.stop", "agent.branch", *limits, *idle]


def _as_one_set(origin: Origin, data: Any, given: Values) -> Values:
    """A mixture's settings are those of the part that has this data. For other data, all parts must agree."""
    run = origin.config
    parts = [part for part in origin.parts if _is_own(part, data)] or origin.parts
    differing = [key for key in parts[0] if any(part.get(key) != parts[0][key] for part in parts)]
    needed = ["reward", "dataset.template"]
    if named_benchmarks(data):  # they bring both
        needed = []
    elif gym.is_gym(data):  # it brings its reward
        needed = ["dataset.template"]
    if open_keys := [key for key in needed if key in differing and key not in given]:
        key = open_keys[0]
        choices = "; ".join(dict.fromkeys(f"{part[key]!r:.80}" for part in parts))
        raise RollwiseError(
            f"The parts of {origin.folder} differ in {key} ({choices}), and this data is no part's own. "
            f"Choose one with {_flag(key)}."
        )
    return {**parts[0], **{key: run[key] for key in differing if key in run}}


def _layout(run: Values, data: Any, is_benchmark: bool) -> dict[str, Any]:
    """Other data is asked in the same way, and says itself which split it is or how it is encoded."""
    layout = {key: value for key, value in run.items() if key.startswith("dataset.")}
    layout["dataset.split"] = run["eval.split"] if _is_held_out(run, data) else None
    if run["eval.template"] and (_is_held_out(run, data) or not is_same_source(run["data"], data)):
        layout |= {"dataset.template": run["eval.template"], "dataset.prompt": None}
    if is_benchmark:
        return {key: value for key, value in layout.items() if key not in _OF_ONE_FILE + _OF_THE_COLUMNS}
    return {key: value for key, value in layout.items() if _is_own(run, data) or key not in _OF_ONE_FILE}


def _held_out_sources(run: Values) -> list[Any]:
    return list(run["eval.data"].values()) if isinstance(run["eval.data"], dict) else [run["eval.data"]]


def _is_held_out(run: Values, data: Any) -> bool:
    return any(is_same_source(source, data) for source in _held_out_sources(run))


def _is_own(run: Values, data: Any) -> bool:
    return is_same_source(run["data"], data) or _is_held_out(run, data)


def _check_functions(origin: Origin, inherited: Values) -> None:
    """Another reward or environment in place of one that cannot be loaded would give a false figure."""
    for key in (key for key in _FUNCTIONS if inherited.get(key)):
        specs = listed(inherited[key])
        if key in origin.record["given_in_python"] and any(":" in spec for spec in specs):  # or another part did
            raise RollwiseError(
                f"{origin.folder} got its {key} from Python ({', '.join(specs)}), so it cannot be loaded again. "
                f"Give it to rollwise.evaluate, or name it with {_flag(key)}."
            )
        # A model's folder may be a stranger's, and evaluating it must not run the code in it.
        is_model = any((origin.folder / name).exists() for name in ("config.json", "adapter_config.json"))
        if is_model and any(Path(spec).resolve().is_relative_to(origin.folder) for spec in specs if ".py" in spec):
            raise RollwiseError(f"{origin.folder} comes with its own {key}. To run it, name it with {_flag(key)}.")


def _comparable(key: str, value: Any) -> Any:
    """A function goes by the names of its file and of itself, as it does when a run is resumed."""
    if key in _FUNCTIONS and value:
        return [PurePath(str(spec)).name for spec in plain_value(listed(value))]
    return value or None


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
