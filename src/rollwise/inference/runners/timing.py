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

from rollwise.inference.runners.base import ModelRunner
from rollwise.inference.runners.linears import Matmul, linears_of
from rollwise.models.arena import Arena
from rollwise.models.fused.matmuls import MATMULS, SMALLEST
from rollwise.models.fused.projection import Projection
from rollwise.models.machine_cache import cache_file
from rollwise.models.native.library import compiled
from rollwise.models.policy import Policy

_TIMED = 2**24  # weights, enough to overflow the processor's caches as a model does
_DECODED = 32  # rows of a decode step
_STEPS = 8
_CLEARLY = 1.3  # a smaller lead may be noise, and two machines of one kind should choose alike

Work = Callable[[], None]


def is_worth_timing(policy: Policy) -> bool:
    return policy.device.type == "cpu" and sum(linear.weight.numel() for linear in _large(policy)) >= _TIMED


def fastest(policy: Policy, runners: Mapping[str, type[ModelRunner]]) -> str:
    """The first that is not clearly slower than the fastest."""
    linears = _large(policy)
    totals = itertools.accumulate(linear.weight.numel() for linear in linears)
    linears = linears[: sum(total < _TIMED for total in totals) + 1]
    shapes = [tuple(linear.weight.shape) for linear in linears]
    library = compiled(policy.shapes)
    built = library and Path(library._name).name  # which stands for its sources and flags
    remembered = cache_file(".kernels", list(runners), shapes, built, torch.get_num_threads())
    if remembered.exists() and (name := remembered.read_text("ascii", "replace")) in runners:
        return name
    seconds = _timed({name: _work(policy, name, runner, linears) for name, runner in runners.items()})
    name = next(name for name in runners if seconds[name] <= _CLEARLY * min(seconds.values()))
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


def _work(policy: Policy, name: str, runner: type[ModelRunner], linears: Sequence[nn.Linear]) -> Work:
    if name not in MATMULS:
        return functools.partial(_decoding, runner(policy).matmul() or F.linear, linears)
    matmul = MATMULS[name](Arena.shared(), compiled(policy.shapes))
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
