"""The start-up check: the tuned path is used only where it reproduces the stock forward pass."""

import numpy as np
import torch
from torch import Tensor

from rollwise.policy.attention import IMPLEMENTATION, Layer
from rollwise.policy.cache import Shape
from rollwise.policy.drawing import Truncation
from rollwise.policy.head import Targets
from rollwise.policy.model import Policy
from rollwise.policy.packed import Packed
from rollwise.tree import Author, Segment

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # of the mean difference in log-probs


def enable_tree_attention(policy: Policy) -> str | None:
    """Switch the policy to tree attention; or leave it as it was, and return the reason."""
    config = policy.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"

    windowed = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    stock = config._attn_implementation
    try:
        with torch.no_grad():
            reason = _compare(policy, windowed)
    except Exception as error:  # there is no telling how an unknown architecture fails
        reason = f"tree attention failed on it ({type(error).__name__}: {error})"
    if reason:
        policy.shapes = ()
        _attend_by(policy, stock)
    return reason


def _attend_by(policy: Policy, implementation: str) -> None:
    """A vision tower keeps its own attention."""
    policy.model.set_attn_implementation({"text_config": implementation} if policy.processor else implementation)


def _compare(policy: Policy, windowed: bool) -> str | None:
    # Two siblings: a layer that mixes tokens by any means but attention lets the first leak into the second.
    vocabulary = policy.model.get_input_embeddings().num_embeddings
    prompt, *answers = np.random.default_rng(0).integers(vocabulary, size=(3, 8), dtype=np.int32)
    root = Segment(prompt)
    leaves = [Segment(answer, root, Author.POLICY) for answer in answers]
    tokens = torch.from_numpy(np.concatenate(answers)).long().to(policy.device)
    targets = Targets(tokens, torch.ones(len(tokens), device=policy.device), Truncation())
    sequences = [torch.from_numpy(leaf.sequence()[:-1]).long().to(policy.device) for leaf in leaves]
    expected = targets.pick(targets.logprobs(torch.cat([policy.flat_logits(s, 8) for s in sequences])))

    _attend_by(policy, IMPLEMENTATION)
    plan = _Observed([root, *leaves], policy.device)
    found = policy.forward(
        plan.tokens, plan.positions, plan, lambda hidden: policy.head.logprobs(hidden[-len(tokens) :], targets)
    )
    if not plan.shapes:
        return "it does not use the attention interface of transformers"
    if windowed and not plan.windowed:
        return "it does not tell the attention function its sliding window"
    if not (gap := float((found - expected).abs().mean())) <= _TOLERANCE[policy.dtype]:
        return f"its log-probs on a tree differ from the stock model's by {gap:.2g}"
    policy.shapes = tuple(plan.shapes)
    return None


class _Observed(Packed):
    """Notes what each layer asks for, which no configuration states reliably."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        super().__init__(segments, device)
        self.shapes: list[Shape] = []
        self.windowed = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.shapes.append(Shape(key.shape[1], key.shape[2], value.shape[2]))
        self.windowed |= layer.window is not None
        return super().attend(query, key, value, layer)
