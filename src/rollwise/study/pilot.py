"""A budget of steps, in tokens. Methods generate unequally in a step, so one run measures the budget for all."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

from rollwise.ledger import generated
from rollwise.runs.folder import RunFolder, training_rows
from rollwise.study.runner import Run
from rollwise.study.settings import BudgetSettings, Study


@dataclass(frozen=True)
class Pilot:
    folder: RunFolder
    runs: list[Run]
    """The study's own, or none where it was made from a finished run."""

    @classmethod
    def of(cls, study: Study, out: Path, origin: Path | None) -> Self:
        if origin and RunFolder(origin).model.exists():
            return cls(RunFolder(origin), [])
        run = Run(study.config(study.baseline, study.search_seeds[0], None, searching=study.halves), out / "pilot")
        return cls(RunFolder(run.path), [run])

    @property
    def is_done(self) -> bool:
        return self.folder.model.exists()

    @property
    def answer_length(self) -> float:
        return fmean(row["completions/mean_length"] for row in training_rows(self.folder.metrics.read()))

    def in_tokens(self, study: Study) -> Study:
        last = training_rows(self.folder.metrics.read())[-1]
        return study.model_copy(update={"budget": BudgetSettings(tokens=int(generated(last)))})
