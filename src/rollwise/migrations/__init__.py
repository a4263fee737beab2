"""The one door for stored runs: whatever format a run was written in, it comes out in today's.

To rename or remove a setting, or to change its default, add a line to one of the tables. Any other change to what a run
stores takes a new `FORMAT`, a step here, and a folder in `tests/stored/`.
"""

import datetime
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rollwise.errors import RollwiseError, check_format
from rollwise.plugins import plain_value
from rollwise.settings import Settings
from rollwise.settings.secrets import without_secrets
from rollwise.storage.records import damage_in, read_json

FORMAT = 2  # of `run.json` and `config.yaml`, and with them of a run's other files

# Settings, under their dotted keys. A key that is listed is never used again, so these two hold for every format.
_RENAMED: dict[str, str] = {}
_REMOVED = {"checkpoint.reread", "imitate.max_gb", "rehearse.max_gb", "review.max_gb", "review.backoff"}
# Under the last format that had them. A run keeps them, so that the command that began it also resumes it.
_FORMER_DEFAULTS: dict[int, dict[str, Any]] = {1: {"dataset.ignore": ["*"], "lr": 1e-6, "optim.schedule": "constant"}}

Record = dict[str, Any]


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
        pinned = former | _unwatched(record["config"]) | _todays_keys(record["pinned"])
    added = {key: value for key, value in (_defaults(settings) | pinned).items() if key not in config}
    return record | {"format": FORMAT, "config": config | added, "pinned": pinned}


def migrate_recipe(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The settings in a run's `config.yaml`, under dotted keys."""
    implied = _BOOSTED_AUTO if version == 1 and _is_boosted_auto(stored) else {}
    return _former_defaults(version) | _unwatched(stored) | implied | _todays_keys(stored)


def is_stored_recipe(keys: Collection[str], version: int) -> bool:
    """People typed `format: 1` too. But only a run lists every setting, and so several that were removed since."""
    return version != 1 or len(_REMOVED.intersection(keys)) > 1


def fate_of(key: str) -> str | None:
    """What has become of a setting that an earlier release had."""
    if key in _RENAMED:
        return f"The setting '{key}' has been renamed to '{_RENAMED[key]}'."
    if key not in _REMOVED:
        return None
    step = "replay.max_gb bounds each buffer." if key.endswith(".max_gb") else "Leave it out."
    return f"The setting '{key}' has been removed. {step}"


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


def _unwatched(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run that had `review.backoff` has kept no problem out of training, and no weights to go back to."""
    return {"review.watch": 0} if "review.backoff" in stored and stored.get("review.enabled") else {}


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
# the record when it is opened, and what it says of the data in `problems.py`, once that has been read again.

_BOOSTED_AUTO = {"adaptive.enabled": False, "review.enabled": False}
_GIVEN_IN_PYTHON = re.compile("<rows given in Python>|:<lambda>|__main__:")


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
