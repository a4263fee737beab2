"""The one door for stored runs: whatever format a run was written in, it comes out in today's.

To rename or remove a setting, or to change its default, add a line to one of the tables. Any other change to what a run
stores takes a new `FORMAT`, a step here, and a folder in `tests/stored/`.
"""

import datetime
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.data.columns import is_blank
from rollwise.data.files import extension
from rollwise.data.gym import is_gym
from rollwise.data.load import load_problems, source_rows
from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.data.sets import fingerprint
from rollwise.data.settings import DataSettings
from rollwise.data.textfiles import read_lines
from rollwise.data.totals import is_total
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
_REMOVED = {"checkpoint.reread", "imitate.max_gb", "rehearse.max_gb", "review.max_gb"}
# Under the last format that had them. A run keeps them, so that the command that began it also resumes it.
_FORMER_DEFAULTS: dict[int, dict[str, Any]] = {1: {}}

Record = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """What today's code makes of a run's data."""

    problems: Sequence[Problem]
    held_out: Sequence[Problem]
    first_prompt: Sequence[int]
    sources: Sequence[tuple[Any, DataSettings]]
    """The training data, or each part of it, with its layout."""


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
    if bounds := _buffer_bounds(stored):
        settings["replay.max_gb"] = max(bounds)  # so that no buffer loses a record
    if parts := settings.get("mixture"):
        settings["mixture"] = {name: _todays_keys(p) if isinstance(p, dict) else p for name, p in parts.items()}
    return settings


def _buffer_bounds(stored: Mapping[str, Any]) -> list[float]:
    """Of the buffers in use, in a run that stored a bound for each."""
    if "rehearse.max_gb" not in stored:
        return []
    stages = ("replay", "rehearse", "imitate", "review")
    return [stored[f"{stage}.max_gb"] for stage in stages if stored.get(f"{stage}.enabled")]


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
# Columns that format 1 passed over. The first only add to a problem, so that its old reading can be worked out.
_IN_THE_PROMPT = ("system", "history")
_BESIDE_THE_PROMPT = ("tools", "answer_aliases")
_READ_ANEW = re.compile(r"system|history|tool|function|starter_code|template", re.IGNORECASE)
_LIST_OR_RECORD = re.compile(r"""\s*[\[{]\s*[\[{"']""")
_MOST_SEARCHED = 100
_OTHER = "other"  # equals no fingerprint


def _run_from_1(stored: Mapping[str, Any], path: Path, settings: type[Settings]) -> Record:
    config = without_secrets(settings, stored["config"])
    # Under a template that writes the date, the file could be written again only on the day that the run began.
    pinned: dict[str, Any] = {"chat.date": datetime.date.fromtimestamp(path.stat().st_mtime).isoformat()}
    if _is_boosted_auto(config):
        pinned |= _BOOSTED_AUTO | {"optim.norm_boost": config["optim.norm_boost"]}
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
    config = then["config"] | {key: _respelled(then["config"][key], now["config"][key]) for key in _WITH_OWN_KEYS}
    old = then["content"]
    new = now["content"]
    content = old | {"source": _OTHER, "tokenizer": _OTHER}
    if _has_hash(reading.problems, old["data"]):
        content["data"] = _OTHER if _shows_more(reading.problems, config) else new["data"]
        content["source"] = new["source"]
    elif _may_be_read_anew(reading, old["data"], config, run, count_problems()):
        content["source"] = new["source"]
    if _has_same_tokenizer(then, now, reading):
        content["tokenizer"] = new["tokenizer"]
    if reading.held_out:
        is_same = _has_same_held_out(old, reading.held_out, run) and not _shows_more(reading.held_out, config)
        content["eval.data"] = new["eval.data"] if is_same else _OTHER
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


def _respelled(stored: Any, given: Any) -> Any:
    """With the user's own keys as they are given. Format 1 stored them with `_` for `-`."""
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return stored
    names = {str(name).replace("-", "_"): name for name in given}
    return {names.get(key, key): _respelled(item, given.get(names.get(key))) for key, item in stored.items()}


def _has_hash(problems: Sequence[Problem], stored: str) -> bool:
    return fingerprint([replace(problem, part=problem.part.replace("-", "_")) for problem in problems]) == stored


