"""What may change when a run is resumed, and what would make it another run."""

import logging
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from rollwise.config import FUNCTIONS, PLACES
from rollwise.errors import RollwiseError

log = logging.getLogger(__name__)

# These may move, since their content is compared instead.
_BY_CONTENT = {"model": "the model's weights", "data": "the problems", "prompt": "the prompts' tokens"}
_UNCOMPARED = ("model", "data", "out", "chat.template")
_FREE = (
    "steps",
    "stop.",
    "checkpoint",
    "log.",
    "engine.",
    "eval.every",
    "dataset.max_row_chars",
    "rewards.timeout",
    "rewards.concurrency",
    "rewards.tolerance",
    "rewards.patience",
    "rewards.worker",
)
_NOTED = ("lr", "optim.", "eval.")


def check_same_run(folder: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both have `config`, and under `content` the fingerprints known so far."""
    changes = {
        key: f"{key} was {then['config'][key]!r} and is now {value!r}"
        for key, value in now["config"].items()
        if key in then["config"]
        and key not in _UNCOMPARED
        and not key.startswith(_FREE)
        and _comparable(key, value) != _comparable(key, then["config"][key])
    }
    split = ("eval.holdout", "eval.seed") if then["config"]["eval.holdout"] or now["config"]["eval.holdout"] else ()
    refused = [change for key, change in changes.items() if key in split or not key.startswith(_NOTED)]
    for name, fingerprint in now["content"].items():
        if fingerprint != then["content"][name] and not refused:
            key = name if name in now["config"] else "model"
            refused.append(f"{_BY_CONTENT[name]} differ ({key} was {then['config'][key]}, is {now['config'][key]})")
    if refused:
        raise RollwiseError(f"Cannot resume {folder}: {'; '.join(refused[:4])}. Undo that, or choose another --out.")
    scheduled = now["config"]["optim.schedule"] != "constant" or now["config"]["optim.warmup"]
    if scheduled and not _agree(then, now, ("steps", "stop.")):
        changes["steps"] = "its length is another, and the learning rate's schedule follows that"
    if changes and "model" in now["content"]:
        log.warning("The run goes on with changes: %s.", "; ".join(changes.values()))


def same_evaluation(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether held-out accuracies from then compare with those from now on."""
    return _agree(then, now, ("eval.data", "eval.split", "eval.seed", "eval.limit", "eval.temp", "eval.max"))


def _agree(then: Mapping[str, Any], now: Mapping[str, Any], prefixes: tuple[str, ...]) -> bool:
    keys = [key for key in then["config"] if key.startswith(prefixes)]
    return all(_comparable(key, then["config"][key]) == _comparable(key, now["config"][key]) for key in keys)


def _comparable(key: str, value: Any) -> Any:
    """A file may move with the run, so only its name counts."""
    if isinstance(value, list):
        return [_comparable(key, item) for item in value]
    return PurePath(value).name if isinstance(value, str) and key in PLACES + FUNCTIONS else value
