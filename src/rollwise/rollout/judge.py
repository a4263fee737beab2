"""Scoring the answers of growing trees: all in one batch, or each group while the others are still sampled."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from rollwise.ledger import Ledger
from rollwise.rewards.base import TrainerState
from rollwise.rollout.growth import batched
from rollwise.rollout.task import Task
from rollwise.tree import Finish, Segment, Tree

Answer = tuple[Tree, Segment]
ScoreLeaves = Callable[[Tree, Sequence[Segment]], Awaitable[None]]  # gives leaves their `reward`, `correct` and `parts`


class Judge:
    """For one step. A tree goes on only once all sampling is idle, so overlapping never changes what is sampled."""

    def __init__(self, task: Task, ledger: Ledger, trainer_state: Callable[[], TrainerState], overlap: bool) -> None:
        self._task = task
        self._ledger = ledger
        self._trainer_state = trainer_state
        self._overlap = overlap
        self._latest: Future[None] | None = None
        self.judged: list[Answer] = []
        """In the order in which the rewards saw them."""

    async def score(self, tree: Tree, leaves: Sequence[Segment]) -> None:
        if environment := self._task.environment:
            environment.calls.check(self._trainer_state().global_step)
        answers = [(tree, leaf) for leaf in leaves]
        if self._overlap:
            await batched(self._wait, [self._start(answers)])
        else:
            await batched(self._score_now, answers)
        self._lower_failed_and_cut_off(tree)

    def _lower_failed_and_cut_off(self, tree: Tree) -> None:
        """A failed or cut-off answer must not beat a wrong one that was scored in another round, as under `auto`."""
        rewards = {leaf: leaf.reward for leaf in tree.segments() if leaf.reward is not None}
        lowest = min(rewards.values(), default=0.0)
        if lowest >= 0:
            return
        zeroes = self._task.scorer.zeroes_cut_off(self._task.problems[tree.problem])
        for leaf in rewards:
            if (leaf.failure and not leaf.correct) or (zeroes and leaf.finish is Finish.LENGTH):
                leaf.reward = lowest

    def _score_now(self, answers: list[Answer]) -> list[Answer]:
        with self._ledger.timed("score"):
            self._task.score(answers, self._trainer_state())
        self._count(answers)
        return answers

    def _start(self, answers: list[Answer]) -> Future[None]:
        """Groups are scored one after the other, and a failure ends those that wait."""
        earlier = self._latest
        trainer_state = self._trainer_state()

        def score_in_turn() -> None:
            if earlier:
                earlier.result()
            self._task.score(answers, trainer_state)

        self._count(answers)
        self._latest = _in_daemon_thread(score_in_turn)
        return self._latest

    def _wait(self, started: list[Future[None]]) -> list[None]:
        with self._ledger.timed("score"):
            return [future.result() for future in started]

    def _count(self, answers: list[Answer]) -> None:
        if self._task.scorer.has_rewards:
            self._ledger.add("calls/verifier", len(answers))
        self.judged += answers


def _in_daemon_thread(call: Callable[[], None]) -> Future[None]:
    """Unlike a call in a thread pool, one that hangs does not keep the program from exiting."""
    future: Future[None] = Future()

    def work() -> None:
        try:
            call()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
