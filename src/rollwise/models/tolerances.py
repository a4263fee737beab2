"""How far rounding parts two computations of the same log-probs, as a mean absolute difference.

The figures for bfloat16 come from `benchmarks/rounding.py`. Beside each is the largest gap that it finds without
a fault, on SmolLM2-135M-Instruct.
"""

import dataclasses

import torch

from rollwise.models.policy import Policy

TREE = 0.2  # 0.14, and at least 0.23 with a fault
DECODE = 0.25  # 0.13, and at least 0.35 with a fault
SERVER = 0.15  # 0.04 against float32; another engine adds rounding of its own
GRADIENT = 0.08  # 0.04; this one is a relative error, beyond that of masked attention

_SAMPLED = 0.1  # 0.05, since sampled tokens are likelier than random ones
_ONE_TOKEN = 0.3  # 0.25; it is added over the root of their number, since a mean of few tokens scatters
_ONE_UPDATE = 0.15  # 0.05 at lr 3e-5; it is added for tokens that were sampled one step earlier
_FLOAT32 = 1e-3
_INT16 = 0.05  # 0.005
# The relative error of the worst layer's gradient: 0.017 and 0.045, and for the base model 0.017 and 0.086.
_ROUNDED_MATMULS = {"fused-int16": 0.03, "fused-bfloat16": 0.1}
_TF32 = 0.01  # where products in float32 may take that shortcut


def start_up_trials(policy: Policy, in_bfloat16: float) -> list[tuple[Policy, float]]:
    """The policy in each precision that the start-up check runs it in, with the tolerance.

    A small fault hides in bfloat16's rounding, so weights that are in float32 are also checked in it.
    """
    if policy.kernels in _ROUNDED_MATMULS:
        tolerance = policy.settings.largest_gap or (in_bfloat16 if policy.rounds_coarsely else _INT16)
        return [(dataclasses.replace(policy, kernels="fused"), _FLOAT32), (policy, tolerance)]
    if policy.dtype == torch.float32:
        return [(policy, _FLOAT32)]
    trials = [(policy, policy.settings.largest_gap or in_bfloat16)]
    if all(weight.dtype == torch.float32 for weight in policy.model.parameters()):
        trials.append((dataclasses.replace(policy, dtype=torch.float32, varlen=False), _TF32))
    return trials


def gradient_tolerance(policy: Policy) -> float:
    return _ROUNDED_MATMULS.get(policy.kernels, _FLOAT32)


def sampled_tolerance(tokens: float, *, mismatched: bool, stale: bool, kernels: str = "torch") -> float:
    """For the gap between sampler and learner over this many tokens."""
    if not mismatched:
        return _INT16 if kernels == "fused-int16" else _TF32
    return float(_SAMPLED + _ONE_TOKEN * tokens**-0.5 + stale * _ONE_UPDATE)
