"""Bringing up the engine and the sampler that a run's settings and its launcher ask for."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollwise.engine.crew import Crew
from rollwise.engine.leader import Leader
from rollwise.engine.local import Engine
from rollwise.ledger import Ledger
from rollwise.serving.ahead import Ahead
from rollwise.serving.fleet import Fleet, connected
from rollwise.training.job import Job
from rollwise.training.state import State

log = logging.getLogger(__name__)


@contextmanager
def started(job: Job, crew: Crew | None, run: Path) -> Iterator[State]:
    config = job.config
    if config.engine.shard and not crew:
        log.warning("engine.shard will have no effect, since there is one process. torchrun starts several.")
    with ExitStack() as stack:
        vllm = config.vllm
        if vllm.used:
            connection = stack.enter_context(connected(vllm, config.model, config.engine, config.lora.rank, run))
        ledger = Ledger() if vllm.ahead else job.ledger
        engine = Leader(crew, job.pictures, ledger) if crew else Engine(config, job.pictures, ledger)
        ahead = Ahead(engine, job.ledger) if vllm.ahead else None
        save = functools.partial(engine.save_model, template=job.template, serving=True)
        samplers = Fleet(connection, engine.policy, save, ahead).sampler if vllm.used else engine.sampler
        yield State(job, ahead or engine, samplers)
