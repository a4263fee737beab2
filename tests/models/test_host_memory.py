"""Limits on the process, which the cache must stay within."""

import resource
import sys

import psutil
import pytest
from looping import steps, train

from rollwise.backends.stock.runner import StockRunner
from rollwise.models import host_memory
from rollwise.models.memory import GIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")


@pytest.mark.parametrize(("kind", "used"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_a_run_fits_under_ulimit(model_folder, tmp_path, no_report, kind, used):
    train(model_folder(), tmp_path / "imports", steps=1)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + GIB, before[1]))
    try:
        result = train(model_folder(), tmp_path / "limited", steps=1, **{"engine.kernels": "torch"})
    finally:
        resource.setrlimit(kind, before)
    assert steps(result)[0]["updates/taken"] == 1


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": GIB}),
        ("5:cpu:/\n4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_cache_is_a_share_of_a_containers_limit(model_folder, tmp_path, monkeypatch, no_report, membership, files):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "own")
    sizes, prefill = [], StockRunner.prefill

    def watched(runner, spans):
        sizes.append(sum(pool.numel() * pool.itemsize for pools in runner.cache.layers for pool in pools))
        prefill(runner, spans)

    monkeypatch.setattr(StockRunner, "prefill", watched)
    train(model_folder(), tmp_path / "run", steps=1)
    assert max(sizes) == GIB / 4
