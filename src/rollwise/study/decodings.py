"""Greedy accuracy and pass@k of a study's models. A run's curve has one of them, and the other is measured here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pydantic

from rollwise.config.config import Config
from rollwise.errors import blamed
from rollwise.evaluation.measure import Decoding, report
from rollwise.rewards.scorer import TrainerState
from rollwise.runs.folder import RunFolder
from rollwise.storage.records import read_record, write_json
from rollwise.study.runner import Run
from rollwise.training.evaluations import stored_evaluator
from rollwise.training.job import Job, prepare

FORMAT = 1
_FILE = "decodings.json"
_USUAL_K = 8


class _Stored(pydantic.BaseModel):
    start: dict[str, float] = {}
    final: dict[str, float] = {}


@dataclass(frozen=True)
class Decodings:
    """Which figures a run's own evaluations have. Their keys are `greedy` and `pass_at_k`."""

    k: int
    in_curve: dict[str, str]
    """The column of each figure that the curve has."""

    @classmethod
    def of(cls, config: Config) -> "Decodings":
        k = config.eval.samples
        if k > 1:
            return cls(k, {"pass_at_k": f"pass@{k}"})
        return cls(_USUAL_K, {} if config.eval.temperature else {"greedy": "accuracy"})

    def lacking(self, job: Job) -> dict[str, Decoding]:
        """Samples are drawn at a temperature of 1, unless the study has its own."""
        decodings = {
            "greedy": job.decoding.greedy,
            "pass_at_k": replace(job.decoding, samples=self.k, temperature=job.decoding.temperature or 1),
        }
        return {name: decoding for name, decoding in decodings.items() if name not in self.in_curve}


def stored_decodings(run: Run) -> dict[str, dict[str, float]]:
    """The figures that were measured for its `final` model, and perhaps for that at its `start`."""
    path = run.path / _FILE
    record = read_record(path, FORMAT, _Stored) if path.exists() else {}
    return {moment: record[moment] for moment in ("start", "final") if moment in record}


def measure_decodings(runs: Sequence[Run], *, with_start: bool) -> None:
    """For the finished runs of one arm. The start is the same for all, and is kept with the first."""
    wanted = [(runs[0], "start")] if with_start else []
    wanted += [(run, "final") for run in runs]
    if not (missing := [(run, moment) for run, moment in wanted if moment not in stored_decodings(run)]):
        return
    with prepare(runs[0].config.model_copy(update={"out": str(runs[0].path)})) as job:
        for run, moment in missing:
            record = {"format": FORMAT, **stored_decodings(run), moment: _measure(job, RunFolder(run.path), moment)}
            write_json(run.path / _FILE, record)


def _measure(job: Job, folder: RunFolder, moment: str) -> dict[str, float]:
    task = job.held_out
    assert task is not None
    is_start = moment == "start"
    steps = folder.model_step()
    state = TrainerState(0 if is_start else steps, steps)
    figures = {}
    with blamed(str(folder.path)), stored_evaluator(job, folder, trained=not is_start) as evaluator:
        for name, decoding in Decodings.of(job.config).lacking(job).items():
            summary = report(task, evaluator.evaluate(task, decoding, state=state))
            figures[name] = summary["accuracy" if name == "greedy" else f"pass@{decoding.samples}"]
    return figures
