"""All of a run's servers, kept on the policy's latest weights."""

import operator
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from rollwise.backends.base import Policy
from rollwise.errors import RollwiseError
from rollwise.inference.sampler import Sampler
from rollwise.inference.vllm.check import Check
from rollwise.inference.vllm.connections import within_file_limit
from rollwise.inference.vllm.nccl import Broadcast, check_nccl
from rollwise.inference.vllm.placement import Gpus, Placement, place
from rollwise.inference.vllm.process import ServerProcess
from rollwise.inference.vllm.sampler import VllmSampler
from rollwise.inference.vllm.server import Server, Weights
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.ledger import Ledger
from rollwise.models.loading import outline
from rollwise.models.memory import choose_device, choose_dtype
from rollwise.models.settings import EngineSettings
from rollwise.models.sources import load_config
from rollwise.models.truncation import Truncation
from rollwise.storage.files import remove


class BackgroundLearner(Protocol):
    """In an asynchronous rollout, what learns while the servers sample."""

    @property
    def busy(self) -> bool: ...

    def resume(self) -> None: ...


@dataclass(frozen=True)
class Connection:
    settings: VllmSettings
    servers: list[Server]
    folder: Path
    """Where weights are handed over."""


@contextmanager
def connected(
    settings: VllmSettings, model: str, engine: EngineSettings, rank: int, out: Path, learner: float = 0
) -> Iterator[Connection]:
    """The servers, once they answer. This comes before the model loads.

    `rank` is the adapter's, or 0. `learner` is the bytes of a GPU that training needs while a server is awake.
    """
    settings = within_file_limit(settings)
    if settings.nccl:
        check_nccl(choose_device(engine))
    with ExitStack() as stack:
        if settings.command:
            placement = _placement(settings, model, engine, learner)
            process = ServerProcess(settings, model, rank, engine.trust_remote_code, out / "vllm.log", placement)
            servers = [Server(stack.enter_context(closing(process)).url, settings, process.keep_running)]
        else:
            servers = [Server(url, settings) for url in settings.urls]
        for server in servers:
            stack.enter_context(closing(server)).await_start()
            if settings.sleep:  # loading may take more memory than the learner keeps
                server.sleep()
        if settings.command:
            process.has_served = True
        for leftover in out.glob(".vllm-weights-*"):
            remove(leftover)
        try:
            folder = tempfile.TemporaryDirectory(prefix=".vllm-weights-", dir=settings.folder or out)
        except OSError as error:
            raise RollwiseError(f"Cannot write to vllm.folder: {error}.") from error
        yield Connection(settings, servers, Path(stack.enter_context(folder)).resolve())


def _placement(settings: VllmSettings, model: str, engine: EngineSettings, learner: float) -> Placement:
    if (device := choose_device(engine)).type != "cuda":
        return Placement()
    shapes = outline(load_config(model, engine.trust_remote_code), True, engine.trust_remote_code)
    weights = shapes.num_parameters() * choose_dtype(engine, device, shapes.config).itemsize
    return place(settings, Gpus.here(device), weights, learner)


class ServerPool:
    def __init__(
        self,
        connection: Connection,
        policy: Policy,
        save: Callable[[Path], None],
        text_logits: Callable[[], torch.Tensor],
        learner: BackgroundLearner | None = None,
    ) -> None:
        """`save` writes the policy's whole model, or its adapter, as a folder. `text_logits` are the learner's."""
        self._settings = connection.settings
        self._servers = connection.servers
        self._folder = connection.folder
        self._policy = policy
        self._save = save
        self._learner = learner
        self._check = Check(policy, text_logits)
        self._broadcast = Broadcast(policy)
        self._weights: Weights | None = None

    def sampler(self, truncation: Truncation, ledger: Ledger) -> Sampler:
        return VllmSampler(self._servers, self._ready, self._settings.concurrency, self._policy, truncation, ledger)

    @contextmanager
    def _ready(self) -> Iterator[int]:
        """Yields the version that the servers hold."""
        earlier = self._weights
        self._weights = self._latest()
        if self._learner:
            self._learner.resume()
        if self._settings.sleep:
            torch.cuda.empty_cache()
            self._each(Server.wake)
        self._each(operator.methodcaller("hold", self._weights))
        if earlier and earlier is not self._weights and isinstance(earlier.source, Path):
            remove(earlier.source)
        yield self._weights.version
        if self._settings.sleep:
            self._each(Server.sleep)

    def _latest(self) -> Weights:
        version = self._policy.version
        if self._weights and (self._weights.version == version or (self._learner and self._learner.busy)):
            return self._weights
        self._check.expect()
        if self._settings.nccl:
            return Weights(version, self._broadcast, None, self._check.verify, self._check.is_unchanged)
        self._save(path := self._folder / f"version-{version}")
        adapter = f"{self._folder.name.lstrip('.')}-{version}" if self._policy.adapter else None
        return Weights(version, path, adapter, self._check.verify, self._check.is_unchanged)

    def _each(self, action: Callable[[Server], None]) -> None:
        pool = ThreadPoolExecutor(len(self._servers))
        try:
            list(pool.map(action, self._servers))
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for a server that is away
