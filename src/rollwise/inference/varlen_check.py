"""The start-up check of FlashAttention: on a tree, it must give the stock model's log-probs and gradient."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from rollwise.models.packed import Packed
from rollwise.models.policy import Policy
from rollwise.models.tolerances import GRADIENT, TREE
from rollwise.tree import Author, Segment

log = logging.getLogger(__name__)

Stock = Callable[[], AbstractContextManager[None]]  # within it, the model has its own attention

_PROMPT = 12
_ANSWERS = (12, 3, 9)  # of unequal lengths, and all but the first with fewer queries than keys
_NUDGES = 64


def wanted(policy: Policy) -> bool:
    is_served = policy.device.type == "cuda" and policy.dtype == torch.bfloat16 and not policy.has_sinks
    return is_served and policy.settings.kernels != "torch"


def enable_varlen(policy: Policy, stock: Stock) -> None:
    fault = _fault(policy, stock)
    policy.varlen = fault is None
    if fault:
        log.warning("The learner and prefill use masked attention, which is slower than FlashAttention: %s.", fault)


def varlen_errors(policy: Policy, stock: Stock, seed: int = 0) -> dict[str, tuple[float, float]]:
    """How far FlashAttention is from the stock model, and how far masked attention is."""
    rng = np.random.default_rng(seed)
    vocabulary = policy.vocabulary
    root = Segment(rng.integers(vocabulary, size=_PROMPT, dtype=np.int32))
    for length in _ANSWERS:
        Segment(rng.integers(vocabulary, size=length, dtype=np.int32), root, Author.POLICY)
    with stock():
        logprobs, gradient = _through(policy, root, _flat_logits)
    paths = [_through(dataclasses.replace(policy, varlen=varlen), root, _packed_logits) for varlen in (True, False)]
    gaps = [float((found - logprobs).abs().mean()) for found, _ in paths]
    errors = [float((found - gradient).norm() / gradient.norm()) for _, found in paths]
    return {"log-probs": (gaps[0], gaps[1]), "gradients": (errors[0], errors[1])}


def _fault(policy: Policy, stock: Stock) -> str | None:
    try:
        errors = varlen_errors(policy, stock)
    except Exception as error:  # there is no telling how an unknown architecture or GPU fails
        return f"it failed ({type(error).__name__}: {error})"
    for name, (found, masked) in errors.items():
        # The masked path has passed its own check, so its error shows how much this model rounds.
        margin = max(GRADIENT, masked / 2) if name == "gradients" else policy.settings.largest_gap or TREE
        if not found <= masked + margin:
            return f"its {name} differ from the stock model's by {found:.2g}, where rounding explains {masked:.2g}"
    return None


@torch.enable_grad()
def _through(policy: Policy, root: Segment, logits_of: Callable[[Policy, Segment], Tensor]) -> tuple[Tensor, Tensor]:
    """The answers' log-probs, and their gradient with respect to the embeddings: it needs no room for the weights'."""
    embeddings = policy.model.get_input_embeddings()
    nudges = torch.zeros(_NUDGES, embeddings.embedding_dim, device=policy.device, requires_grad=True)

    def nudge(_: nn.Module, tokens: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        return embedded + nudges[tokens[0] % _NUDGES].to(embedded.dtype)

    with embeddings.register_forward_hook(nudge):
        logits = logits_of(policy, root)
    targets = torch.from_numpy(np.concatenate([leaf.tokens for leaf in root.children])).long().to(policy.device)
    logprobs = logits.float().log_softmax(-1).gather(1, targets[:, None])
    return logprobs.detach(), torch.autograd.grad(logprobs.sum(), nudges)[0]


def _flat_logits(policy: Policy, root: Segment) -> Tensor:
    inputs = {leaf: torch.from_numpy(leaf.sequence()[:-1]).long().to(policy.device) for leaf in root.children}
    return torch.cat([policy.flat_logits(tokens, len(leaf.tokens)) for leaf, tokens in inputs.items()])


def _packed_logits(policy: Policy, root: Segment) -> Tensor:
    plan = Packed(root.walk(), policy.device)
    return policy.forward(plan.tokens, plan.positions, plan)[-sum(_ANSWERS) :]
