"""The watch on review: it must raise greedy accuracy on problems that are kept aside from training, and keep it there.

Training problems cannot tell learning from memorising, and held-out ones must not steer the run that they report on.
"""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace

from rollwise.data.sets import fingerprint
from rollwise.evaluation.measure import Decoding, measure
from rollwise.learner.checkpoints import Checkpoint
from rollwise.storage.records import DamagedError
from rollwise.training.open_run import OpenRun
from rollwise.training.saver import save_model_once

log = logging.getLogger(__name__)

# The first check waits for both, so that a gain has had time to show.
_FIRST_STEPS = 16
_FIRST_SHARE = 1 / 8
# In standard errors. Review must prove a gain once. From then on it takes a loss beyond noise to end it, since the
# approved step tends to be one that was lucky on these problems.
_PROOF = 2
_NOISE = 1


class Watch:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._state = run.state
        self._seconds = 0.0
        """Spent in the current step."""

    def before_step(self) -> None:
        self._seconds = 0
        progress = self._state.progress
        if progress.approved_step == progress.step and not progress.approved:
            progress.approved = self._verdicts()

    def after_step(self, step_time: float) -> dict[str, float]:
        """Its metrics, which include its own time in the step's."""
        metrics = self._check() if self._is_due() else {}
        self._state.progress.seconds += self._seconds
        return metrics | {"step_time": step_time + self._seconds}

    def _is_due(self) -> bool:
        state = self._state
        progress = state.progress
        if progress.approved_step is None:
            return False
        if approved := progress.approved_step:
            is_time = (progress.step - approved) % max(approved, _FIRST_STEPS) == 0
        else:
            is_time = progress.step >= _FIRST_STEPS
        return (is_time and state.spent >= _FIRST_SHARE) or state.has_ended

    def _check(self) -> dict[str, float]:
        state = self._state
        progress = state.progress
        assert progress.approved_step is not None
        verdicts = self._verdicts()
        gained, lost = changes(progress.approved, verdicts)
        gain = gained - lost
        error = math.sqrt(gained + lost)
        # The less of the run is left to make up for an undoing, the less proof is asked.
        needed = 0 if progress.approved_step else _PROOF * max(1 - state.spent, 0) * error
        has_failed = not progress.approved_step or gain < -_NOISE * error
        if state.has_ended and gain >= 0:
            pass  # so that a run which is resumed for more steps goes on as if it had never ended
        elif gain > needed:
            progress.approved_step = progress.step
            progress.approved = verdicts
        elif has_failed or state.has_ended:
            since = progress.approved_step
            is_undone = gain < needed and self._undo(since)
            if has_failed:
                state.end_review()
            log.warning(
                "Review has not shown a gain since step %d: of %d problems kept aside, %d were gained and %d lost. %s",
                *(since, len(verdicts), gained, lost),
                _outcome(since if is_undone else None, has_ended=state.has_ended),
            )
        return {"watch/right": sum(verdicts.values()), "watch/gained": gained, "watch/lost": lost}

    def _verdicts(self) -> dict[str, bool]:
        """Whether each problem's greedy answer is correct, under its fingerprint. Unjudged ones are left out."""
        state = self._state
        job = self._run.job
        assert job.aside is not None
        task = job.aside.task
        began = time.perf_counter()
        state.engine.settle()
        greedy = Decoding(samples=1, temperature=0, top_p=1, max_tokens=job.config.max_tokens, seed=0)
        with state.ledger.timed("watch"):
            outcomes = measure(state.samplers, task, greedy, state=state.for_rewards, ledger=state.ledger)
        state.ledger.add("tokens/discarded", sum(samples[0].length for samples in outcomes))
        task.scorer.take_metrics()  # or they would go into the next evaluation's
        self._seconds += time.perf_counter() - began
        answers = zip(task.problems, (samples[0] for samples in outcomes), strict=True)
        return {fingerprint([problem]): answer.correct for problem, answer in answers if not answer.left_out}

    def _undo(self, step: int) -> bool:
        """Whether the weights and the optimiser are those of that step again."""
        try:
            checkpoint = Checkpoint.open(self._run.folder.checkpoints.path(step))
        except DamagedError as error:
            log.warning("%s So the steps since then cannot be undone.", error)
            return False
        kept = self._run.folder.path / f"model-undone-at-{self._state.progress.step}"
        save_model_once(self._run, kept, self._state.progress.step)
        self._run.display.say(f"The weights that are undone stay in {kept}.")
        # Samplers and stored answers know weights by their version, so none may come twice.
        version = self._state.policy.version + 1
        self._state.engine.restore(replace(checkpoint, state=checkpoint.state | {"version": version}))
        return True


def changes(before: Mapping[str, bool], after: Mapping[str, bool]) -> tuple[int, int]:
    """How many problems have become right, and how many wrong."""
    both = before.keys() & after.keys()
    return sum(after[key] > before[key] for key in both), sum(after[key] < before[key] for key in both)


def _outcome(undone_to: int | None, *, has_ended: bool) -> str:
    weights = "The weights stay." if undone_to is None else f"The weights go back to those of step {undone_to}."
    return weights if has_ended else f"{weights} The run goes on without review and adaptive groups, on all problems."
