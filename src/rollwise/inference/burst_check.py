"""The start-up check of a runner that draws its tokens on the device, several in a row."""

import dataclasses

import numpy as np
import torch

from rollwise.inference.kv_cache import PAGE, bytes_per_token
from rollwise.inference.request import Request
from rollwise.inference.runners.cuda.reads import RUN
from rollwise.inference.sampling import sample_tokens, seeds
from rollwise.inference.scheduler import TreeSampler
from rollwise.ledger import Ledger
from rollwise.models.memory import GIB
from rollwise.models.packed import Packed
from rollwise.models.policy import Policy
from rollwise.models.transfer import upload
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

_PROMPT = RUN * PAGE + 3  # two parts, of which the second ends within a page
_ANSWERS = (5, 2, 4)
_PAGES = 16
_TEMPERATURES = (1.0, 0.6, 1.5, 0.0)
_ROUNDING = 0.02  # most of it is the CPU's, in the entropy of a large vocabulary


def draws_agree(policy: Policy) -> bool:
    """Whether the device draws what the CPU draws from the same logits and keys."""
    from rollwise.inference.runners.cuda.kernels.sampling import draw

    rows = len(_TEMPERATURES)
    logits = 3 * torch.randn(rows, policy.head.linear.out_features, generator=torch.Generator().manual_seed(0))
    logits = logits.to(policy.dtype)
    keys = range(rows)
    temperatures = torch.tensor(_TEMPERATURES, device=policy.device)
    found = draw(logits.to(policy.device), temperatures, upload(seeds(keys, keys).view(np.int64), policy.device))
    expected = sample_tokens(logits, _TEMPERATURES, keys, keys, Truncation())
    return np.allclose(np.column_stack([column.cpu() for column in found]), expected, rtol=0, atol=_ROUNDING)


def burst_mismatch(policy: Policy, kernels: str) -> float:
    """The mean difference between the log-probs of freely drawn answers and those of one packed pass."""
    cache_gb = _PAGES * PAGE * bytes_per_token(policy.shapes, policy.dtype) / GIB
    settings = policy.settings.model_copy(update={"cache_gb": cache_gb})  # with the run's rows, for all its graphs
    trial = dataclasses.replace(policy, settings=settings, kernels=kernels, stop_ids=frozenset())
    vocabulary = policy.vocabulary
    root = Segment(np.random.default_rng(0).integers(vocabulary, size=_PROMPT, dtype=np.int32))
    sampler = TreeSampler(trial, Truncation(), Ledger())
    with sampler.session():
        answers = [sampler.submit(root, Request(1, length)) for length in _ANSWERS]
        sampler.step()

    plan = Packed(root.walk(), policy.device)
    with torch.no_grad():
        logits = policy.forward(plan.tokens, plan.positions, plan)[-sum(_ANSWERS) :]
    tokens = np.concatenate([answer.tokens for answer in answers])
    expected = logits.float().log_softmax(-1).cpu().numpy()[np.arange(len(tokens)), tokens]
    return float(np.abs(np.concatenate([answer.logprobs for answer in answers]) - expected).mean())
