"""Timing the matmuls of several kernels on a model's own weights. The result is kept for the next start."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from rollwise.backends.base import Backend, Policy
from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.backend import FewRows, Fused
from rollwise.backends.cpu.fused.matmuls import MATMULS, SMALLEST
from rollwise.backends.cpu.fused.projection import Projection
from rollwise.backends.cpu.machine_cache import cache_file
from rollwise.backends.cpu.native.library import compiled
from rollwise.backends.cpu.runners import Matmul
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.linears import linears_of

_TIMED = 2**24  # weights, enough to overflow the processor's caches as a model does
_DECODED = 32  # rows of a decode step
_STEPS = 8
_INSTRUCTIONS = {"fused-int16": ["avx2"], "fused-bfloat16": ["avx512_bf16", "amx_bf16", "bf16"]}  # any one serves
_CLEARLY = 1.3  # a smaller lead may be noise, and two machines of one kind should choose alike

Work = Callable[[], None]


def rounding_pays(policy: Policy, name: str) -> bool:
    """Matmuls in 16 bits need instructions for that type, a model whose matmuls matter, and no wish for float32."""
    if name not in _INSTRUCTIONS:
        return True
    return _has_instructions(name) and policy.settings.dtype == "auto" and _is_worth_timing(policy)


def fastest(policy: Policy, backends: Sequence[Backend]) -> Backend:
    """The first that is not clearly slower than the fastest. Any fused one beats the others."""
    backends = [backend for backend in backends if isinstance(backend, Fused)] or backends
    if len(backends) == 1 or not _is_worth_timing(policy):
        return backends[0]
    by_name = {backend.name: backend for backend in backends}
    return by_name[_fastest(policy, by_name)]


def _has_instructions(name: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS[name]))


def _is_worth_timing(policy: Policy) -> bool:
    return policy.device.type == "cpu" and sum(linear.weight.numel() for linear in _large(policy)) >= _TIMED


def _fastest(policy: Policy, backends: Mapping[str, Backend]) -> str:
    assert isinstance(policy.backend, Stock)
    linears = _large(policy)
    totals = itertools.accumulate(linear.weight.numel() for linear in linears)
    linears = linears[: sum(total < _TIMED for total in totals) + 1]
    shapes = [tuple(linear.weight.shape) for linear in linears]
    library = compiled(policy.backend.layers.shapes)
    built = library and Path(library._name).name  # which stands for its sources and flags
    remembered = cache_file(".kernels", list(backends), shapes, built, torch.get_num_threads())
    if remembered.exists() and (name := remembered.read_text("ascii", "replace")) in backends:
        return name
    seconds = _timed({name: _work(backend, linears) for name, backend in backends.items()})
    name = next(name for name in backends if seconds[name] <= _CLEARLY * min(seconds.values()))
    with contextlib.suppress(OSError):  # on a full disk, the next start measures again
        remembered.write_text(name)
    return name


def _large(policy: Policy) -> list[nn.Linear]:
    return [linear for linear in linears_of(policy) if linear.weight.numel() >= SMALLEST]


def _decoding(matmul: Matmul, linears: Sequence[nn.Linear]) -> None:
    for linear in [*linears] * _STEPS:
        matmul(torch.ones(_DECODED, linear.in_features), linear.weight)


def _decoding_and_learning(projections: Mapping[Projection, int]) -> None:
    """Each projection comes with the width of its input."""
    for projection, width in [*projections.items()] * _STEPS:
        projection.forward(torch.ones(_DECODED, width))
    for projection, width in projections.items():
        projection.input_gradient(projection.forward(torch.ones(_STEPS * _DECODED, width)), projection.transposed())


def _work(backend: Backend, linears: Sequence[nn.Linear]) -> Work:
    if not isinstance(backend, Fused):
        return functools.partial(_decoding, backend.matmul() if isinstance(backend, FewRows) else F.linear, linears)
    matmul = MATMULS[backend.name](Arena.shared(), compiled(backend.layers.shapes))
    projections = {Projection([linear], matmul): linear.in_features for linear in linears}
    for projection in projections:
        projection.refresh()
    return functools.partial(_decoding_and_learning, projections)


@torch.no_grad()
def _timed(works: Mapping[str, Work]) -> dict[str, float]:
    """The best of three rounds, in turns, so that a busy moment spoils none alone."""
    seconds = dict.fromkeys(works, float("inf"))
    for name in [*works] * 3:
        began = time.perf_counter()
        works[name]()
        seconds[name] = min(seconds[name], time.perf_counter() - began)
    return seconds
