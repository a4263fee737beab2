"""Which kernels a policy takes. Processors differ, so a measurement at the first start decides."""

import logging
from collections.abc import Collection

import torch

from rollwise.errors import RollwiseError
from rollwise.inference.runners.base import ModelRunner
from rollwise.inference.runners.cpu import FusedRunner, NativeRunner, OneDnnRunner
from rollwise.inference.runners.cuda.runner import RUNNERS as CUDA_RUNNERS
from rollwise.inference.runners.timing import fastest, is_worth_timing
from rollwise.models.fused.decoder import is_fusable
from rollwise.models.fused.matmuls import MATMULS
from rollwise.models.native import library
from rollwise.models.policy import Policy

log = logging.getLogger(__name__)

RUNNERS: dict[str, type[ModelRunner]] = {
    **CUDA_RUNNERS,
    "native": NativeRunner,
    "onednn": OneDnnRunner,
    "torch": ModelRunner,
} | dict.fromkeys(MATMULS, FusedRunner)

_IN_C = ("native", "fused-int16")
_ROUNDING = {"fused-int16": ["avx2"], "fused-bfloat16": ["avx512_bf16", "amx_bf16", "bf16"]}  # and what they need


def available(policy: Policy) -> list[str]:
    """The best first, on most machines."""
    plain = _is_plain(policy)
    fusable = plain and not policy.settings.shard and is_fusable(policy.model)
    built = plain and library.compiled(policy.shapes)
    onednn = torch.backends.mkldnn.is_available()
    present = {
        **{name: runner.serves(policy) for name, runner in CUDA_RUNNERS.items()},
        "fused-int16": fusable and built,
        "fused": fusable,
        "fused-onednn": fusable and onednn,
        "fused-bfloat16": fusable,
        "native": built and not policy.has_sinks,
        "onednn": plain and onednn,
        "torch": True,
    }
    return [name for name, usable in present.items() if usable]


def choose(policy: Policy, earlier: str | None = None, without: Collection[str] = ()) -> str | None:
    """The `earlier` ones, or else the fastest; None only if `without` leaves none."""
    wanted = policy.settings.kernels
    names = [name for name in available(policy) if name not in without]
    unbuilt = library.build_failure(policy.shapes) if _is_plain(policy) else None
    if wanted in _IN_C and unbuilt:
        raise RollwiseError(f"engine.kernels is {wanted}, and they cannot be built: {unbuilt}")
    if wanted not in ("auto", *names):
        raise RollwiseError(f"engine.kernels is {wanted}, and this machine and model allow {', '.join(names)}.")
    if wanted != "auto":
        return wanted
    if earlier in names:
        return earlier
    names = [name for name in names if name not in _ROUNDING or _rounding_pays(policy, name)]
    if not names:
        return None
    chosen = _best(policy, names)
    if earlier:
        log.warning("The run had the kernels '%s', which cannot be used here. Its rounding will differ.", earlier)
    elif unbuilt and not without:
        log.warning(
            "The native kernels cannot be built, so '%s' sample, which round differently and may be slower. "
            "Name a C compiler with OpenMP in CC, or set engine.kernels to %s. The cause: %s",
            *(chosen, chosen, unbuilt),
        )
    return chosen


def _is_plain(policy: Policy) -> bool:
    return not policy.flat and policy.device.type == "cpu" and policy.dtype == torch.float32


def _rounding_pays(policy: Policy, name: str) -> bool:
    """Only with instructions for that type, on a model whose matmuls matter, and unless float32 was asked for."""
    return _has_instructions(name) and policy.settings.dtype == "auto" and is_worth_timing(policy)


def _has_instructions(name: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, _ROUNDING[name]))


def _best(policy: Policy, names: list[str]) -> str:
    names = [name for name in names if name in MATMULS] or names
    if len(names) == 1 or not is_worth_timing(policy):
        return names[0]
    return fastest(policy, {name: RUNNERS[name] for name in names})
