"""A finished run's model card: what it shows against its controls, and the recipe that repeats it."""

import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import yaml

from rollwise.algorithms.registry import METHODS
from rollwise.config.config import FUNCTIONS, PLACES, Config
from rollwise.integrations.objects.initial import Initial
from rollwise.runs.controls import HEADLINES, explanation, read_findings, table
from rollwise.runs.folder import RunFolder, held_out_curve
from rollwise.settings.keys import nested
from rollwise.settings.marks import Describes
from rollwise.settings.secrets import MayHoldSecret
from rollwise.storage.files import atomically

_SIGNATURE = b"\n<!-- rollwise "
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def write_card(folder: RunFolder, repo: str) -> None:
    """A card that the user has written or edited stays. The last line of ours tells, since it is a checksum."""
    path = folder.model / "README.md"
    if path.exists():
        card = path.read_bytes()
        if card != _signed(card.rpartition(_SIGNATURE)[0]):
            return
    with atomically(path) as partial:
        partial.write_bytes(_signed(model_card(folder, repo).encode(errors="replace")))


def _signed(card: bytes) -> bytes:
    return b"%b%b%08x -->\n" % (card, _SIGNATURE, zlib.crc32(card))


def model_card(folder: RunFolder, repo: str) -> str:
    record = folder.stored_record()
    config = record["config"]
    config |= {"model": Initial(folder.path).name() or config["model"]}
    packages = ", ".join(f"{name} {version}" for name, version in record["packages"].items())
    paragraphs = [
        f"---\n{_yaml(_metadata(config, record['pictures'] != 'none'))}\n---",
        f"# {repo.rpartition('/')[2]}",
        f"Trained for {folder.model_step():,} steps with rollwise ({packages}).",
        "## Result",
        *_result(folder),
        "## Recipe",
        "For `rollwise train RECIPE.yaml`. All else has the method's defaults, and files go by their names alone.",
        _fenced(_yaml(_recipe(config)), "yaml"),
        *_reservations(folder, record),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _metadata(config: Mapping[str, Any], sees: bool) -> dict[str, Any]:
    sources = [config["data"], *(part["data"] for part in config["mixture"].values())]
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "tags": ["rollwise", *([config["method"]] if config["method"] in METHODS else [])],
        "base_model": config["model"] if _is_on_hub(config["model"]) else None,
        "datasets": list(filter(_is_on_hub, sources)),
    }
    return {key: value for key, value in metadata.items() if value}


def _is_on_hub(name: str | None) -> bool:
    """A run records the paths that exist as absolute ones."""
    return bool(name and _HUB_ID.fullmatch(name))


def _result(folder: RunFolder) -> Iterator[str]:
    step = folder.model_step()
    if findings := read_findings(folder):
        yield f"**{HEADLINES[findings['verdict']]}**"
        yield _fenced("\n".join(table(findings)), "text")
        yield " ".join(explanation(findings))
    elif curve := [point for point in held_out_curve(folder.metrics) if point["step"] <= step]:
        first, last = (f"{point['accuracy']:.1%} at step {point['step']:,}" for point in (curve[0], curve[-1]))
        yield (
            f"Accuracy on {curve[-1]['problems']:,} held-out problems went from {first} to {last}. "
            "No controls were run, so this does not tell learning from a change of format."
        )
    else:
        yield "The run had no held-out problems, so no gain was measured."


def _recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    method = config["method"] if config["method"] in METHODS else "grpo"  # a card runs no code of the user's
    usual = Config.usual(method, config["lr"]) | {"method": None}
    left_out = {*Config.marked(Describes), *Config.marked(MayHoldSecret)}
    shown = {key: value for key, value in config.items() if key not in left_out}
    if method == config["method"]:  # or else its defaults are not known
        shown = {key: value for key, value in shown.items() if value != usual.get(key)}
    given = {key: value for key, value in shown.items() if value or usual.get(key) != "-"}
    return nested(Config, {key: _without_folders(key, value) for key, value in given.items()})


def _without_folders(key: str, value: Any) -> Any:
    if key == "mixture":
        return {name: {own: _without_folders(own, item) for own, item in part.items()} for name, part in value.items()}
    if key not in PLACES + FUNCTIONS:
        return value
    if isinstance(value, dict):
        return {name: _without_folders(key, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(key, item) for item in value]
    return PurePath(value).name if isinstance(value, str) and value.startswith("/") else value


def _reservations(folder: RunFolder, record: Mapping[str, Any]) -> Iterator[str]:
    if Initial(folder.path).name():
        yield "The model or its tokenizer was given in Python, and may have been changed after it was loaded."
    if keys := record["given_in_python"]:
        yield f"The recipe alone does not repeat the run, since these came from Python: {', '.join(keys)}."


def _yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True).rstrip("\n")


def _fenced(text: str, language: str) -> str:
    """With more backticks than any that the text has, so that a user's prompt stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
