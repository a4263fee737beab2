"""How a run is resumed: by which command, what may change, and what would make it another run."""

import json
import logging
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from rollwise.config.config import FUNCTIONS, PLACES, Config
from rollwise.errors import RollwiseError
from rollwise.evaluation.settings import EvalConfig
from rollwise.plugins import is_loadable
from rollwise.settings.marks import ByContent, Decides, Names, OnResume
from rollwise.settings.secrets import secrets_of

log = logging.getLogger(__name__)

_ON_RESUME = Config.marked(OnResume)
_UNCOMPARED = Config.keys_with(OnResume.UNCOMPARED)
_FREE = _UNCOMPARED | Config.keys_with(OnResume.FREE)
_BY_CONTENT = {key: mark.holds for key, mark in Config.marked(ByContent).items()} | {"tokenizer": "the prompts' tokens"}
_JUDGING = EvalConfig.keys_with(Names.FUNCTION)  # rewards, tools and environments
READ_ANEW = "its data is unchanged, and this release reads it in a corrected way"


def check_same_run(folder: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both have `config`, and under `content` the fingerprints known so far."""
    refused, noted = _refused_and_noted(then, now)
    if refused:
        raise RollwiseError(f"Cannot resume {folder}: {'; '.join(refused[:4])}. Undo that, or choose another --out.")
    if noted and "model" in now["content"]:
        log.warning("The run goes on with changes: %s.", "; ".join(noted))


def check_as_it_ran(folder: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """For results that are put beside a finished run's own. Its reward may have been mended since."""
    refused, noted = _refused_and_noted(then, now)
    if not refused and not _same_questions(then, now):
        refused = noted or ["the held-out problems differ"]
    if refused:
        raise RollwiseError(f"{folder} has changed since it ran: {'; '.join(refused[:4])}. Undo that.")
    if noted:
        log.warning("%s has changed since it ran: %s.", folder, "; ".join(noted))


def same_held_out(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return bool(then["content"].get("eval.data") == now["content"].get("eval.data"))


def same_evaluation(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether held-out accuracies from then compare with those from now on."""
    has_other_code = any(name in _JUDGING for name in _other_content(then, now))
    return _same_questions(then, now) and not has_other_code and not then.get("graded_otherwise")


def _same_questions(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the same held-out problems are answered in the same way."""
    return not Config.keys_with(Decides.ACCURACY) & _changes(then, now).keys() and same_held_out(then, now)


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In words, every change between two records that could move a result, but for other held-out problems."""
    idle = _UNCOMPARED | {"eval.data", "chat.date"}
    changes = [change for key, change in _changes(then, now).items() if key not in idle]
    return [*changes, *(change for name, change in _other_content(then, now).items() if name != "eval.data")]


def _refused_and_noted(then: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """In words, the changes that would make it another run, and all that deserve a warning."""
    changed = _changes(then, now)
    noted = {key: change for key, change in changed.items() if key not in _FREE}
    fixed = noted.keys() - _ON_RESUME.keys()
    if then["config"]["eval.holdout"] or now["config"]["eval.holdout"]:
        fixed |= Config.keys_with(Decides.SPLIT)
    if "8bit" in (then["config"]["optim.state"], now["config"]["optim.state"]):
        fixed.add("optim.state")
    refused = [change for key, change in noted.items() if key in fixed]
    for name, change in _other_content(then, now).items():
        if name in ("eval.data", *FUNCTIONS) or change == READ_ANEW:
            noted[name] = change
        elif not refused:
            refused.append(change)
    scheduled = now["config"]["optim.schedule"] != "constant" or now["config"]["optim.warmup"]
    if scheduled and any(key.startswith(("steps", "stop.")) for key in changed):
        noted["steps"] = "its length is another, and the learning rate's schedule follows that"
    return refused, list(noted.values())


def _other_content(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Of the fingerprints that both have. Data is the same if its problems are, or else if its source is."""
    changed = [name for name, own in now["content"].items() if own != then["content"].get(name, own)]
    changes = {name: _describe_content(name, then["config"], now["config"]) for name in changed if name != "source"}
    if "data" in changed and "source" not in changed and _gold_settings(then) == _gold_settings(now):
        changes["data"] = READ_ANEW
    return changes


def _gold_settings(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """They may change only if the golds stay as they are."""
    config = record["config"]
    layers = (config, *config["mixture"].values())
    return [{key: value for key, value in own.items() if key.startswith("dataset.gold_")} for own in layers]


def _describe_content(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    key = name if name in now else "model"
    what = _BY_CONTENT.get(name, f"the files of {name}")
    places = f"{key} is still {now[key]}" if then[key] == now[key] else f"{key} was {then[key]}, is {now[key]}"
    return f"{what} differ ({places})" if now[key] else f"{what} differ"


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Of settings, as JSON holds them. A place whose content is known may have any name."""
    stored, given = json.loads(json.dumps([then["config"], now["config"]], default=str))
    stored["algorithm"] = {key: stored["algorithm"].get(key, new) for key, new in given["algorithm"].items()}
    by_content = _BY_CONTENT.keys() & then["content"] & now["content"].keys()
    return {
        key: f"{key} was {stored[key]!r} and is now {value!r}"
        for key, value in given.items()
        if key not in by_content and _comparable(key, value) != _comparable(key, stored[key])
    }


def _comparable(key: str, value: Any) -> Any:
    if key == "rewards.correct_by":  # one name may stand alone
        return [value] if isinstance(value, str) else list(value or ())
    if key == "mixture":  # as pairs, since the order of its parts counts
        return [(name, _comparable_part(part)) for name, part in value.items()]
    if isinstance(value, list):
        return [_comparable(key, item) for item in value]
    is_file = isinstance(value, str) and key in PLACES + FUNCTIONS
    return PurePath(value).name if is_file else value  # it may move with the run


def _comparable_part(part: Mapping[str, Any]) -> dict[str, Any]:
    free = _FREE | {"dataset.ignore"}  # the problems' fingerprint shows what it changes
    return {key: _comparable(key, value) for key, value in part.items() if key not in free}


def stop_holds(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A callback's stop is part of the run: resuming with the same callbacks and length takes no further step.

    Both are a run's settings under their dotted keys.
    """
    is_as_long = all(then[key] == now[key] for key in now if key == "steps" or key.startswith("stop."))
    earlier, present = ({PurePath(name).name for name in settings["callbacks"]} for settings in (then, now))
    return is_as_long and bool(earlier) and earlier <= present


def given_in_python(config: Config) -> list[str]:
    """The settings that `config.yaml` cannot bring back: rows in memory, lambdas, partials and the like."""
    values = config.values() | {"reward": config.all_rewards}
    sources = {
        "data": [config.data],
        "mixture": [part.data for part in config.mixture.values()],
        "eval.data": list(config.eval.sets.values()) or [config.eval.data],
    }
    keys = [key for key, own in sources.items() if not all(isinstance(source, str | None) for source in own)]
    for key in FUNCTIONS:
        functions = values[key] if isinstance(values[key], list | tuple) else [values[key]]
        if any(callable(function) and not is_loadable(function) for function in functions):
            keys.append(key)
    if not all(isinstance(callback, str) for callback in config.callbacks):
        keys.append("callbacks")
    return keys


def how_to_resume(config: Config, folder: Path) -> str:
    if keys := given_in_python(config):
        return f"run your program with out={str(folder)!r} and resume=True, since its {keys[0]} came from Python."
    hidden = "".join(f" --{key.replace('_', '-')} ..." for key in secrets_of(config))
    return f"rollwise train {shlex.quote(str(folder / 'config.yaml'))} --resume{hidden}"