def _shows_more(problems: Sequence[Problem], config: Mapping[str, Any]) -> bool:
    """Whether their prompts show what only `sft` took from a row."""
    return config["method"] != "sft" and any(problem.tools or problem.template_args for problem in problems)


def _may_be_read_anew(reading: Reading, stored: str, config: Mapping[str, Any], run: Path, size: int | None) -> bool:
    """Whether corrections of reading can explain the `stored` hash, and none of the run's files speaks against it."""
    everything, unread = _read_sources(reading)
    asked = [row["prompt"] for row in Journal(run / "samples.jsonl", is_sample)]
    if config["eval.holdout"]:
        asked += [prompt for prompt, _ in _first_evaluation(run).values()]
    everything += [*reading.problems, *reading.held_out]
    if not unread and size in (None, len(reading.problems)):
        as_text = bool(asked) and all(isinstance(prompt, str) for prompt in asked)
        then = [_as_read_then(problem, as_text) for problem in reading.problems]
        known = {json.dumps(each.prompt) for problem in everything if (each := _as_read_then(problem, as_text))}
        if all(then) and known.issuperset(map(json.dumps, asked)):
            return _has_hash(list(filter(None, then)), stored)
    uses_every_row = config["dataset.overlong"] == "error" and not (config["eval.half"] or config["eval.limit"])
    if size is not None and uses_every_row and not 0 <= size - len(reading.problems) <= unread:
        return False
    questions = {_last_words(prompt) for prompt in asked} - {_last_words(problem.prompt) for problem in everything}
    text = "\n".join(prompt_text(problem.prompt) for problem in everything)
    return sum(words not in text for words in sorted(questions)[:_MOST_SEARCHED]) <= unread


def _read_sources(reading: Reading) -> tuple[list[Problem], int]:
    """All their problems, and how many of their rows may have been problems then and are none now."""
    problems = []
    unread = 0
    for source, layout in reading.sources:
        own = load_problems(source, layout)
        problems += own
        if not (isinstance(source, str) and (source.startswith("generated:") or is_gym(source))):
            unread += _count_rows(source, layout) - len(own)
    return problems, unread


def _as_read_then(problem: Problem, as_text: bool) -> Problem | None:
    """None where that cannot be worked out. With `as_text`, the run's prompts were no messages."""
    then = problem
    if as_text and any(name in problem.columns for name in _IN_THE_PROMPT):
        then = replace(then, prompt=_last_words(problem.prompt))
    if "answer_aliases" in problem.columns:
        then = replace(then, alternatives=())
    undone = (*_BESIDE_THE_PROMPT, *(_IN_THE_PROMPT if as_text else ()))
    others = {name: cell for name, cell in problem.columns.items() if name not in undone}
    return then if _is_plain(replace(then, columns=others)) else None


def _count_rows(source: Any, layout: DataSettings) -> int:
    """With a spreadsheet's rows of totals, which its reader skips."""
    rows = sum(not all(map(is_blank, row.values())) for _, row in source_rows(source, layout, "train"))
    if not isinstance(source, str) or extension(Path(source)) not in (".csv", ".tsv"):
        return rows
    lines = (line.strip().replace('"', "") for line in read_lines(Path(source), layout, one_row_each=False))
    return rows + sum(is_total(re.split(r"\s*[,;\t|]\s*", line), "") for line in lines)


def _is_plain(problem: Problem) -> bool:
    """Whether every release reads its row alike: it has text for a prompt, and one gold that is no list or record."""
    messages = [] if isinstance(problem.prompt, str) else problem.prompt
    if any(message.keys() != {"role", "content"} or not isinstance(message["content"], str) for message in messages):
        return False
    if problem.alternatives or any(map(_READ_ANEW.search, problem.columns)):
        return False
    return not any(_LIST_OR_RECORD.match(str(cell)) for cell in _cells(problem.columns))


def _cells(row: Mapping[str, Any]) -> Iterator[Any]:
    """Those that a prompt or a gold may come from, with verl's gold out of its record."""
    for name, cell in row.items():
        if name == "reward_model" and isinstance(cell, Mapping):
            yield from cell.values()
        elif name != "extra_info":
            yield cell


def _out_of_place(run: Path, problems: Sequence[Problem]) -> set[str]:
    """What the run's sample answers were asked, where the problem of that number asks something else."""
    asked = {(row.get("problem", -1), _last_words(row["prompt"])) for row in Journal(run / "samples.jsonl", is_sample)}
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
