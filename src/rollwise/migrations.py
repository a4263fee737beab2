"""The one door for stored runs: whatever format a run was written in, it comes out in today's.

To rename or remove a setting, or to change its default, add a line to one of the tables. Any other change to what a run
stores takes a new `FORMAT`, a step here, and a folder in `tests/stored/`.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.data.sets import fingerprint
from rollwise.errors import RollwiseError, check_format
from rollwise.plugins import plain_value
from rollwise.settings import Settings
from rollwise.settings.secrets import without_secrets
from rollwise.storage.files import Journal
from rollwise.storage.records import damage_in, read_json
from rollwise.storage.rows import is_response, is_sample
from rollwise.tree import stream

FORMAT = 2  # of `run.json` and `config.yaml`, and with them of a run's other files

# Settings, under their dotted keys. A key that is listed is never used again, so these two hold for every format.
_RENAMED: dict[str, str] = {}
_REMOVED = {"checkpoint.reread"}
# Under the last format that had them. A run keeps them, so that the command that began it also resumes it.
_FORMER_DEFAULTS: dict[int, dict[str, Any]] = {1: {}}

Record = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """What today's code makes of a run's data."""

    problems: Sequence[Problem]
    held_out: Sequence[Problem]
    first_prompt: Sequence[int]
    count_rows: Callable[[], int]


def read_run(path: Path, settings: type[Settings] = Settings) -> Record:
    """The record in a `run.json`. Those of `settings` that were added since it was written have their defaults."""
    return migrate_run(read_json(path), path, settings)


def migrate_run(stored: Mapping[str, Any], path: Path, settings: type[Settings]) -> Record:
    """`path` is the file that holds the record."""
    version = stored.get("format", 1)  # the copy in a checkpoint of format 1 states none
    check_known(path, version)
    with damage_in(path):
        record = _run_from_1(stored, path, settings) if version == 1 else dict(stored)
        config = _todays_keys(record["config"])
        former = {key: config.get(key, old) for key, old in _former_defaults(version).items()}
        pinned = former | _todays_keys(record["pinned"])
    added = {key: value for key, value in (_defaults(settings) | pinned).items() if key not in config}
    return record | {"format": FORMAT, "config": config | added, "pinned": pinned}


def migrate_recipe(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The settings in a run's `config.yaml`, under dotted keys."""
    implied = _BOOSTED_AUTO if version == 1 and _is_boosted_auto(stored) else {}
    return _former_defaults(version) | implied | _todays_keys(stored)


def pinned_settings(run: Any) -> dict[str, Any]:
    """What goes over today's defaults for the run in this folder, if there is one."""
    if not isinstance(run, str | os.PathLike):
        return {}
    try:
        return dict(read_run(Path(os.path.expanduser(run), "run.json"))["pinned"])  # noqa: PTH111
    except RollwiseError:  # no run, or damage that opening it reports
        return {}


def check_known(path: object, version: Any) -> None:
    if version not in range(1, FORMAT):
        check_format(path, version, FORMAT)


def _todays_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    settings = {_RENAMED.get(key, key): value for key, value in stored.items() if key not in _REMOVED}
    if parts := settings.get("mixture"):
        settings["mixture"] = {name: _todays_keys(p) if isinstance(p, dict) else p for name, p in parts.items()}
    return settings


def _former_defaults(version: int) -> dict[str, Any]:
    newest_first = range(FORMAT, version - 1, -1)
    return {key: old for each in newest_first for key, old in _FORMER_DEFAULTS.get(each, {}).items()}


def _defaults(settings: type[Settings]) -> dict[str, Any]:
    optional = {key: field for key, field in settings.leaves() if not field.is_required() and key != "resume"}
    return {key: plain_value(field.get_default(call_default_factory=True)) for key, field in optional.items()}


# Format 1. It knew data only by a hash of the problems as they were read then, so its runs are migrated in two stages:
# the record when it is opened, and what it says of the data once that has been read again.

