"""Learning from one batch while the servers sample the next, which is then one step stale."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollwise.inference.sampler import Sampler
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.engine import Engine, Files
from rollwise.learner.rate import Rate
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment, Term


class AsyncEngine:
    """Puts updates off until sampling starts again. `inner` counts on its own ledger, since it has its own thread."""

    def __init__(self, inner: Engine, ledger: Ledger) -> None:
        self._inner = inner
        self.ledger = ledger
        self.policy = inner.policy
        self._pending: list[tuple[Sequence[Sequence[Term]], Rate]] = []
        self._running: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._running is not None

    def sampler(self, truncation: Truncation, ledger: Ledger) -> Sampler:
        """The built-in one reads the learner's own weights, which must stand still."""
        self.settle()
        return self._inner.sampler(truncation, ledger)

    def learn(self, updates: Sequence[Sequence[Term]], lr: Rate, before_change: Callable[[], None]) -> None:
        before_change()
        self._join()
        self._pending.append((updates, lr))

    def resume(self) -> None:
        if self._pending and not self._running:
            pool = ThreadPoolExecutor(1, "rollwise-learn")
            self._running = pool.submit(self._work)
            pool.shutdown(wait=False)

    def settle(self) -> None:
        self.resume()
        self._join()

    def take_metrics(self) -> dict[str, float]:
        return self._inner.take_metrics()

    def frozen_logprobs(self, model: str, segments: Sequence[Segment]) -> list[NDArray[np.float32]]:
        self._join()  # the ranks follow one command at a time
        logprobs = self._inner.frozen_logprobs(model, segments)
        self.ledger.absorb(self._inner.ledger.take_counts())
        return logprobs

    def text_logits(self) -> Tensor:
        self._join()
        return self._inner.text_logits()

    def save(self, folder: Path) -> Files:
        return self._inner.save(folder)

    def restore(self, checkpoint: Checkpoint) -> None:
        self._inner.restore(checkpoint)

    def save_model(self, folder: Path, template: str | None, serving: bool = False) -> None:
        self._inner.save_model(folder, template, serving=serving)

    def _work(self) -> None:
        while self._pending:
            self._inner.learn(*self._pending.pop(0), lambda: None)

    def _join(self) -> None:
        """A failure is raised again by every later call, so that half-changed weights are never saved."""
        if self._running:
            with self.ledger.timed("learn"):
                self._running.result()
            self._running = None
            self.ledger.absorb(self._inner.ledger.take_counts())
