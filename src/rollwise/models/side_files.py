"""The files beside a model's weights: its tokenizer, processors, templates, code and licence."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

# They are listed, since a folder may also hold stale weights in other formats, and a user's private files.
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v[0-9]", "tekken.json"),
    *("*.tiktoken", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_OTHERS = ("*processor_config.json", "chat_template.*", "SYSTEM_PROMPT.txt", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_TEMPLATE = "chat_template.jinja"
_MAY_HOLD_TEMPLATE = ("tokenizer_config.json", "processor_config.json", "chat_template.json")


def folder_of(name: str) -> Path:
    """Of a model that has been loaded. For a Hub name it lies in the cache."""
    return Path(cached_file(name, "config.json", local_files_only=True)).parent


def read_side_files(name: str, folder: Path, adapters: Sequence[str] = ()) -> dict[str, bytes]:
    """Those of the model in `folder`, and over them those of the adapters that lie on it."""
    patterns = [*_TOKENIZER, *_OTHERS]
    if not Path(name).is_dir():  # loading fetches only what it reads
        with suppress(OSError):  # offline, the model is what the cache has of it
            snapshot_download(name, revision=folder.name, allow_patterns=[*patterns, "*.py"], ignore_patterns="*/*")
    files = _read(folder, [*patterns, *_own_code(folder)])
    for adapter in adapters:
        own = _read(Path(adapter), [*_TOKENIZER, *_OTHERS])
        files = (without_tokenizer(files, _TEMPLATE in own) if "tokenizer_config.json" in own else files) | own
    return files


def without_tokenizer(files: Mapping[str, bytes], has_template: bool = False) -> dict[str, bytes]:
    """Those that another tokenizer does not replace. With a template, it replaces the processor's too."""
    replaced = [*_TOKENIZER, "chat_template.*" if has_template else _TEMPLATE]
    return {name: content for name, content in files.items() if not _matches(name, replaced)}


def write_side_files(files: Mapping[str, bytes], folder: Path, tokenizer: Any, template: str | None) -> None:
    """They stay as they were, so that older libraries read them too, unless `template` is not the tokenizer's."""
    own = tokenizer.chat_template
    is_own = template in (own.values() if isinstance(own, dict) else [own])
    tokenizer.chat_template = own if is_own else template
    try:
        tokenizer.save_pretrained(folder)  # any files of its own that are not listed, and the template
    finally:
        tokenizer.chat_template = own
    for name, content in files.items():
        if is_own:
            (folder / name).write_bytes(content)
        elif name != _TEMPLATE:
            (folder / name).write_bytes(_with_template(content, template) if name in _MAY_HOLD_TEMPLATE else content)


def _own_code(folder: Path) -> list[str]:
    """The files of the classes that its configurations name, and those that they import."""
    configs = _read(folder, ["config.json", "tokenizer_config.json", "*processor_config.json"]).values()
    classes = json.dumps([json.loads(content).get("auto_map") for content in configs])
    named = [path for module in re.findall(r'(\w+)\.\w+"', classes) if (path := folder / f"{module}.py").is_file()]
    return [Path(file).name for path in named for file in (path, *get_relative_import_files(path))]


def _with_template(content: bytes, template: str | None) -> bytes:
    document = json.loads(content)
    if "chat_template" not in document:
        return content
    return json.dumps(document | {"chat_template": template}, indent=2).encode()


def _read(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if _matches(path.name, patterns) and path.is_file()
    }


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
