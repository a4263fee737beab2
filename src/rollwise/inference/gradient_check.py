"""The start-up check of a fused decoder's backward pass, through the whole model.

It reads real text: the outlier channels that 16-bit matmuls round badly appear only in a model's own activations, and
mostly in its later layers.
"""

import dataclasses
import functools
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from rollwise.models.head import Targets
from rollwise.models.packed import Packed
from rollwise.models.policy import Policy
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

_PROMPT = "a baker has 48 rolls, and sells 3/4 of them before noon. how many are left?\n"
_ANSWERS = ("she sells 48 * 3/4 = 36 rolls, so 12 are left.", "48 - 3 = 45")


@torch.enable_grad()
def gradient_mismatch(policy: Policy) -> float:
    """The relative error against the stock model, in the layer where it is largest.

    Only one whole gradient exists at a time: the stock model's is compared and dropped as it arrives.
    """
    weights = policy.trainable()
    if not weights:
        return 0
    errors: dict[str, float] = defaultdict(float)
    lengths: dict[str, float] = defaultdict(float)

    def compare(layer: str, found: Tensor, weight: Tensor) -> None:
        assert weight.grad is not None
        errors[layer] += float(torch.dist(found, weight.grad)) ** 2
        lengths[layer] += float(weight.grad.norm()) ** 2
        weight.grad = None

    hooks = []
    try:
        _backward(policy)
        for name, weight in weights.items():
            found = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = None
            hooks.append(weight.register_post_accumulate_grad_hook(functools.partial(compare, _layer(name), found)))
        _backward(dataclasses.replace(policy, kernels="torch"))
    finally:
        for hook in hooks:
            hook.remove()
        policy.model.zero_grad()
    ratios = [errors[layer] / length for layer, length in lengths.items() if length]
    return float(np.sqrt(np.max(ratios, initial=0)))


def _layer(name: str) -> str:
    """Its number. All weights outside the layers count as one more."""
    return next((part for part in name.split(".") if part.isdecimal()), "")


def _backward(policy: Policy) -> None:
    encode = functools.partial(policy.tokenizer.encode, add_special_tokens=False)
    root = Segment(np.array(encode(_PROMPT), np.int32))
    answers = [Segment(np.array(encode(text), np.int32), root) for text in _ANSWERS]
    tokens = torch.from_numpy(np.concatenate([answer.tokens for answer in answers])).long()
    targets = Targets(tokens, torch.ones(len(tokens)), Truncation())

    def loss(hidden: Tensor) -> Tensor:
        return policy.head.loss(hidden[-len(tokens) :], targets, lambda logprobs, _: logprobs.sum())

    plan = Packed(root.walk(), policy.device)
    policy.forward(plan.tokens, plan.positions, plan, loss).backward()
