"""A frozen model that reads the policy's trees as the learner does, and gives their tokens its log-probs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.memory import batch_tokens
from rollwise.inference.startup import load_policy
from rollwise.learner.packing import micro_batches
from rollwise.learner.passes import Pass
from rollwise.learner.settings import WorkerSettings
from rollwise.ledger import Ledger
from rollwise.models.loading import Pictures, outline
from rollwise.models.memory import Machine
from rollwise.models.size import active_weights
from rollwise.models.sources import load_config
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment, Term, Tokens

Logprobs = NDArray[np.float32]


class Teacher:
    def __init__(self, name: str, student: Policy, config: WorkerSettings, pictures: Pictures) -> None:
        # A CPU's other kernels are chosen by timing and round differently, so a resumed run could get other log-probs.
        kernels = "torch" if student.device.type == "cpu" else "auto"
        settings = config.engine.model_copy(update={"kernels": kernels, "shard": False})
        self.policy = load_policy(name, settings, pictures=pictures)
        shape = self.policy.model.config
        self._budget = batch_tokens(settings, shape, Machine.here(self.policy.settings, shape))
        self._student_stops = student.stop_ids
        self._stops = {token for token in student.stop_ids | self.policy.stop_ids if token < self.policy.vocabulary}
        self._relative_size = _size(name, config, pictures) / _size(config.model, config, pictures)

    def logprobs(self, segments: Sequence[Segment], ledger: Ledger) -> list[Logprobs]:
        copies = self._copies(segments)
        endings = {segment: self._other_endings(copies[segment]) for segment in segments if self._has_stopped(segment)}
        wanted = [copies[segment] for segment in segments] + [other for others in endings.values() for other in others]
        found = self._read(wanted, ledger)
        for segment, others in endings.items():
            own = found[copies[segment]]
            # Stop tokens all mean the same, and a base model has another than its instruct model. So the teacher
            # agrees with any probability of this one between its own and its sum for all of them.
            of_any_stop = np.logaddexp.reduce([own[-1], *(found[other][-1] for other in others)])
            own[-1] = np.clip(segment.logprobs[-1], own[-1], of_any_stop)
        return [found[copies[segment]] for segment in segments]

    def _copies(self, segments: Sequence[Segment]) -> dict[Segment, Segment]:
        """Of them and their ancestors. A policy may draw a padding row beyond the teacher's last, and gets that one."""
        copies: dict[Segment, Segment] = {}
        for own in dict.fromkeys(ancestor for segment in segments for ancestor in segment.path()):
            tokens = np.minimum(own.tokens, self.policy.vocabulary - 1)
            copies[own] = _like(own, tokens, copies[own.parent] if own.parent else None)
        return copies

    def _has_stopped(self, segment: Segment) -> bool:
        return len(segment.logprobs) > 0 and int(segment.tokens[-1]) in self._student_stops

    def _other_endings(self, segment: Segment) -> list[Segment]:
        """They have the same inputs, so a packed pass gets their log-probs for nothing."""
        others = sorted(self._stops - {int(segment.tokens[-1])})
        return [_like(segment, np.append(segment.tokens[:-1], np.int32(stop)), segment.parent) for stop in others]

    def _read(self, segments: Sequence[Segment], ledger: Ledger) -> dict[Segment, Logprobs]:
        passes = Ledger()
        found: dict[Segment, Tensor] = {}
        for batch in micro_batches([Term(segment, 0, 0) for segment in dict.fromkeys(segments)], self._budget):
            found |= Pass(batch, self.policy.device, Truncation(), passes).by_segment(self.policy)
        ledger.add("tokens/teacher", passes["tokens/learner"])
        ledger.add("compute/teacher", round(self._relative_size * passes["tokens/learner"]))
        return {segment: logprobs.cpu().numpy() for segment, logprobs in found.items()}


def _like(segment: Segment, tokens: Tokens, parent: Segment | None) -> Segment:
    return Segment(tokens, parent, segment.author, images=segment.images, temperature=segment.temperature)


def _size(name: str, config: WorkerSettings, pictures: Pictures) -> float:
    """From the outline, since an adapter or four bits change the shapes of a loaded model."""
    trusted = config.engine.trust_remote_code
    return active_weights(outline(load_config(name, trusted), pictures != "none", trusted))
