"""Which backend a policy takes: the fastest that passes the start-up check."""

import dataclasses
import logging
from collections.abc import Collection

from rollwise.backends.base import Backend, Policy
from rollwise.backends.check import cause_of, find_fault
from rollwise.backends.cpu import backend as cpu
from rollwise.backends.cpu.native import library
from rollwise.backends.cpu.timing import fastest, rounding_pays
from rollwise.backends.cuda import backend as cuda
from rollwise.backends.flat import Flat
from rollwise.backends.stock.attention import IMPLEMENTATION
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.layers import observe_layers
from rollwise.errors import RollwiseError
from rollwise.models.vision import TUNED

log = logging.getLogger(__name__)

_IN_C = ("native", "fused-int16")


def choose_backend(policy: Policy, has_pictures: bool) -> str | None:
    """Move a policy from the flat backend to the best; or leave it there, and return any reason but the user's wish."""
    reason = None
    if not policy.settings.flat:
        is_untuned = has_pictures and not policy.vision
        reason = f"pictures are packed only for {' and '.join(TUNED)}" if is_untuned else _take_trees(policy)
    if isinstance(policy.backend, Flat):
        _require_named(policy, [policy.backend.name])
    return reason


def keep_kernels(policy: Policy, earlier: str | None) -> None:
    """Kernels round differently, so a resumed run goes back to its own, if they pass here."""
    if earlier not in (None, policy.backend.name):
        _take_best(policy, earlier)


def available(policy: Policy) -> dict[str, Backend]:
    """By their names, the best first. All have the layers of the policy's present backend, and its attention."""
    present = policy.backend
    if not isinstance(present, Stock):
        return {present.name: present}
    layers = present.layers
    flash = isinstance(present, cuda.Cuda) and present.flash
    plain = cuda.Cuda(layers, flash=True) if flash else Stock(layers)
    return {each.name: each for each in [*cuda.available(policy, layers, flash), *cpu.available(policy, layers), plain]}


def next_to_try(policy: Policy, earlier: str | None = None, failed: Collection[str] = ()) -> Backend | None:
    """The one that the settings name, or the `earlier` one, or else the fastest; None only if all have failed."""
    backends = {name: backend for name, backend in available(policy).items() if name not in failed}
    if policy.settings.kernels != "auto":
        _require_named(policy, backends)
        return backends[policy.settings.kernels]
    if earlier in backends:
        return backends[earlier]
    candidates = [backend for name, backend in backends.items() if rounding_pays(policy, name)]
    if not candidates:
        return None
    chosen = fastest(policy, candidates)
    if earlier:
        log.warning("The run had the kernels '%s', which cannot be used here. Its rounding will differ.", earlier)
    elif not failed and (cause := _build_failure(policy)):
        log.warning(
            "The native kernels cannot be built, so '%s' sample, which round differently and may be slower. "
            "Name a C compiler with OpenMP in CC, or set engine.kernels to %s. The cause: %s",
            *(chosen.name, chosen.name, cause),
        )
    return chosen


def _take_trees(policy: Policy) -> str | None:
    """Give the policy a backend with tree attention; or leave it as it was, and return the reason."""
    try:
        policy.attend_by(IMPLEMENTATION)
        layers = observe_layers(policy)
    except Exception as error:  # there is no telling how an unknown architecture fails
        policy.attend_by(policy.own_attention)
        return cause_of(error)

    policy.backend = Stock(layers)
    flash_fault = None
    if cuda.flash_serves(policy):
        flash = cuda.Cuda(layers, flash=True)
        flash_fault = find_fault(dataclasses.replace(policy, backend=flash))
        if not flash_fault:
            policy.backend = flash
    if reason := _take_best(policy):
        policy.backend = Flat()
        policy.attend_by(policy.own_attention)
    elif flash_fault:
        log.warning(
            "The learner and prefill use masked attention, which is slower than FlashAttention: %s.", flash_fault
        )
    return reason


def _take_best(policy: Policy, earlier: str | None = None) -> str | None:
    """Give the policy the best backend that passes; or leave it as it was, and return why the last one failed."""
    faults: dict[str, str] = {}
    while backend := next_to_try(policy, earlier, faults):
        fault = None if isinstance(backend, Flat) else find_fault(dataclasses.replace(policy, backend=backend))
        if fault is None:
            policy.backend = backend
            for name, cause in faults.items():
                log.warning("The kernels '%s' fail the start-up check, so '%s' sample: %s.", name, backend.name, cause)
            return None
        if backend.name == policy.settings.kernels == Flat.name:  # the flat backend is plain PyTorch too
            return fault
        if backend.name == policy.settings.kernels:
            raise RollwiseError(
                f"engine.kernels is {backend.name}, and they fail the start-up check: {fault}. Unset it."
            )
        faults[backend.name] = fault
    return faults.popitem()[1]


def _require_named(policy: Policy, names: Collection[str]) -> None:
    wanted = policy.settings.kernels
    if wanted in _IN_C and (cause := _build_failure(policy)):
        raise RollwiseError(f"engine.kernels is {wanted}, and they cannot be built: {cause}")
    if wanted not in ("auto", *names):
        raise RollwiseError(f"engine.kernels is {wanted}, and this machine and model allow {', '.join(names)}.")


def _build_failure(policy: Policy) -> str | None:
    """Why the kernels in C cannot be built, if they would serve."""
    if isinstance(policy.backend, Stock) and cpu.serves(policy):
        return library.build_failure(policy.backend.layers.shapes)
    return None
