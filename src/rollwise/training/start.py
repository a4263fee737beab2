"""Starting a run in its folder or taking it up again, with the engine and the sampler that it asks for."""

import functools
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rollwise.backends.choice import keep_kernels
from rollwise.distributed.async_engine import AsyncEngine
from rollwise.distributed.driver import Driver
from rollwise.distributed.process_group import ProcessGroup
from rollwise.inference.sampler import Samplers
from rollwise.inference.vllm.server_pool import ServerPool, connected
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.engine import Engine, LocalEngine
from rollwise.learner.settings import WorkerSettings
from rollwise.ledger import Ledger
from rollwise.migrations import Record
from rollwise.models.memory import Machine
from rollwise.models.saving import weights_fingerprint
from rollwise.rollout.demonstrations import SupervisedTask
from rollwise.rollout.task import Task
from rollwise.runs.display import Display
from rollwise.runs.folder import RunFolder, record_in
from rollwise.runs.identity import check_same_run, same_evaluation, stop_holds
from rollwise.runs.report.page import check_page
from rollwise.storage.files import locked
from rollwise.training.estimate import estimate_memory
from rollwise.training.job import Job
from rollwise.training.record import comparable, reading_of, record_of
from rollwise.training.state import State
from rollwise.tree import Author
from rollwise.version import VERSION

log = logging.getLogger(__name__)


@contextmanager
def start_or_resume(
    job: Job, folder: RunFolder, process_group: ProcessGroup | None, display: Display
) -> Iterator[tuple[State, Record, Checkpoint | None]]:
    """Start the run in its folder, or bring both back to the latest checkpoint."""
    with locked(folder.path), ExitStack() as stack:
        record = record_of(job)
        earlier, checkpoint = find_earlier(job, folder, record)
        for line in job.summary():
            display.say(line)
        if keys := record["given_in_python"]:
            display.say(f"config.yaml alone cannot repeat this run, since these came from Python: {', '.join(keys)}.")

        state = stack.enter_context(started(job, process_group, folder.path))
        record["content"]["model"] = weights_fingerprint(state.policy)
        record["id"] = uuid.uuid4().hex[:12]
        record["packages"] = {"rollwise": VERSION} | {name: version(name) for name in ("torch", "transformers")}
        if earlier:
            check_same_run(str(folder.path), earlier, record)
            keep_kernels(state.policy, earlier.get("kernels"))
            record |= {"id": earlier["id"], "pinned": earlier["pinned"] | record["pinned"]}
        record["kernels"] = state.policy.backend.name
        if checkpoint:
            state.restore(checkpoint)
            folder.checkpoints.set_aside_after(state.progress.step)
            is_latest = folder.last_step() <= state.progress.step
            was_stopped = state.progress.stopped or (state.spent < 1 and is_latest and folder.model.exists())
            state.progress.stopped = was_stopped and stop_holds(record_in(checkpoint)["config"], record["config"])
            is_at_its_end = state.has_ended and is_latest
            if not is_at_its_end and (aside := folder.set_model_aside()):
                display.say(f"The model that the run ended with before is now {aside}.")
            display.say(f"Resuming from step {state.progress.step}.")
        elif earlier:
            log.warning("%s has no checkpoint, so the run starts again from its first step.", folder.path)
        folder.return_to(checkpoint)
        if earlier and checkpoint:
            _start_new_curve_if_changed(job, state, folder, checkpoint, earlier, record)
        folder.describe(record)
        yield state, record, checkpoint


def find_earlier(job: Job, folder: RunFolder, record: Record) -> tuple[Record | None, Checkpoint | None]:
    """The record and the checkpoint of the run that is in the folder. It is an error if that is another run."""
    stored, checkpoint = folder.find(job.config.resume)
    if stored is None:
        return None, None
    check_page(folder.path)
    earlier = comparable(stored, record, reading_of(job), folder, checkpoint)
    check_same_run(str(folder.path), earlier, record)
    return earlier, checkpoint


@contextmanager
def started(job: Job, process_group: ProcessGroup | None, run: Path) -> Iterator[State]:
    config = job.config
    if config.engine.shard and not process_group:
        log.warning("engine.shard will have no effect, since there is one process. torchrun starts several.")
    with ExitStack() as stack:
        vllm = config.vllm
        if vllm.used:
            needs = _beside_server(job, process_group.size if process_group else 1) if vllm.command else 0
            connection = stack.enter_context(connected(vllm, config.model, config.engine, config.lora.rank, run, needs))
        ledger = Ledger() if vllm.ahead else job.ledger
        taught = _taught_tokens(job.task)
        if process_group:
            engine: Engine = Driver(process_group, job.pictures, ledger, taught, config.max_tokens)
        else:
            engine = LocalEngine(WorkerSettings.part_of(config), config.objective, job.pictures, ledger, taught)
        if config.distill.enabled and config.distill.teacher:  # it loads now, so that a fault in it costs no step
            engine.frozen_logprobs(config.distill.teacher, [])
        async_engine = AsyncEngine(engine, job.ledger) if vllm.ahead else None
        samplers: Samplers = engine.sampler
        if vllm.used:
            save = functools.partial(engine.save_model, template=job.template, serving=True)
            samplers = ServerPool(connection, engine.policy, save, engine.text_logits, async_engine).sampler
        yield State(job, async_engine or engine, samplers)


def _taught_tokens(task: Task) -> set[int]:
    """The control tokens in supervised turns. Reinforcement learning trains only what the model writes already."""
    if not isinstance(task, SupervisedTask):
        return set()
    controls = set(task.tokenizer.added_tokens_decoder)
    turns = (piece for row in task.demonstrations for piece in row.pieces if piece.author is Author.POLICY)
    return {token for turn in turns for token in controls.intersection(turn.tokens.tolist())}


def _beside_server(job: Job, ranks: int) -> float:
    machine = Machine.here(job.config.engine, job.model_config)
    return estimate_memory(job, machine, ranks).beside_server(job.config.vllm.sleep)


def _start_new_curve_if_changed(
    job: Job,
    state: State,
    folder: RunFolder,
    checkpoint: Checkpoint,
    earlier: Mapping[str, Any],
    record: Mapping[str, Any],
) -> None:
    """A resumed run that is evaluated in another way starts a new curve, with a new best checkpoint and a new watch."""
    progress = state.progress
    if job.held_out is None and progress.approved_step is None:
        return
    same_curve = same_evaluation(earlier, record)
    # The checkpoint's own record is older if the run was killed soon after such a change.
    saved = comparable(record_in(checkpoint), record, reading_of(job), folder, checkpoint)
    if not same_curve or not same_evaluation(saved, record):
        if progress.best_step:
            progress.former_bests.append(progress.best_step)
        progress.best_step = None
        progress.best_accuracy = -1
        if progress.approved_step is not None:
            progress.approved_step = progress.step
            progress.approved = {}
        if state.has_ended:
            progress.evaluated = None
    if job.held_out and not same_curve and (aside := folder.set_evaluations_aside()):
        log.warning("The held-out problems or their sampling changed, so a new curve starts. The old is in %s.", aside)
