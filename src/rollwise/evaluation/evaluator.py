"""The one evaluator, for training, `rollwise eval`, the controls and studies, and how a stored model becomes one."""

import functools
import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from rollwise.backends.base import Policy
from rollwise.data.settings import ChatSettings
from rollwise.errors import RollwiseError
from rollwise.evaluation.measure import Decoding, measure
from rollwise.evaluation.statistics import Outcomes, is_judged
from rollwise.inference.sampler import Samplers
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.inference.vllm.check import text_logits
from rollwise.inference.vllm.server_pool import ServerPool, connected
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.engine import trained_tokens
from rollwise.models.loading import Pictures
from rollwise.models.saving import save_for_servers, weights_fingerprint
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.rewards.scorer import TrainerState
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task
from rollwise.storage.files import Journal


class UnjudgedError(RollwiseError):
    """The reward failed on so many answers that the rest would give a false figure."""


@dataclass(frozen=True)
class Evaluator:
    policy: Policy
    samplers: Samplers
    failure_share: float
    """The largest share of answers that may count as wrong for want of a verdict."""

    def evaluate(
        self,
        task: Task,
        decoding: Decoding,
        journal: Journal | None = None,
        state: TrainerState | None = None,
        on_progress: Callable[[int], None] = lambda done: None,
    ) -> Outcomes:
        """The journal has the responses even where this raises `UnjudgedError` for the reward."""
        calls = task.environment.calls if task.environment else None
        if calls:
            calls.begin_evaluation()
        outcomes = measure(self.samplers, task, decoding, journal, state, on_progress)
        samples = [sample for problem in outcomes for sample in problem]
        if calls and (outage := calls.dead_in_evaluation(len(samples))):
            if journal:
                journal.replace(())  # or a second try would score these episodes again
            raise UnjudgedError(outage)
        lacking = sum(sample.failed or sample.abstained for sample in samples)
        cause = f"The reward failed or gave None on {lacking:,} of {len(samples):,} answers"
        if not is_judged(outcomes):
            raise UnjudgedError(f"{cause}, which leaves too few for an accuracy.")
        if lacking > self.failure_share * len(samples):
            raise UnjudgedError(f"{cause}, which is too many to count as wrong (--rewards.failure-share).")
        return outcomes


@dataclass(frozen=True)
class Weights:
    """A model, and what a run has laid over it."""

    model: str
    lora: LoraSettings | None = None
    checkpoint: Checkpoint | None = None
    fingerprint: str | None = None
    """That of `model` when the run started from it."""

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, model: str, lora: LoraSettings, fingerprint: str) -> Self:
        lora = lora.model_copy(update={"start": None, "tokens": trained_tokens(checkpoint)})
        return cls(model, lora, checkpoint, fingerprint)

    def load(
        self, engine: EngineSettings, chat: ChatSettings, stop_tokens: Sequence[str], pictures: Pictures
    ) -> Policy:
        taught = trained_tokens(self.checkpoint, "taught") if self.checkpoint else ()
        policy = load_policy(self.model, engine, self.lora, stop_tokens, pictures=pictures, chat=chat, taught=taught)
        if self.fingerprint and weights_fingerprint(policy) != self.fingerprint:
            raise RollwiseError(f"{self.model} is not the model that this run started from.")
        if self.checkpoint:
            policy.version = self.checkpoint.state["version"]
            policy.set_weights(self.checkpoint.tensors("weights"))
        return policy


@contextmanager
def load_evaluator(
    weights: Weights,
    settings: TaskSettings,
    pictures: Pictures,
    failure_share: float,
    folder: Path | None,
) -> Iterator[Evaluator]:
    """With vLLM the model loads here too: the servers get its weights through `folder`, and are checked against it."""
    gc.collect()  # the model before this one
    torch.cuda.empty_cache()
    with ExitStack() as stack:
        if settings.vllm.used:
            folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            vllm = VllmSettings(**settings.vllm.model_dump(exclude={"ahead"}))
            rank = weights.lora.rank if weights.lora else 0
            connection = stack.enter_context(connected(vllm, weights.model, settings.engine, rank, folder))
        policy = weights.load(settings.engine, settings.chat, settings.sampling.stop_tokens, pictures)
        samplers: Samplers = functools.partial(sampler_for, policy)
        if settings.vllm.used:
            save = functools.partial(save_for_servers, policy)
            samplers = ServerPool(connection, policy, save, functools.partial(text_logits, policy)).sampler
        yield Evaluator(policy, samplers, failure_share)
