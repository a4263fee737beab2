"""The start-up check: the tuned path is used only where it reproduces the stock forward pass."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from rollwise.inference import varlen_check
from rollwise.inference.decode_check import enable_kernels
from rollwise.models.attention import IMPLEMENTATION, KVShape, Layer
from rollwise.models.head import Targets
from rollwise.models.packed import Packed
from rollwise.models.policy import Policy
from rollwise.models.tolerances import TREE, start_up_trials
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Segment

_TOKENS = 8  # of the prompt, and of each answer


def enable_tree_attention(policy: Policy) -> str | None:
    """Switch the policy to tree attention and its kernels; or leave it as it was, and return the reason."""
    config = policy.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"

    windowed = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    stock = config._attn_implementation
    try:
        reason = _compare(policy, windowed)
    except NotImplementedError as refusal:
        reason = str(refusal)
    except Exception as error:  # there is no telling how an unknown architecture fails
        reason = f"tree attention failed on it ({type(error).__name__}: {error})"
    if not reason and varlen_check.wanted(policy):
        varlen_check.enable_varlen(policy, functools.partial(attending_by, policy, stock))
    reason = reason or enable_kernels(policy)
    if reason:
        policy.shapes = ()
        attend_by(policy, stock)
    return reason


@contextmanager
def attending_by(policy: Policy, implementation: str) -> Iterator[None]:
    """Leave tree attention for a while."""
    attend_by(policy, implementation)
    try:
        yield
    finally:
        attend_by(policy, IMPLEMENTATION)


def attend_by(policy: Policy, implementation: str) -> None:
    """A vision tower keeps its own attention."""
    policy.model.set_attn_implementation({"text_config": implementation} if policy.processor else implementation)


def tree_gap(tuned: Policy, stock: Policy, seed: int) -> float:
    """What the check measures, for a policy that has passed it."""
    root = _tree(stock, seed)
    return _gap(tuned, Packed(root.walk(), tuned.device), *_by_stock(stock, root))


def _tree(policy: Policy, seed: int = 0) -> Segment:
    """Two siblings: a layer that mixes tokens by any means but attention lets the first leak into the second."""
    vocabulary = policy.vocabulary
    prompt, *answers = np.random.default_rng(seed).integers(vocabulary, size=(3, _TOKENS), dtype=np.int32)
    root = Segment(prompt)
    for answer in answers:
        Segment(answer, root, Author.POLICY)
    return root


@torch.no_grad()
def _by_stock(policy: Policy, root: Segment) -> tuple[Targets, Tensor]:
    """The answers' tokens, and their log-probs."""
    tokens = torch.from_numpy(np.concatenate([leaf.tokens for leaf in root.children])).long().to(policy.device)
    targets = Targets(tokens, torch.ones(len(tokens), device=policy.device), Truncation())
    sequences = [torch.from_numpy(leaf.sequence()[:-1]).long().to(policy.device) for leaf in root.children]
    return targets, targets.pick(targets.logprobs(torch.cat([policy.flat_logits(s, _TOKENS) for s in sequences])))


@torch.no_grad()
def _gap(policy: Policy, plan: Packed, targets: Targets, expected: Tensor) -> float:
    found = policy.forward(
        plan.tokens, plan.positions, plan, lambda hidden: policy.head.logprobs(hidden[-len(expected) :], targets)
    )
    return float((found - expected).abs().mean())


def _compare(policy: Policy, windowed: bool) -> str | None:
    root = _tree(policy)
    trials = [(trial, tolerance, _by_stock(trial, root)) for trial, tolerance in start_up_trials(policy, TREE)]
    attend_by(policy, IMPLEMENTATION)
    for trial, tolerance, (targets, expected) in trials:
        plan = _Observed(root.walk(), policy.device)
        mismatch = _gap(trial, plan, targets, expected)
        if not plan.shapes:
            return "it does not use the attention interface of transformers"
        if windowed and not plan.windowed:
            return "it does not tell the attention function its sliding window"
        if not mismatch <= tolerance:
            return f"its log-probs on a tree differ from the stock model's by {mismatch:.2g}"
    policy.shapes = tuple(plan.shapes)
    policy.has_sinks = plan.has_sinks
    return None


class _Observed(Packed):
    """Notes what each layer asks for, which no configuration states reliably."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        super().__init__(segments, device)
        self.shapes: list[KVShape] = []
        self.windowed = False
        self.has_sinks = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.shapes.append(KVShape(key.shape[1], key.shape[2], value.shape[2]))
        self.windowed |= layer.window is not None
        self.has_sinks |= layer.sinks is not None
        return super().attend(query, key, value, layer)
