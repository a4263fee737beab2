"""The start-up check of the sampler: its prefill and decode steps must give the log-probs that the learner gets."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.errors import RollwiseError
from rollwise.inference.burst_check import burst_mismatch, draws_agree
from rollwise.inference.gradient_check import gradient_mismatch
from rollwise.inference.kv_cache import PAGE, bytes_per_token
from rollwise.inference.request import Request
from rollwise.inference.runners.kernels import RUNNERS, choose
from rollwise.inference.sampler import SampledSequence
from rollwise.inference.scheduler import TreeSampler
from rollwise.ledger import Ledger
from rollwise.models.memory import GIB
from rollwise.models.packed import Packed
from rollwise.models.policy import Policy
from rollwise.models.tolerances import DECODE, gradient_tolerance, start_up_trials
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Segment

log = logging.getLogger(__name__)

_PROMPTS = (3, PAGE + 2)  # in a short one every key counts, and a long one crosses a page
_STEPS = 3
_PAGES = 16


def enable_kernels(policy: Policy, earlier: str | None = None) -> str | None:
    """Give the policy the best kernels that pass; or leave it as it was, and return why the last ones failed."""
    faults: dict[str, str] = {}
    while name := choose(policy, earlier, without=faults):
        fault = None if policy.flat else _fault(policy, name)
        if fault is None:
            policy.kernels = name
            for failed, cause in faults.items():
                log.warning("The kernels '%s' fail the start-up check, so '%s' sample: %s.", failed, name, cause)
            return None
        if policy.settings.kernels == name:
            raise RollwiseError(f"engine.kernels is {name}, and they fail the start-up check: {fault}. Unset it.")
        faults[name] = fault
    return faults.popitem()[1]


def keep_kernels(policy: Policy, earlier: str | None) -> None:
    """Kernels round differently, so a resumed run goes back to its own, if they pass here."""
    if earlier not in (None, policy.kernels):
        enable_kernels(policy, earlier)


def decode_mismatch(policy: Policy, kernels: str, seed: int = 0) -> float:
    """The mean difference in log-probs between decode steps and one packed pass, over the whole vocabulary."""
    rng = np.random.default_rng(seed)
    vocabulary = policy.vocabulary
    roots = [Segment(rng.integers(vocabulary, size=length, dtype=np.int32)) for length in _PROMPTS]
    answers = [
        Segment(tokens, root, Author.POLICY)
        for root in roots
        for tokens in rng.integers(vocabulary, size=(2, _STEPS), dtype=np.int32)
    ]
    found = _decoded(policy, kernels, answers).log_softmax(-1)
    plan = Packed([segment for root in roots for segment in root.walk()], policy.device)
    with torch.no_grad():
        logits = dataclasses.replace(policy, kernels="torch").forward(plan.tokens, plan.positions, plan)
    expected = logits[[row for answer in answers for row in plan.rows[answer]]].float().log_softmax(-1)
    possible = expected.isfinite()  # some models rule tokens out
    return float((found - expected)[possible].abs().mean())


def _fault(policy: Policy, kernels: str) -> str | None:
    for trial, tolerance in start_up_trials(dataclasses.replace(policy, kernels=kernels), DECODE):
        try:
            mismatch = decode_mismatch(trial, trial.kernels)
            gradient_error = gradient_mismatch(trial) if trial.fused and trial.kernels == kernels else 0
            if mismatch <= tolerance and RUNNERS[kernels].stride > 1:
                if not draws_agree(trial):
                    return "the device draws other tokens than the CPU"
                mismatch = burst_mismatch(trial, kernels)
        except Exception as error:  # there is no telling how an unknown architecture or processor fails
            return f"a decode step failed ({type(error).__name__}: {error})"
        if not mismatch <= tolerance:
            return f"a decode step's log-probs differ from the learner's by {mismatch:.2g}"
        if not gradient_error <= gradient_tolerance(trial):
            return f"a layer's gradient differs from the stock model's by {gradient_error:.2g} of its length"
    return None


def _decoded(policy: Policy, kernels: str, answers: Sequence[Segment]) -> Tensor:
    """[tokens, vocabulary] logits, from a sampler that is made to write these answers."""
    cache_gb = _PAGES * PAGE * bytes_per_token(policy.shapes, policy.dtype) / GIB
    settings = policy.settings.model_copy(update={"cache_gb": cache_gb, "max_rows": len(answers)})
    sampler = _Dictated(dataclasses.replace(policy, settings=settings, kernels=kernels), answers)
    prompts = {root: Segment(root.tokens) for root in (answer.path()[0] for answer in answers)}
    with sampler.session():
        for answer in answers:
            sampler.submit(prompts[answer.path()[0]], Request(1, _STEPS + 1))
        for _ in range(_STEPS):
            sampler.step()
    return torch.stack(sampler.logits, dim=1).flatten(0, 1)


class _Dictated(TreeSampler):
    """Takes given tokens in place of drawn ones, and keeps each step's logits."""

    stride = 1

    def __init__(self, policy: Policy, answers: Sequence[Segment]) -> None:
        super().__init__(policy, Truncation(), Ledger())
        self._answers = answers
        self.logits: list[Tensor] = []

    def _advance(self, rows: Sequence[SampledSequence], logits: Tensor) -> None:
        for row, answer in zip(rows, self._answers, strict=True):
            row.last = int(answer.tokens[len(self.logits)])
        self.logits.append(logits.to(torch.float32, copy=True))
