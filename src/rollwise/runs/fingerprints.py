"""Hashes of what settings name by its place: data, the tokenizer, the code of functions and helper models."""

import ast
import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollwise.config.config import FUNCTIONS, Config
from rollwise.data.generated import is_generated
from rollwise.data.gym import is_gym
from rollwise.data.load import source_rows
from rollwise.data.problem import Problem
from rollwise.data.sets import fingerprint
from rollwise.data.settings import DataSettings
from rollwise.models.sources import lineage

_MODEL_FILES = (".safetensors", ".bin", ".json", ".txt", ".model", ".jinja")
_BLOCK = 2**12
_BLOCKS = 2**10


def source_fingerprint(config: Config, problems: Sequence[Problem]) -> str:
    """Of the training data as the user keeps it, so that it stays when a release reads that data in another way."""
    digest = hashlib.sha256()
    for source, layout in sources(config).values():
        if isinstance(source, str) and Path(source).is_file():
            with Path(source).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        elif is_generated(source) or is_gym(source):
            digest.update(source.encode())
        else:
            for _, row in source_rows(source, layout, "train"):
                digest.update(fingerprint([Problem("", columns=row)]).encode())
    # Rows only name their pictures and databases. A database's header counts the changes to it.
    pictures = {picture.digest for problem in problems for picture in problem.pictures}
    digest.update("".join(sorted(pictures)).encode())
    for database in sorted({problem.database for problem in problems if problem.database}):
        with database.open("rb") as file:
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]


def sources(config: Config) -> dict[str, tuple[Any, DataSettings]]:
    """Each part of the training data with its layout."""
    return {name: (part.data, part.dataset) for name, part in config.parts.items()}


def tokenizer_fingerprint(tokenizer: Any, template: str | None) -> str:
    """Of its vocabulary, the tokens that it adds to a text, and the chat template."""
    traits = [tokenizer.get_vocab(), tokenizer.encode("A text, 12."), template]
    return hashlib.sha256(json.dumps(traits, sort_keys=True).encode()).hexdigest()[:16]


def named_fingerprints(config: Config) -> dict[str, str]:
    """By the key of the setting. A built-in has none, and neither has a function that was given in Python."""
    values = config.values() | {"reward": config.all_rewards}
    found = {}
    for key in FUNCTIONS:
        specs = values[key] if isinstance(values[key], list) else [values[key]]
        if own := [code_fingerprint(spec) for spec in specs if isinstance(spec, str) and _source(spec)]:
            found[key] = " ".join(own)
    if config.lora.start:
        found["lora.start"] = _model_fingerprint(config.lora.start)
    if config.distill.enabled and config.distill.teacher:
        found["distill.teacher"] = " ".join(map(_model_fingerprint, lineage(config.distill.teacher)))
    graph = config.graph
    if graph.enabled and graph.state in ("path", "summary"):
        found["graph.embedder"] = _model_fingerprint(graph.embedder)
    if graph.enabled and graph.state == "summary" and graph.summariser:
        found["graph.summariser"] = _model_fingerprint(graph.summariser)
    return found


def code_fingerprint(spec: str) -> str:
    """Of a function's file and the neighbours that it imports, whatever their comments and layout."""
    digest = hashlib.sha256()
    files = list(filter(None, [_source(spec)]))
    for file in files:  # it grows
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):  # importing it says what is wrong
            continue
        digest.update(ast.unparse(tree).encode(errors="replace"))
        files += [path for path in _neighbours(file, tree) if path not in files]
    return digest.hexdigest()[:16]


def _source(spec: str) -> Path | None:
    source = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source)
    file = getattr(sys.modules.get(source), "__file__", None)
    return Path(file) if file else None


def _neighbours(file: Path, tree: ast.AST) -> list[Path]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            names |= {module, *(".".join(filter(None, [module, alias.name])) for alias in node.names)}
    paths = (file.parent / f"{name.replace('.', '/')}.py" for name in sorted(filter(None, names)))
    return [path for path in paths if path.is_file()]


def _model_fingerprint(name: str) -> str:
    """Of blocks from all over a folder's files. A model on the Hub goes by its whole name."""
    if not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for path in Path(name).rglob("*") if path.suffix in _MODEL_FILES and path.is_file()):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]
