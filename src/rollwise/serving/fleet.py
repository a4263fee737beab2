"""All of a run's servers, kept on the learner's latest weights."""

import operator
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from rollwise.config import Config
from rollwise.engine.local import Engine
from rollwise.errors import RollwiseError
from rollwise.ledger import Ledger
from rollwise.policy.drawing import Truncation
from rollwise.policy.sampler import Sampler
from rollwise.runs.files import remove
from rollwise.serving.ahead import Ahead
from rollwise.serving.check import Check
from rollwise.serving.process import ServerProcess
from rollwise.serving.sampler import VllmSampler
from rollwise.serving.server import Server, Weights


@contextmanager
def connected(config: Config, run: Path) -> Iterator[tuple[list[Server], Path]]:
    """The servers, once they answer, and a folder to hand weights over in. This comes before the model loads."""
    settings = config.vllm
    with ExitStack() as stack:
        if settings.command:
            process = stack.enter_context(closing(ServerProcess(config, run / "vllm.log")))
            servers = [Server(process.url, settings, process.keep_running)]
        else:
            servers = [Server(url, settings) for url in settings.urls]
        for server in servers:
            stack.enter_context(closing(server)).await_start()
        if settings.command:
            process.has_served = True
        for leftover in run.glob("weights-*"):
            remove(leftover)
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="weights-", dir=settings.folder or run))
        except OSError as error:
            raise RollwiseError(f"Cannot write to vllm.folder: {error}.") from error
        yield servers, Path(folder).resolve()


class Fleet:
    def __init__(self, config: Config, servers: list[Server], folder: Path, engine: Engine) -> None:
        self._settings, self._servers, self._folder, self._engine = config.vllm, servers, folder, engine
        self._check, self._asleep = Check(engine.policy), False
        self._weights: Weights | None = None

    def sampler(self, truncation: Truncation, ledger: Ledger) -> Sampler:
        return VllmSampler(
            self._servers, self._ready, self._settings.concurrency, self._engine.policy, truncation, ledger
        )

    @contextmanager
    def _ready(self) -> Iterator[int]:
        """Yields the version that the servers hold."""
        earlier, self._weights = self._weights, self._latest()
        if isinstance(self._engine, Ahead):
            self._engine.resume()
        if self._asleep:
            torch.cuda.empty_cache()
            self._each(Server.wake)
        self._each(operator.methodcaller("hold", self._weights))
        if earlier and earlier is not self._weights:
            remove(earlier.path)
        yield self._weights.version
        if self._settings.sleep:
            self._each(Server.sleep)
        self._asleep = self._settings.sleep

    def _latest(self) -> Weights:
        policy = self._engine.policy
        moving = isinstance(self._engine, Ahead) and self._engine.busy
        if self._weights and (moving or self._weights.version == policy.version):
            return self._weights
        path = self._folder / f"version-{policy.version}"
        self._engine.save_model(path, policy.tokenizer.chat_template, merge=False)
        self._check.expect()
        return Weights(
            policy.version, path, f"{self._folder.name}-{policy.version}" if policy.adapter else None, self._check
        )

    def _each(self, action: Callable[[Server], None]) -> None:
        pool = ThreadPoolExecutor(len(self._servers))
        try:
            list(pool.map(action, self._servers))
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for a server that is away