_BOOSTED_AUTO = {"adaptive.enabled": False, "review.enabled": False}
_GIVEN_IN_PYTHON = re.compile("<rows given in Python>|:<lambda>|__main__:")
_WITH_OWN_KEYS = ("chat.args", "vision.args", "eval.data", "mixture", "algorithm")
_READ_ANEW = re.compile(r"system|history|tool|function|starter_code|alias|spans", re.IGNORECASE)
_MOST_WITNESSES = 100
_OTHER = "other"  # equals no fingerprint


def _run_from_1(stored: Mapping[str, Any], path: Path, settings: type[Settings]) -> Record:
    config = without_secrets(settings, stored["config"])
    pinned = _BOOSTED_AUTO | {"optim.norm_boost": config["optim.norm_boost"]} if _is_boosted_auto(config) else {}
    from_python = [key for key, value in config.items() if _GIVEN_IN_PYTHON.search(str(value))]
    content = dict(stored["content"])
    first_prompt = content.pop("prompt")
    own = {"config": config, "content": content, "pinned": pinned, "first_prompt": first_prompt}
    return {"given_in_python": from_python, "taken_out": [], **stored, **own}


def _is_boosted_auto(settings: Mapping[str, Any]) -> bool:
    """At first `auto` was GRPO with a boosted last norm, and neither of today's parts existed."""
    return settings.get("method") == "auto" and not any(settings.get(key) for key in _BOOSTED_AUTO)


def migrate_content(
    then: Record, now: Mapping[str, Any], reading: Reading, run: Path, count_problems: Callable[[], int | None]
) -> Record:
    """The record `then`, with the fingerprints of `now` that it lacks, as far as the run's files bear them out.

    `count_problems` says how many its checkpoint has a history for.
    """
    if "first_prompt" not in then:
        return then
    config = dict(then["config"])
    for key in _WITH_OWN_KEYS:
        if config[key] == _respelled(now["config"][key]):
            config[key] = now["config"][key]
    old = then["content"]
    new = now["content"]
    content = old | {"source": _OTHER, "tokenizer": _OTHER}
    if _has_hash(reading.problems, old["data"]):
        content |= {"data": new["data"], "source": new["source"]}
    elif _may_be_read_anew(reading, config, run, count_problems()):
        content["source"] = new["source"]
    if _has_same_tokenizer(then, now, reading):
        content["tokenizer"] = new["tokenizer"]
    if reading.held_out and _has_same_held_out(old, reading.held_out, run):
        content["eval.data"] = new["eval.data"]
    record = {key: value for key, value in then.items() if key != "first_prompt"}
    return record | {"config": config, "content": content}


def migrate_arrays(
    stored: Mapping[str, NDArray[Any]],
    record: Record,
    problems: Sequence[Problem],
    keys: NDArray[np.int64],
    run: Path,
    drawn: Callable[[], list[int]],
) -> dict[str, NDArray[Any]]:
    """The `method.safetensors` of a checkpoint with this record. `drawn` gives the order of the problems so far."""
    arrays = dict(stored)
    if "first_prompt" not in record:
        return arrays
    is_in_place = _has_hash(problems, record["content"]["data"])
    if "curriculum/visits" in arrays:
        is_in_place |= len(arrays["curriculum/visits"]) == len(problems) and not _out_of_place(run, problems)
    else:  # these runs drew in order
        arrays["curriculum/visits"] = np.bincount(np.array(drawn(), np.int64), minlength=len(problems))
        arrays["curriculum/accuracy"] = np.full(len(problems), np.nan)
    unknown = np.zeros_like(arrays["curriculum/visits"])
    return arrays | {"curriculum/keys": keys if is_in_place else unknown}


