"""What each rank holds and does when it is asked. Rank 0 is a worker too."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollwise.backends.choice import keep_kernels
from rollwise.data.image_processor import ImageProcessor
from rollwise.distributed.data_parallel import DataParallelLearner
from rollwise.distributed.mirror import Payload, unpack
from rollwise.distributed.process_group import ProcessGroup
from rollwise.distributed.sampler import SamplingJob, Submission
from rollwise.learner.engine import LocalEngine
from rollwise.learner.learner import Learner
from rollwise.learner.objective import Objective
from rollwise.learner.rate import Rate
from rollwise.learner.settings import WorkerSettings
from rollwise.ledger import Ledger
from rollwise.models.loading import Pictures
from rollwise.models.truncation import Truncation
from rollwise.tree import Advantage, Term

Sent = tuple[int, Advantage, float, bool]  # a term, with its segment's number


class ReplicatedWorker(LocalEngine):
    """Every rank has all weights and the whole optimiser, and takes the same steps."""

    learner: DataParallelLearner

    def __init__(
        self,
        config: WorkerSettings,
        objective: Objective,
        pictures: Pictures,
        process_group: ProcessGroup,
        taught: Collection[int],
    ) -> None:
        super().__init__(config, objective, pictures, Ledger(), taught)
        self._process_group = process_group
        self._sampling_job: SamplingJob | None = None
        self._asked_kernels: str | None = None
        self._image_processor = ImageProcessor(self.policy.processor, config.vision) if pictures != "none" else None

    def open_sampling_job(self, truncation: Truncation, kernels: str) -> None:
        if kernels != self._asked_kernels:  # rank 0's, which the run records
            self._asked_kernels = kernels
            keep_kernels(self.policy, kernels)
        self._sampling_job = SamplingJob(self.sampler(truncation, Ledger()), self._image_processor)

    def write(self, payload: Payload, submissions: Sequence[Submission]) -> Any:
        assert self._sampling_job is not None
        return self._sampling_job.write(payload, submissions)

    def close_sampling_job(self) -> None:
        if self._sampling_job:
            self._sampling_job.close()
        self._sampling_job = None

    def learn_shard(
        self,
        payload: Payload,
        updates: Sequence[Sequence[Sent]],
        lr: Rate,
        before_change: Callable[[], None] = lambda: None,
    ) -> tuple[Counter[str], Mapping[str, float]]:
        segments = unpack(payload, {}, self._image_processor)
        self.learn([[Term(segments[sent[0]], *sent[1:]) for sent in terms] for terms in updates], lr, before_change)
        if self._config.vllm.sleep:  # a server on this GPU is about to wake
            torch.cuda.empty_cache()
        return self.learner.take_share() if self._process_group.rank else Counter(), self.ledger.take_counts()

    def score_shard(
        self, model: str, payload: Payload, numbers: Sequence[int]
    ) -> tuple[list[NDArray[np.float32]], Mapping[str, float]]:
        segments = unpack(payload, {}, self._image_processor)
        return self.frozen_logprobs(model, [segments[number] for number in numbers]), self.ledger.take_counts()

    def _make_learner(self) -> Learner:
        return self._learner_of(DataParallelLearner, self._load())
