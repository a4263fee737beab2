"""The training loop. A step is: draw, grow, score, credit, replay, learn, remember."""

import time

from rollwise.algorithms.batch import Batch
from rollwise.algorithms.checks import checked_metrics
from rollwise.algorithms.method import Method
from rollwise.training.metrics import RESERVED
from rollwise.training.recorder import Recorder
from rollwise.training.state import State
from rollwise.training.watch import Watch


def run_steps(state: State, recorder: Recorder, watch: Watch) -> None:
    evaluations = recorder.evaluations
    saver = recorder.saver
    with saver.saving_on_failure():
        while True:
            if evaluations.is_due():
                evaluations.evaluate()
            if recorder.is_over:
                return recorder.finish()
            if saver.checkpoint_is_due():
                saver.checkpoint()
            if not recorder.is_over:  # a callback may have ended the run on hearing of the checkpoint
                with recorder.step():  # this undoes a step that fails, through `State.attempt`
                    watch.before_step()
                    metrics = take_step(state.method, state)
                    recorder.log_step(metrics | watch.after_step(metrics["step_time"]))  # it may undo steps of review


def take_step(method: Method, state: State) -> dict[str, float]:
    """Until the weights change, a failure or Ctrl-C undoes the step. From then on, a signal waits for its end."""
    began = time.perf_counter()
    generated = state.ledger["tokens/generated"]

    with state.ledger.timed("credit"):  # the method's own time: sampling, scoring and learning stop this clock
        batch = roll_out(method, state)
        step, lr = state.advance(batch, time.perf_counter() - began)  # counts the step, and follows the schedule
        state.learn(method.updates(batch, step), lr)  # the sampler takes up the new weights when it next starts
        method.remember(batch)
        state.learn(method.extra_updates(step), lr)  # on stored answers alone, as in rehearsal and review
        metrics = checked_metrics(method.metrics(batch), RESERVED)

    seconds = time.perf_counter() - began
    state.progress.seconds += seconds
    pace = {"step_time": seconds, "tokens_per_second": (state.ledger["tokens/generated"] - generated) / seconds}
    given = {"learning_rate": lr} if isinstance(lr, float) else {}  # or else the engine has set it
    return metrics | batch.metrics | state.engine.take_metrics() | given | pace


def roll_out(method: Method, state: State) -> Batch:
    """The groups of answers that a step learns from, each answer with its advantage."""
    batch = method.new_batch()
    # This goes round again only where groups are refused, as DAPO refuses those without signal.
    while problems := method.draw(batch, state.progress.drawn, state.draws_left):
        trees = state.start_trees(problems)  # each is only its prompt
        method.grow(trees, state.sampler, state.judge.score)  # the sampler writes answers, and the judge scores them
        method.credit(batch, trees)
    method.revise(batch)  # the algorithm may change advantages in view of the whole batch
    method.replay(batch)  # stored answers join their groups
    method.filter(batch)  # fresh answers that are not to be trained leave theirs
    method.consult(batch, state.engine.frozen_logprobs)  # a teacher grades the tokens of those that stay
    return batch
