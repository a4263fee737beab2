"""The engine that rank 0's loop sees. It scatters the work, so methods and rewards run as in one process."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollwise.distributed.mirror import Sender
from rollwise.distributed.process_group import ProcessGroup
from rollwise.distributed.sampler import ScatterSampler
from rollwise.distributed.scatter import scatter
from rollwise.distributed.sharded_worker import ShardedWorker
from rollwise.distributed.worker import ReplicatedWorker
from rollwise.inference.sampler import Sampler
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.engine import Files
from rollwise.learner.objective import Objective
from rollwise.learner.packing import MicroBatch, depth_first
from rollwise.learner.rate import Rate
from rollwise.learner.settings import WorkerSettings
from rollwise.ledger import Ledger
from rollwise.models.loading import Pictures
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment, Term


class Driver:
    def __init__(
        self, process_group: ProcessGroup, pictures: Pictures, ledger: Ledger, taught: Collection[int], max_tokens: int
    ) -> None:
        process_group.call_all("load", pictures, taught, max_tokens)
        self._process_group = process_group
        self.ledger = ledger
        self._own: ReplicatedWorker = process_group.worker
        self.policy = self._own.policy

    def sampler(self, truncation: Truncation, ledger: Ledger) -> Sampler:
        return ScatterSampler(self._process_group, self.policy, truncation, ledger)

    def learn(self, updates: Sequence[Sequence[Term]], lr: Rate, before_change: Callable[[], None]) -> None:
        """The terms' weights hold global denominators, so the ranks' gradients only need adding."""
        if not updates:
            return
        with self.ledger.timed("learn"):
            shards = [self._scatter(self._own.learner.needed(terms)) for terms in updates]
            arguments = []
            for rank, sender in enumerate(Sender() for _ in range(self._process_group.size)):
                sent = [[(sender.send(t.segment), t.advantage, t.weight, t.imitated) for t in h[rank]] for h in shards]
                arguments.append((sender.take(), sent, lr))
            for sums, costs in self._process_group.call("learn_shard", arguments, before_change=before_change):
                self._own.learner.add_share(sums)
                self.ledger.absorb(costs)

    def settle(self) -> None:
        """It puts nothing off."""

    def take_metrics(self) -> dict[str, float]:
        return self._own.take_metrics()

    def frozen_logprobs(self, model: str, segments: Sequence[Segment]) -> list[NDArray[np.float32]]:
        """Each rank holds the whole model, and scores some of the trees."""
        self._own.load_frozen(model)  # here first, so that a model that is refused leaves the ranks in step
        shards = self._scatter([Term(segment, 0, 0) for segment in dict.fromkeys(segments)])
        arguments = []
        for terms in shards:
            sender = Sender()
            numbers = [sender.send(term.segment) for term in terms]
            arguments.append((model, sender.take(), numbers))
        found: dict[Segment, NDArray[np.float32]] = {}
        for terms, (logprobs, costs) in zip(shards, self._process_group.call("score_shard", arguments), strict=True):
            found.update(zip((term.segment for term in terms), logprobs, strict=True))
            self.ledger.absorb(costs)
        return [found[segment] for segment in segments]

    def _scatter(self, terms: Sequence[Term]) -> list[list[Term]]:
        inseparable = self._own.learner.inseparable(list(chain(*depth_first(terms))))  # one may span several roots
        trees = [list(units) for _, units in groupby(inseparable, lambda unit: unit[0].segment.path()[0])]
        shards = scatter(trees, lambda units: MicroBatch().cost(list(chain(*units))), [0] * self._process_group.size)
        return [list(chain(*units)) for units in shards]

    def save(self, folder: Path) -> Files:
        if not isinstance(self._own, ShardedWorker):  # it needs no other rank, so it works after one has died
            return self._own.save(folder)
        self._process_group.call_all("save", folder.absolute())
        return {}

    def restore(self, checkpoint: Checkpoint) -> None:
        self._process_group.call_all("restore", Checkpoint(checkpoint.path.absolute(), checkpoint.state))

    def save_model(self, folder: Path, template: str | None, serving: bool = False) -> None:
        if isinstance(self._own, ShardedWorker):
            self._process_group.call_all("save_model", folder, template, serving)
        else:
            self._own.save_model(folder, template, serving=serving)

    def text_logits(self) -> Tensor:
        if isinstance(self._own, ShardedWorker):
            return cast(Tensor, self._process_group.call_all("text_logits")[0])
        return self._own.text_logits()


class PendingWorker:
    """A rank until rank 0 has checked the run, and has it load the model."""

    def __init__(
        self, config: WorkerSettings, objective_at: Callable[[int], Objective], process_group: ProcessGroup
    ) -> None:
        """`objective_at` takes the run's `max_tokens`, whose default only rank 0 fits to the model."""
        self._objective_at = objective_at
        self._config = config
        self._process_group = process_group

    def load(self, pictures: Pictures, taught: Collection[int], max_tokens: int) -> None:
        kind = ShardedWorker if self._config.engine.shard else ReplicatedWorker
        objective = self._objective_at(max_tokens)
        self._process_group.worker = kind(self._config, objective, pictures, self._process_group, taught)
