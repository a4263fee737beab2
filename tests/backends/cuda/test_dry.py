"""A step on fake CUDA tensors, the kernels compiled for real GPUs, and the runner of `make gpu`."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import gpu
import pytest
import torch


def dry_step(changes, *flags):
    """In a process of its own, since Triton either interprets or compiles."""
    if torch.cuda.is_available():
        pytest.skip("it stands in for a GPU")
    command = [sys.executable, Path(gpu.__file__).with_name("dry_gpu.py"), "--changes", json.dumps(changes), *flags]
    return json.loads(subprocess.check_output([*command, "--trained=2"], env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.mark.parametrize(
    ("model", "kinds", "own"),
    [
        ("Qwen3.5-0.8B", ["linear_attention", "full_attention"], {"_convolve", "_recur"}),
        ("Gemma-4-E2B", ["sliding_attention", "full_attention"] * 2, set()),
        ("gpt-oss-20b", ["sliding_attention"], set()),
    ],
)
def test_other_kinds_of_layer_move_little_seldom_wait_and_compile(model, kinds, own):
    changes = {"num_hidden_layers": len(kinds), "layer_types": kinds}
    changes |= {"num_kv_shared_layers": 2} if "Gemma" in model else {}
    lora = ["--lora=2"] if "gpt" in model else []  # the fake operator for experts takes only bfloat16
    report = dry_step(changes, "--model", model, "--tokens=272", "--rows=16", "--compile=80", *lora)
    assert lora or report["learner"]["attention"]["_flash_attention_backward"] == len(kinds) // 2
    assert 1 < report["decode"]["steps"][-1]["times_weights_and_cache"] <= 1.2
    assert report["decode"]["tokens_per_wait"] == 16
    kernels = report["compiled"]["sm80"]
    assert {kernel["name"] for kernel in kernels} == own | {"_store", "_attend", "_merge", "_summarise", "_draw"}
    assert not any(kernel["spilled_bytes"] or kernel["shared_bytes"] > 99 * 1024 for kernel in kernels)


def test_a_step_moves_little_seldom_waits_and_compiles():
    report = dry_step({"num_hidden_layers": 2}, "--tokens=1024")
    assert 1 < report["decode"]["steps"][-1]["times_weights_and_cache"] <= 1.2
    live = (32 * 256 + 256 * 768) * 2 * 4096  # tokens of 32 prompts and 256 answers, in two layers
    assert report["decode"]["steps"][-1]["live_cache_gb"] == pytest.approx(live / 1e9, abs=0.01)
    assert report["decode"]["tokens_per_wait"] == 16
    assert report["graphs_after_two_rollouts"] == 6
    assert report["learner"]["updates"] == 1
    assert report["learner"]["attention"] == {"_flash_attention_forward": 2, "_flash_attention_backward": 2}
    for kernels in (report["compiled"]["sm80"], report["compiled"]["sm90"]):
        names = {"_store", "_attend", "_merge", "_add_norm", "_rotate", "_swiglu", "_summarise", "_draw"}
        assert {kernel["name"] for kernel in kernels} == names and len(kernels) == 11  # none again for a batch size
        assert not any(kernel["spilled_bytes"] for kernel in kernels)
        assert max(kernel["shared_bytes"] for kernel in kernels) < 99 * 1024  # what the smaller cards have
        assert all(k["prefetches"] and k["tensor_cores"] for k in kernels if k["name"] == "_attend")


def raises(bench, figures):
    figures["so far"] = 1
    raise ValueError("no")


def crashes(bench, figures):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(bench, figures):
    figures["so far"] = 2
    bench.is_hanging.set()
    time.sleep(600)


def passes(bench, figures):
    figures["earlier"] = list(bench.report)


def test_make_gpu_goes_on_past_any_failure(tmp_path):
    processes = multiprocessing.get_context("fork")
    bench = types.SimpleNamespace(small=True, folder=tmp_path, report={}, is_hanging=processes.Event())
    plan = [(60, raises, crashes), (0.1, hangs), (60, passes)]
    join = processes.Process.join

    def join_once_it_hangs(process, *seconds):
        if len(bench.report) == 2:  # the stages before it
            bench.is_hanging.wait(60)
        join(process, *seconds)

    with mock.patch.object(processes.Process, "join", join_once_it_hangs):
        assert not gpu.run(plan, bench, tmp_path / "gpu.json", processes, time.monotonic() + 600)
    stages = json.loads((tmp_path / "gpu.json").read_text())["stages"]
    assert [stage["status"] for stage in stages.values()] == ["failed"] * 3 + ["passed"]
    assert (stages["raises"]["error"], stages["raises"]["so far"]) == ("ValueError: no", 1)
    assert "status -9" in stages["crashes"]["error"] and "took over" in stages["hangs"]["error"]
    assert stages["passes"]["earlier"] == ["raises", "crashes", "hangs"] and stages["hangs"]["so far"] == 2
    assert not gpu.run([(60, passes)], bench, tmp_path / "gpu.json", processes, time.monotonic())
    assert bench.report["passes"]["error"] == "no time was left for it"


def test_the_gpu_check_names_all_missing_packages_before_it_imports_any():
    without_packages = [sys.executable, "-I", "-S", gpu.__file__]
    ended = subprocess.run(without_packages, capture_output=True, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert all(name in ended.stderr for name in ("pip install", "'torch>=", "'pydantic>=", "'peft>=", "pytest"))
    assert gpu.missing_packages() == []
