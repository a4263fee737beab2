"""All that changes during a run, and its way into a checkpoint and back."""

import dataclasses
import functools
import logging
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollwise.algorithms.batch import Batch, Updates
from rollwise.algorithms.checks import checked_state
from rollwise.data.sets import problem_keys
from rollwise.inference.sampler import Samplers
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.engine import Engine
from rollwise.learner.rate import Rate
from rollwise.migrations.problems import migrate_arrays
from rollwise.models.truncation import Truncation
from rollwise.rewards.scorer import TrainerState
from rollwise.rollout.judge import Judge
from rollwise.runs.folder import record_in
from rollwise.runs.renumbering import new_places, renumbered
from rollwise.signals import Interrupts
from rollwise.training.job import Job
from rollwise.training.progress import Progress, step_rate
from rollwise.training.record import reading_of
from rollwise.tree import Tree, stream

log = logging.getLogger(__name__)


class State:
    """There is no random state to keep: every stream follows from the seed and the progress."""

    def __init__(self, job: Job, engine: Engine, samplers: Samplers) -> None:
        self._job = job
        self.ledger = job.ledger
        self.interrupts = Interrupts()
        self.engine = engine
        self.samplers = samplers
        self.policy = engine.policy
        self.sampler = samplers(Truncation.of(job.config.sampling), job.ledger)
        self.method = job.method
        self.progress = Progress(approved_step=0 if job.aside else None)
        self.judge = self._new_judge()
        self.batch = Batch()
        """What the latest step learned from."""
        self._drawn_in_step: Counter[int] = Counter()
        self._spent_before_step: float | None = None

    @property
    def spent(self) -> float:
        return self._job.budget.spent(self.progress, self.ledger)

    @property
    def has_ended(self) -> bool:
        return self.spent >= 1 or self.progress.stopped

    @property
    def draws_left(self) -> float:
        """Before the run's last epoch ends."""
        return self._job.budget.draws - self.progress.drawn

    @property
    def for_rewards(self) -> TrainerState:
        return TrainerState(self.progress.step, self._max_steps(), self.progress.drawn / self._job.curriculum.size)

    def _max_steps(self) -> int:
        """Under a budget of tokens, compute or time, it is foreseen from the pace of the steps so far."""
        config = self._job.config
        budget = self._job.budget
        step = self.progress.step
        if steps := budget.most_steps(self.method.algorithm.config.problems_per_step):
            return steps
        spent = self.spent if self._spent_before_step is None else self._spent_before_step
        if step and spent:
            return max(math.ceil(step / spent), step)
        tokens = min(budget.tokens, budget.compute)
        return math.ceil(tokens / (config.prompts * config.samples * config.max_tokens)) if tokens < math.inf else 1

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A signal waits until the change is whole. After a failure within it, the state is not saved."""
        self.interrupts.hold()
        yield
        self.interrupts.release()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """One step. If it fails before `learn` has changed anything, it is as if it had never begun."""
        progress = dataclasses.replace(self.progress)
        totals = self.ledger.totals()
        self.judge = self._new_judge()
        self._drawn_in_step.clear()
        self._spent_before_step = self.spent
        self.seed_globals("step")
        try:
            yield
        except BaseException:
            if not self.interrupts.held:
                self.progress = progress
                self.ledger.restore(totals)
            raise
        finally:
            self._spent_before_step = None
        self.interrupts.release()

    def seed_globals(self, purpose: str) -> None:
        """rollwise draws on no global generator, but users' functions may, and should repeat on resume."""
        seed = stream(self._job.config.seed, purpose, self.progress.step) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def start_trees(self, problems: Sequence[int]) -> list[Tree]:
        self.progress.drawn += len(problems)
        if (aside := self._job.aside) and self.progress.approved_step is not None:
            problems = [aside.stand_ins.get(problem, problem) for problem in problems]
        return [self._new_tree(problem) for problem in problems]

    def _new_tree(self, problem: int) -> Tree:
        self._drawn_in_step[problem] += 1
        visit = int(self._job.curriculum.visits[problem]) + self._drawn_in_step[problem]
        key = stream(self._job.config.seed, self.progress.step, problem, visit)
        return self._job.task.new_tree(problem, key, visit)

    def _new_judge(self) -> Judge:
        job = self._job
        return Judge(job.task, job.ledger, lambda: self.for_rewards, job.config.sampling.overlap_scoring)

    def advance(self, batch: Batch, seconds: float) -> tuple[int, Rate]:
        """Count the step that has taken this long to roll out. Returns its number and its learning rate."""
        config = self._job.config
        self.batch = batch
        self.progress.step += 1
        spent = max(self.spent, (self.progress.seconds + seconds) / self._job.budget.seconds)
        return self.progress.step, step_rate(config, batch, self.progress.step, self._spent_before_step or 0, spent)

    def learn(self, updates: Updates, lr: Rate) -> None:
        """It commits the step, at the first change of the weights or else at its end."""
        self.engine.learn([terms for terms in updates if terms], lr, before_change=self.interrupts.hold)
        self.interrupts.hold()

    def end_review(self) -> None:
        """The method's other parts go on as they would after a checkpoint."""
        learned = checked_state(self.method.state_dict())
        self.method = self._job.without_review()
        self._load_method(learned)
        self.progress.review_ended = True
        self.progress.approved_step = None
        self.progress.approved = {}

    def numbers(self) -> dict[str, Any]:
        progress = dataclasses.asdict(self.progress)
        ledger = self.ledger.totals()
        return {"progress": progress, "ledger": ledger, "version": self.policy.version}

    def tensors(self, folder: Path) -> dict[str, Mapping[str, torch.Tensor]]:
        arrays = self._arrays() | {"curriculum/keys": self._keys}
        return {**self.engine.save(folder), "method": {name: torch.from_numpy(array) for name, array in arrays.items()}}

    def restore(self, checkpoint: Checkpoint) -> None:
        job = self._job
        self.progress = Progress(**checkpoint.state["progress"])
        self.engine.restore(checkpoint)
        job.ledger.restore(checkpoint.state["ledger"])
        if self.progress.review_ended:
            self.method = job.without_review()
        stored = self._stored_arrays(checkpoint)
        job.curriculum.load_state_dict(stored)
        self._load_method({name: array for name, array in stored.items() if name not in job.curriculum.state_dict()})

    def _load_method(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.method.load_state_dict({name: each if each.ndim else each.item() for name, each in arrays.items()})

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return checked_state(self.method.state_dict()) | self._job.curriculum.state_dict()

    @functools.cached_property
    def _keys(self) -> NDArray[np.int64]:
        return problem_keys(self._job.task.problems)

    def _stored_arrays(self, checkpoint: Checkpoint) -> dict[str, NDArray[Any]]:
        """Under the numbers that the problems have now."""
        job = self._job
        stored = {name: tensor.numpy() for name, tensor in checkpoint.tensors("method").items()}
        drawn = functools.partial(job.curriculum.upcoming, 0, self.progress.drawn)
        run = checkpoint.path.parents[1]
        stored = migrate_arrays(stored, record_in(checkpoint), reading_of(job), self._keys, run, drawn)
        keys = stored.pop("curriculum/keys", self._keys)
        if np.array_equal(keys, self._keys):
            return stored
        places = new_places(keys, self._keys)
        if forgotten := len(keys) - len(places):
            log.warning("The stored answers and history of %d of %d problems no longer apply.", forgotten, len(keys))
        return renumbered(stored, self._arrays(), places, (len(keys), len(self._keys)))
