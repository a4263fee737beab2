"""A run's best checkpoint: which evaluation earns that, and what to say where the last model is clearly worse."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean

from rollwise.evaluation.measure import saved_outcomes
from rollwise.evaluation.statistics import Outcomes, paired, shares
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.training.progress import Progress


def note_best(progress: Progress, outcomes: Outcomes) -> None:
    """Answers that were left out count as wrong here, so that no failure of the reward makes a checkpoint the best."""
    proven = fmean(fmean(sample.correct for sample in problem) for problem in outcomes)
    if progress.step and proven > progress.best_accuracy:
        progress.best_step = progress.step
        progress.best_accuracy = proven


def better_models(progress: Progress, folder: RunFolder, units: Sequence[str]) -> Iterator[str]:
    """In words, those of the best checkpoint and the initial model that beat the last beyond noise."""
    if progress.evaluated != progress.step or not (last := _outcomes(folder, progress.step, len(units))):
        return
    command = f"rollwise export {shlex.quote(str(folder.path))} --best --out DIR"
    rivals = {
        progress.best_step: (f"that of step {progress.best_step}", f" Export the best with: {command}"),
        0: ("the one that the run started from", ""),
    }
    for step, (name, advice) in rivals.items():
        if step is None or not (earlier := _outcomes(folder, step, len(units))):
            continue
        if paired(last, earlier, units)["high"] < 0:
            figures = f"{fmean(shares(last)):.1%} against {fmean(shares(earlier)):.1%} held-out accuracy"
            yield f"The last model is clearly worse than {name}: {figures}.{advice}"


def _outcomes(folder: RunFolder, step: int, count: int) -> Outcomes:
    """Empty if that evaluation is not all there."""
    saved = saved_outcomes(Journal(folder.responses(step)))
    return [saved[index] for index in range(count)] if saved.keys() == set(range(count)) else []
