"""Bringing up the engine and the sampler that a run's settings and its launcher ask for."""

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
        servers = stack.enter_context(connected(config, run)) if config.vllm.used else None
        ledger = Ledger() if config.vllm.ahead else job.ledger
        engine = Leader(crew, job.pictures, ledger) if crew else Engine(config, job.pictures, ledger)
        engine = Ahead(engine, job.ledger) if config.vllm.ahead else engine
        yield State(job, engine, Fleet(config, *servers, engine).sampler if servers else engine.sampler)
