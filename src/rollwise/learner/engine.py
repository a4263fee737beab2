"""The engine, which is all that the loop knows of the model, and its implementation in one process."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.errors import RollwiseError
from rollwise.inference.sampler import Sampler
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.inference.vllm.check import text_logits
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.learner import Learner
from rollwise.learner.objective import Objective
from rollwise.learner.rate import Rate
from rollwise.learner.settings import WorkerSettings
from rollwise.learner.teacher import Teacher
from rollwise.ledger import Ledger
from rollwise.models.loading import Pictures
from rollwise.models.saving import save_for_servers, save_model
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment, Term

Files = Mapping[str, Mapping[str, Tensor]]  # tensors by their names, in files by theirs


def trained_tokens(checkpoint: Checkpoint, kind: Literal["rows", "taught"] = "rows") -> list[int]:
    """The `lora.tokens` whose rows it holds, or the control tokens that its run taught."""
    ids = checkpoint.tensors_if_any("tokens").get(kind)
    return [] if ids is None else ids.tolist()


class Engine(Protocol):
    """`LocalEngine` is one process, `Driver` spreads over ranks, and `AsyncEngine` learns while servers sample."""

    policy: Policy
    """The whole model, to sample from."""
    ledger: Ledger

    def sampler(self, truncation: Truncation, ledger: Ledger) -> Sampler: ...

    def learn(self, updates: Sequence[Sequence[Term]], lr: Rate, before_change: Callable[[], None]) -> None:
        """Take one optimiser step for each list of terms. `before_change` runs before weights move."""

    def settle(self) -> None:
        """Finish any learning that was put off."""

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""

    def frozen_logprobs(self, model: str, segments: Sequence[Segment]) -> list[NDArray[np.float32]]:
        """The log-probs of each segment's tokens after its ancestors', at its temperature and without truncation.

        `model` has the policy's tokens, and is loaded at the first call. A `Teacher` says how a stop token counts.
        """

    def text_logits(self) -> Tensor:
        """The learner's side of the check of the servers."""

    def save(self, folder: Path) -> Files:
        """The tensors that a checkpoint must hold, less any that it has written to the folder itself."""

    def restore(self, checkpoint: Checkpoint) -> None: ...

    def save_model(self, folder: Path, template: str | None, serving: bool = False) -> None: ...


class LocalEngine:
    def __init__(
        self,
        config: WorkerSettings,
        objective: Objective,
        pictures: Pictures,
        ledger: Ledger,
        taught: Collection[int] = (),
    ) -> None:
        """`taught` are the control tokens that supervised rows have the model write."""
        self._taught = taught
        self._objective = objective
        self._config = config
        self._pictures = pictures
        self.ledger = ledger
        self.learner = self._make_learner()
        self.policy = self.learner.policy
        self._frozen: dict[str, Teacher] = {}

    def sampler(self, truncation: Truncation, ledger: Ledger) -> Sampler:
        return sampler_for(self.policy, truncation, ledger)

    def learn(self, updates: Sequence[Sequence[Term]], lr: Rate, before_change: Callable[[], None]) -> None:
        self.learner.learn(updates, lr, before_change)

    def settle(self) -> None:
        """It puts nothing off."""

    def take_metrics(self) -> dict[str, float]:
        return self.learner.take_metrics()

    def frozen_logprobs(self, model: str, segments: Sequence[Segment]) -> list[NDArray[np.float32]]:
        return self.load_frozen(model).logprobs(segments, self.ledger)

    def load_frozen(self, model: str) -> Teacher:
        if model not in self._frozen:
            self._frozen[model] = Teacher(model, self.policy, self._config, self._pictures)
        return self._frozen[model]

    def save(self, folder: Path) -> Files:
        policy = self.learner.policy
        files: dict[str, Mapping[str, Tensor]] = {"weights": policy.trainable()}
        files["optimizer"] = self.learner.optimizer.state()
        if rate := self.learner.rate.state():
            files["rate"] = rate
        tokens = {"rows": policy.trained_tokens, "taught": sorted(self._taught)}
        if any(tokens.values()):
            files["tokens"] = {kind: torch.tensor(ids) for kind, ids in tokens.items() if ids}
        return files

    def restore(self, checkpoint: Checkpoint) -> None:
        self.policy.version = checkpoint.state["version"]
        self.policy.set_weights(checkpoint.tensors("weights"))
        self.learner.optimizer.restore(checkpoint.tensors("optimizer"))
        self.learner.rate.restore(checkpoint.tensors_if_any("rate"))

    def save_model(self, folder: Path, template: str | None, serving: bool = False) -> None:
        if serving:
            save_for_servers(self.policy, folder)
        else:
            save_model(self.policy, folder, template)

    def text_logits(self) -> Tensor:
        return text_logits(self.learner.policy)

    def _make_learner(self) -> Learner:
        return self._learner_of(Learner, self._load())

    def _learner_of(self, kind: type[Learner], policy: Policy, reference: Policy | None = None) -> Learner:
        config = self._config
        truncation = Truncation.of(config.sampling)
        remote = config.vllm.used
        return kind(policy, config.loss, config.optim, truncation, self.ledger, remote, reference, self._objective)

    def _load(self, *, trained: bool = True) -> Policy:
        config = self._config
        lora = config.lora if trained else None
        stops = config.sampling.stop_tokens
        policy = load_policy(
            config.model, config.engine, lora, stops, config.seed, self._pictures, chat=config.chat, taught=self._taught
        )
        if policy.trained_tokens and config.vllm.used:
            tokens = ", ".join(policy.tokenizer.convert_ids_to_tokens(policy.trained_tokens))
            raise RollwiseError(
                f"This run trains the rows of {tokens} beside its adapter, and vLLM loads no such rows. "
                "Unset vllm.*, or train all weights."
            )
        return policy