def _respelled(value: Any) -> Any:
    """The user's own keys, as format 1 stored them. A mixture's part has settings under its name."""
    if not isinstance(value, dict):
        return value
    return {str(key).replace("-", "_"): _respelled(item) for key, item in value.items()}


def _has_hash(problems: Sequence[Problem], stored: str) -> bool:
    return fingerprint([replace(problem, part=problem.part.replace("-", "_")) for problem in problems]) == stored


def _may_be_read_anew(reading: Reading, config: Mapping[str, Any], run: Path, size: int | None) -> bool:
    """Whether corrections of reading can explain another hash, and none of the run's files speaks against it."""
    held_out = list(reading.held_out) if config["eval.data"] is None else []
    problems = [*reading.problems, *held_out]
    unread = reading.count_rows() - len(problems)
    if all(map(_is_plain, problems)) and not (unread and _reads_every_row(config)):
        return False
    if size is not None and config["dataset.overlong"] == "error" and not 0 <= size - len(reading.problems) <= unread:
        return False
    asked = _out_of_place(run, reading.problems)
    if held_out:
        asked |= {_last_words(prompt) for prompt, _ in _first_evaluation(run).values()}
    if asked and not _reads_every_row(config):  # what was asked then may be left out now
        return True
    prompts = "\n".join(prompt_text(problem.prompt) for problem in problems)
    missing = [words for words in sorted(asked)[:_MOST_WITNESSES] if words not in prompts]
    return len(missing) <= unread


def _reads_every_row(config: Mapping[str, Any]) -> bool:
    return config["dataset.overlong"] == "error" and not (config["eval.half"] or config["eval.limit"])


def _is_plain(problem: Problem) -> bool:
    """Whether every release reads its row alike."""
    if problem.alternatives or any(map(_READ_ANEW.search, problem.columns)):
        return False
    is_simple = all(isinstance(value, str | int | float | None) for value in problem.columns.values())
    return is_simple and isinstance(problem.prompt, str)


def _out_of_place(run: Path, problems: Sequence[Problem]) -> set[str]:
    """What the run's sample answers were asked, where the problem of that number asks something else."""
    asked = {(row.get("problem"), _last_words(row["prompt"])) for row in Journal(run / "samples.jsonl", is_sample)}
    places = range(len(problems))
    return {words for index, words in asked if index not in places or words not in prompt_text(problems[index].prompt)}


def _last_words(prompt: Any) -> str:
    """What was asked last, which a corrected reading adds to and never changes."""
    if isinstance(prompt, str):
        return prompt
    asked = [message.get("content") for message in prompt if message.get("role") == "user"]
    return asked[-1] if asked and isinstance(asked[-1], str) else ""


def _has_same_tokenizer(then: Mapping[str, Any], now: Mapping[str, Any], reading: Reading) -> bool:
    """Format 1 has the template, and a hash of the first prompt's tokens."""
    if then["first_prompt"] == f"{stream(*reading.first_prompt):016x}":
        return True
    if then["template"] != now["template"]:
        return False
    first = reading.problems[0]
    is_same_text = _has_hash(reading.problems, then["content"]["data"]) and _is_plain(first)
    has_markup = re.search(r"[<\[]", prompt_text(first.prompt))
    return not is_same_text or bool(has_markup) or "strftime_now" in (then["template"] or "")


def _has_same_held_out(content: Mapping[str, str], problems: Sequence[Problem], run: Path) -> bool:
    """The first runs have no hash of them, which leaves their saved responses to go by."""
    if "eval.data" in content:
        return _has_hash(problems, content["eval.data"])
    return _first_evaluation(run) == {index: (each.prompt, each.answer) for index, each in enumerate(problems)}


def _first_evaluation(run: Path) -> dict[int, tuple[Any, Any]]:
    """Its prompts and golds, by their place."""
    first = min(run.glob("evaluations/step-*.jsonl"), default=None)
    return {row["index"]: (row["prompt"], row["answer"]) for row in Journal(first, is_response)} if first else {}
