"""Checkpoints on disk: folders of safetensors files and one `state.json`, which holds their checksums."""

import json
import logging
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor

from rollwise.errors import RollwiseError, check_format
from rollwise.learner.shards import Like, read_shards, split_like
from rollwise.storage.files import atomically, remove
from rollwise.storage.records import DamagedError

log = logging.getLogger(__name__)

FORMAT = 1

Files = Callable[[Path], Mapping[str, Mapping[str, Tensor]]]  # it may also write shards into the folder


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / "state.json").read_bytes())
            check_format(path, int(stored["format"]), FORMAT)
            found = _checksums(path, stored["state"])
            expected = {"state.json": None, **stored["checksums"]}
            if changed := [name for name, value in expected.items() if found.get(name, "missing") != value]:
                raise ValueError(f"{changed[0]} is missing or has changed")
        except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"The checkpoint {path} is damaged: {error}.") from error
        return cls(path, stored["state"])

    def tensors(self, name: str, like: Like = lambda name: None) -> dict[str, Tensor]:
        """Whole, or split as `like` says, whichever way they were written."""
        if (self.path / name).is_dir():
            return read_shards(self.path / name, like)
        return {k: split_like(v, like(k)) for k, v in load_file(self.path / f"{name}.safetensors").items()}

    def tensors_if_any(self, name: str) -> dict[str, Tensor]:
        """Of a file that only some runs have."""
        return self.tensors(name) if any(self.path.glob(f"{name}*")) else {}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: int | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    def save(self, step: int, state: Mapping[str, Any], files: Files) -> None:
        path = self.path(step)
        if step == self._written:  # only an evaluation can have happened since, so the tensors are the same
            with atomically(path / "state.json") as partial:
                partial.write_text(_document(path, state), "utf-8")
            return
        with atomically(path) as partial:
            partial.mkdir(parents=True)
            for name, tensors in files(partial).items():
                save_file({k: v.detach().contiguous() for k, v in tensors.items()}, partial / f"{name}.safetensors")
            (partial / "state.json").write_text(_document(partial, state), "utf-8")
        self._written = step

    def prune(self, keep: int | None, best: Collection[int]) -> None:
        """Delete all but the latest `keep` and those of the `best` steps. With None, all stay."""
        for path in self._paths()[keep:] if keep else ():
            if _step(path) not in best:
                _delete(path)
        for leftover in self._folder.glob(".step-*"):
            remove(leftover)

    def delete(self, step: int) -> None:
        if self.path(step).exists():
            _delete(self.path(step))

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole; None only if there are none at all."""
        damage = None
        for path in self._paths():
            try:
                return Checkpoint.open(path)
            except DamagedError as error:
                log.warning("%s", error)
                damage = error
        if damage:
            raise RollwiseError(f"No checkpoint in {self._folder} is whole. Start anew in another folder.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Move damaged checkpoints out of the way of the run that goes on from `step`."""
        for path in self._paths():
            if _step(path) > step:
                remove(aside := path.with_name(f"damaged-{path.name}"))
                path.rename(aside)

    def _paths(self) -> list[Path]:
        """Newest first."""
        paths = [path for path in self._folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(paths, key=_step, reverse=True)


def _delete(path: Path) -> None:
    remove(path.rename(path.with_name(f".{path.name}.old")))  # never half a checkpoint by its name


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _document(folder: Path, state: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, "checksums": _checksums(folder, state), "state": state}, indent=1)


def _checksums(folder: Path, state: Mapping[str, Any]) -> dict[str, int]:
    sums = {"state.json": zlib.crc32(json.dumps(state, sort_keys=True).encode())}
    for path in sorted(folder.rglob("*.safetensors")):
        with path.open("rb") as file:
            sums[name := path.relative_to(folder).as_posix()] = 0
            while block := file.read(2**20):
                sums[name] = zlib.crc32(block, sums[name])
    return sums
