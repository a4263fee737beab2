"""The training loop: draw problems, grow and score their trees, learn from them, and remember."""

import time

from rollwise.algorithms.checks import checked_metrics
from rollwise.learner.optimizer import lr_factor
from rollwise.plugins import exit_as_error
from rollwise.signals import Interrupts
from rollwise.training.callbacks.base import Callbacks
from rollwise.training.job import Job
from rollwise.training.metrics import RESERVED
from rollwise.training.mixture.parts import part_metrics
from rollwise.training.recorder import Recorder
from rollwise.training.state import State


def run_steps(job: Job, state: State, recorder: Recorder, callbacks: Callbacks, interrupts: Interrupts) -> None:
    """Between `hold` and `release` the state is changing, so a signal waits and a failure saves nothing."""
    while True:
        if recorder.evaluation_is_due():
            outcomes = recorder.evaluate()
            interrupts.hold()
            recorder.log_evaluation(outcomes)
        interrupts.hold()
        if recorder.is_over:
            return recorder.finish()
        if recorder.checkpoint_is_due():
            recorder.checkpoint()
        interrupts.release()
        if recorder.is_over:  # a callback has said so on hearing of the checkpoint
            continue

        callbacks.begin_step()
        with state.attempt(committed=lambda: interrupts.held), exit_as_error("The method"):
            recorder.log_step(_step(job, state, interrupts))
        interrupts.release()


def _step(job: Job, state: State, interrupts: Interrupts) -> dict[str, float]:
    algorithm = job.algorithm
    began = time.perf_counter()
    spent = state.spent
    generated = job.ledger["tokens/generated"]

    job.watch.begin_step()
    with job.ledger.timed("credit"):  # the algorithm's own time: sampling, scoring and learning stop this clock
        state.batch = batch = algorithm.roll_out(state.sampler, state.draw, state.judge.score)
        state.progress.step += 1
        spent_after = state.spent_after(time.perf_counter() - began)
        lr = job.config.learning_rate * lr_factor(job.config.optim, state.progress.step, spent, spent_after)
        state.learn(algorithm.updates(batch, state.progress.step), lr, before_change=interrupts.hold)
        interrupts.hold()
        job.watch.check_unchanged()
        job.curriculum.observe(batch.trees)
        algorithm.remember(batch)
        state.learn(algorithm.extra_updates(state.progress.step), lr, before_change=interrupts.hold)
        own_metrics = checked_metrics(algorithm.metrics(batch), RESERVED)

    seconds = time.perf_counter() - began
    state.progress.seconds += seconds
    pace = {"step_time": seconds, "tokens_per_second": (job.ledger["tokens/generated"] - generated) / seconds}
    answers = batch.metrics | part_metrics(batch.trees, job.task.problems)
    return own_metrics | answers | state.engine.learner.take_metrics() | {"learning_rate": lr} | pace
