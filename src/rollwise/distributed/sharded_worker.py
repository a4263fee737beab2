"""A rank whose weights and optimiser are split by FSDP2."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.flat import Flat
from rollwise.distributed.data_parallel import DataParallelLearner
from rollwise.distributed.process_group import ProcessGroup
from rollwise.distributed.sharding import Values, device_mesh, gathered, reshard, split
from rollwise.distributed.worker import ReplicatedWorker
from rollwise.errors import RollwiseError
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.engine import Files
from rollwise.learner.learner import Learner
from rollwise.learner.objective import Objective
from rollwise.learner.rate import Rate
from rollwise.learner.settings import WorkerSettings
from rollwise.learner.shards import write_shards
from rollwise.models.frozen import frozen_names
from rollwise.models.loading import HOST, Pictures, load_model
from rollwise.models.saving import save_model
from rollwise.tree import Term


class ShardedWorker(ReplicatedWorker):
    """`policy` is a whole copy in the precision of arithmetic, which follows the learner's shards.

    The built-in sampler runs on it. Where vLLM samples, it is only what rank 0 hands over, and leaves the GPUs.
    """

    def __init__(
        self,
        config: WorkerSettings,
        objective: Objective,
        pictures: Pictures,
        process_group: ProcessGroup,
        taught: Collection[int],
    ) -> None:
        super().__init__(config, objective, pictures, process_group, taught)
        self.policy = self._whole
        if config.vllm.used and (process_group.rank or not config.vllm.nccl):
            model = self._whole.model.to("meta" if process_group.rank else HOST)
            self.policy = dataclasses.replace(self._whole, model=model)
            torch.cuda.empty_cache()
        # FSDP notes the precision of the trained weights at the first pass. In the reference's, an adapter has none.
        self.text_logits()

    def learn(self, updates: Sequence[Sequence[Term]], lr: Rate, before_change: Callable[[], None]) -> None:
        super().learn(updates, lr, before_change)
        if self.policy.version != self.learner.policy.version:
            self._refresh()

    def text_logits(self) -> Tensor:
        logits = super().text_logits()
        reshard(self.learner.policy)
        torch.cuda.empty_cache()  # a server on this GPU is about to wake, and needs what the gathered weights took
        return torch.empty(0) if self._process_group.rank else logits

    def save(self, folder: Path) -> Files:
        for name, tensors in super().save(folder).items():
            write_shards(folder / name, tensors, self._process_group.control)
        return {}

    def restore(self, checkpoint: Checkpoint) -> None:
        trained = self.learner.policy
        weights = trained.trainable()
        trained.version = checkpoint.state["version"]
        trained.set_weights(checkpoint.tensors("weights", like=weights.get))
        moments = checkpoint.tensors("optimizer", like=lambda key: weights.get(key.rpartition("/")[0]))
        self.learner.optimizer.restore(moments)
        self.learner.rate.restore(checkpoint.tensors_if_any("rate"))
        self._refresh()

    def save_model(self, folder: Path, template: str | None, serving: bool = False) -> None:
        weights = {}
        if not serving and _is_rounded(self.policy):
            for name, shard in self.learner.policy.model.named_parameters():
                weight = gathered(shard, torch.float32)
                if not self._process_group.rank:
                    weights[name] = weight.cpu()
        if weights:
            save_model(self.policy, folder, template, weights=weights)
        elif not self._process_group.rank:
            super().save_model(folder, template, serving)

    @torch.no_grad()
    def _refresh(self) -> None:
        copies = dict(self.policy.model.named_parameters())
        for name, weight in self.learner.policy.trainable().items():
            copies[name].copy_(gathered(weight, copies[name].dtype))
        self.policy.version = self.learner.policy.version
        if self.policy.vision and self._pictures == "trained":
            self.policy.vision.forget()

    def _make_learner(self) -> Learner:
        config = self._config
        self._whole = whole = self._load(trained=bool(config.lora.rank))
        if isinstance(whole.backend, Flat):
            raise RollwiseError("engine.shard needs the tuned path, and this model takes the flat one. Unset it.")
        mesh = device_mesh(whole.device, config.engine.shard_size)
        names = {weight: name for name, weight in whole.model.named_parameters()}
        if config.lora.rank:  # shards of weights that stay whole for the sampler would only add to them
            frozen = {name for weight, name in names.items() if not weight.requires_grad}
            policy = split(whole, mesh, whole.trainable(), shared=() if config.vllm.used else frozen)
            return self._learner_of(DataParallelLearner, policy)
        modules = whole.model.modules() if self._pictures == "trained" else whole.language
        trained = {names[weight] for module in modules for weight in module.parameters(recurse=False)}
        trained -= frozen_names(whole.model, config.model)
        policy = split(whole, mesh, trained, values=self._unrounded(whole))
        return self._learner_of(DataParallelLearner, policy, split(whole, mesh) if config.loss.kl else None)

    def _unrounded(self, whole: Policy) -> Values:
        """The initial weights in float32. If the whole copy has lost digits, rank 0 alone reads them again."""
        if not _is_rounded(whole):
            return lambda name, weight: weight.clone()
        config = self._config
        exact: dict[str, Tensor] = {}
        if not dist.get_rank():
            pictures = self._pictures != "none"
            model = load_model(config.model, torch.float32, HOST, pictures, config.engine.trust_remote_code)
            exact = dict(model.named_parameters())

        def values(name: str, weight: Tensor) -> Tensor:
            value = exact.pop(name, weight).detach().to(weight.device, torch.float32, copy=True)
            dist.broadcast(value, src=0)
            return value

        return values


def _is_rounded(whole: Policy) -> bool:
    """Whether it holds the trained weights less exactly than the shards do. An adapter is always in float32."""
    return whole.adapter is None and whole.dtype != torch.float32
