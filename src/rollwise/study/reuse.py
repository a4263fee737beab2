"""A study reuses the runs in its folder only if they are undamaged and match the runs that it would start."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from rollwise.config.config import FUNCTIONS, Config
from rollwise.errors import RollwiseError
from rollwise.inference.startup import load_policy
from rollwise.migrations import Record
from rollwise.migrations.problems import Reading
from rollwise.models.loading import Pictures
from rollwise.models.memory import choose_device, choose_dtype
from rollwise.models.saving import weights_fingerprint
from rollwise.models.settings import EngineSettings
from rollwise.models.sources import load_config
from rollwise.runs.fingerprints import code_fingerprint
from rollwise.runs.folder import RunFolder
from rollwise.runs.identity import READ_ANEW, differences, same_held_out
from rollwise.settings.keys import dotted
from rollwise.storage.records import read_record, write_json
from rollwise.storage.rows import Row, is_evaluation
from rollwise.study.runner import Run
from rollwise.study.settings import Study
from rollwise.training.job import Job, prepare
from rollwise.training.record import comparable, reading_of, record_of

log = logging.getLogger(__name__)

_MAKER = "made-by.json"
_MAKER_FORMAT = 1


class Reuse:
    """Checks stored runs against the study. It reads each arm's data and each model's weights at most once."""

    def __init__(self, study: Study, *, is_finished: bool) -> None:
        self._derived = {"eval.max_tokens", "eval.protocol"} - dotted(Config, study.base).keys()
        """The study sets these for an arm that trains in its own way, so that all arms are evaluated alike."""
        self._is_finished = is_finished
        self._told: set[str] = set()
        self._expected: dict[str, tuple[Record, Reading, int]] = {}
        self._weights: dict[tuple[str, torch.dtype, Pictures], str] = {}

    def remember(self, job: Job) -> None:
        """Keep a prepared job's record and problems, so that `check` need not load them again."""
        self._expected[_setup(job.config, job.split.taken_out)] = _expectation(job)

    def check(self, runs: Iterable[Run], *, with_model: bool = True) -> None:
        """Refuse any change. A single run may resume with another length or rate, but that would bias a study."""
        for run in runs:
            folder = RunFolder(run.path)
            if not run.is_done and not (run.path / "run.json").exists():
                continue
            try:
                stored = folder.record()
                if run.is_done:
                    _check_metrics(folder)
            except RollwiseError as error:
                raise RollwiseError(f"{error} Move {run.path} away to have it run again.") from error
            if change := self._first_difference(run, stored, with_model):
                raise RollwiseError(
                    f"The study has changed since {run.path} ran: {change}. Undo that, or choose another --out."
                )

    def _first_difference(self, run: Run, stored: dict[str, Any], with_model: bool) -> str | None:
        setup = _setup(run.config, stored["taken_out"])
        if setup not in self._expected:
            with prepare(run.config.model_copy(update={"out": str(run.path)})) as job:
                self._expected[setup] = _expectation(job)
        record, reading, seen = self._expected[setup]
        content = dict(record["content"])
        if with_model:
            content["model"] = self._fingerprint(run.config, record["pictures"])
        now = record | {"config": run.config.plain(), "content": content}
        if not run.is_done and not any(RunFolder(run.path).metrics):  # it has no result yet, so it may be mended
            now["content"] = {key: value for key, value in content.items() if key not in FUNCTIONS}
        then = comparable(stored, now, reading, RunFolder(run.path))
        unshared = {key: now["config"][key] for key in self._derived if now["config"][key] and not then["config"][key]}
        changes = differences(then | {"config": then["config"] | unshared}, now)
        if others := [change for change in changes if change != READ_ANEW]:
            return others[0]
        if unshared:
            self._allow_if_finished(run, "it was evaluated with its arm's own settings, and not as the other arms")
        if then.get("graded_otherwise"):
            self._allow_if_finished(run, "its reward paid for answers that were cut off")
        if run.config.stop.compute and any(map(_predates_merging, RunFolder(run.path).metrics)):
            self._allow_if_finished(run, "its budget of compute paid for each copy of an answer")
        if changes:
            self._allow_if_finished(run, READ_ANEW)
        elif not same_held_out(then, now):
            if not seen:
                return "the held-out problems differ"
            self._allow_if_finished(run, f"it has trained on {seen} of the held-out problems")
        return None

    def _allow_if_finished(self, run: Run, flaw: str) -> None:
        """For what no change to the study can undo."""
        if not self._is_finished:
            raise RollwiseError(f"{run.path} does not compare with new runs: {flaw}. Choose another --out.")
        if flaw not in self._told:
            self._told.add(flaw)
            log.warning("%s is summed up as it ran, although %s. Another --out runs the study anew.", run.path, flaw)

    def _fingerprint(self, config: Config, pictures: Pictures) -> str:
        """The model loads in the precision that a run loads it in, since merging an adapter rounds."""
        shape = load_config(config.model, config.engine.trust_remote_code)
        dtype = choose_dtype(config.engine, choose_device(config.engine), shape) if config.lora.rank else torch.float32
        key = config.model, dtype, pictures
        if key not in self._weights:
            engine = EngineSettings(
                device="cpu",
                dtype="float32" if dtype == torch.float32 else "bfloat16",
                flat=True,
                trust_remote_code=config.engine.trust_remote_code,
            )
            self._weights[key] = weights_fingerprint(load_policy(config.model, engine, pictures=pictures))
        return self._weights[key]


def _expectation(job: Job) -> tuple[Record, Reading, int]:
    """With the number of held-out problems that the run has trained on."""
    return record_of(job), reading_of(job), job.split.seen


def _predates_merging(row: Row) -> bool:
    return not is_evaluation(row) and "tokens/decoded" not in row


def note_maker(model: Path, maker: str) -> None:
    write_json(model / _MAKER, {"format": _MAKER_FORMAT, "make_model": _identity(maker)})


def check_maker(model: Path, maker: str) -> None:
    if (model / _MAKER).exists() and read_record(model / _MAKER, _MAKER_FORMAT).get("make_model") != _identity(maker):
        raise RollwiseError(
            f"The study has changed since {model} was made: make_model is other code. Choose another --out; "
            f"or if it would make the same model, delete {model / _MAKER}."
        )


def _identity(maker: str) -> str:
    return f"{code_fingerprint(maker)}:{maker.rpartition(':')[2]}"


def _setup(config: Config, taken_out: Sequence[int]) -> str:
    """Equal for runs that differ only in seed and learning rate."""
    return str(config.plain() | {"seed": None, "lr": None, "taken_out": list(taken_out)})


def _check_metrics(folder: RunFolder) -> None:
    """A curve with a hole would be interpolated into a wrong result."""
    folder.metrics.check()
    steps = [row["step"] for row in folder.metrics if not is_evaluation(row)]
    evaluated = [row["step"] for row in folder.metrics if is_evaluation(row)]
    saved = [int(path.stem.removeprefix("step-")) for path in folder.evaluations()]
    ends = evaluated[:1] + evaluated[-1:]
    if steps != list(range(1, len(steps) + 1)) or ends != [0, len(steps)] or not steps or set(saved) - set(evaluated):
        raise RollwiseError(
            f"{folder.metrics.path} is damaged: some steps or evaluations are missing. "
            "The reward may have failed on one: see output.txt."
        )
