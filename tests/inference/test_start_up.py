"""The start-up check finds the faults that `benchmarks/rounding.py` measures."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import looping
import pytest
import rounding
import tiny
import torch
from safetensors.torch import load_file
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.inference.runners import cpu, kernels
from rollwise.inference.startup import load_policy
from rollwise.models import machine_cache
from rollwise.models.attention import IMPLEMENTATION, KVShape
from rollwise.models.fused import elementwise
from rollwise.models.native import library
from rollwise.models.settings import EngineSettings, LoraSettings

FAULTS = rounding.DECODE_FAULTS | rounding.TREE_FAULTS
OUTLIER = 6000


@pytest.fixture
def broken_native(model_folder):
    if "native" not in kernels.available(load_policy(model_folder(), EngineSettings(device="cpu"))):
        pytest.skip("there is no C compiler with OpenMP")
    return rounding.scaled(cpu.NativeDecode, 0.9)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_fault_leads_to_the_flat_path_and_rounding_does_not(model_folder, monkeypatch, caplog, fault, dtype):
    monkeypatch.setattr(library, "_build", lambda *_: None)
    with FAULTS[fault]() if fault else nullcontext():
        policy = load_policy(model_folder(), EngineSettings(device="cpu", dtype=dtype), LoraSettings())
    assert policy.flat == bool(fault) == ("flat path" in caplog.text)
    assert ("a decode step's" in caplog.text) == (fault in rounding.DECODE_FAULTS)


def test_weights_in_bfloat16_are_checked_too(model_folder):
    engine = EngineSettings(device="cpu", dtype="bfloat16")
    assert not load_policy(model_folder(), engine).flat
    with rounding.DECODE_FAULTS["decode: first page lost"]():
        assert load_policy(model_folder(), engine).flat


def test_kernels_that_fail_give_way_to_the_next_unless_they_were_asked_for(broken_native, model_folder, caplog):
    with broken_native:
        policy = load_policy(model_folder(), EngineSettings(device="cpu"))
        assert (
            not policy.flat
            and policy.kernels in ("onednn", "torch")
            and "'fused' fail the start-up check" in caplog.text
        )
        with pytest.raises(RollwiseError, match="fail the start-up check"):
            load_policy(model_folder(), EngineSettings(device="cpu", kernels="native"))


def test_a_resumed_run_does_not_go_back_to_kernels_that_fail(broken_native, model_folder, tmp_path):
    looping.train(model_folder(), tmp_path, steps=1)
    with broken_native:
        looping.train(model_folder(), tmp_path, steps=2, resume=True)
    assert json.loads((tmp_path / "run.json").read_text())["kernels"] in ("onednn", "torch")


def test_a_fault_in_a_backward_kernel_alone_is_found(broken_native, model_folder, monkeypatch, caplog):
    backward = elementwise._Gate.backward
    monkeypatch.setattr(elementwise._Gate, "backward", lambda ctx, outer: backward(ctx, 0.9 * outer))
    assert load_policy(model_folder(), EngineSettings(device="cpu"), LoraSettings()).kernels == "native"
    assert "a layer's gradient differs" in caplog.text


def test_integers_give_way_where_only_later_layers_have_outlier_channels(broken_native, tmp_path):
    model = tiny.stock_model(tiny.save_model("llama", tmp_path))
    engine = EngineSettings(device="cpu", kernels="fused-int16")
    assert load_policy(str(tmp_path), engine, LoraSettings()).kernels == "fused-int16"
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data[0] *= OUTLIER
    mlp.down_proj.weight.data[:, 0] /= OUTLIER
    model.save_pretrained(tmp_path)
    with pytest.raises(RollwiseError, match="a layer's gradient differs"):
        load_policy(str(tmp_path), engine, LoraSettings())


def test_an_unknown_argument_of_attention_leads_to_the_flat_path(tmp_path, monkeypatch, caplog):
    """Doge's attention takes a learned mask, which starts out the same everywhere, and so passes any comparison."""
    monkeypatch.setitem(tiny.FAMILIES, "doge", {})
    assert load_policy(tiny.save_model("doge", tmp_path), EngineSettings(device="cpu")).flat
    assert "takes attention_mask, which tree attention does not know" in caplog.text
    with pytest.raises(NotImplementedError, match="takes position_bias"):
        ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION](*[None] * 5, tree_plan=None, position_bias=torch.zeros(1))


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
def test_recent_families_train_on_the_tuned_path_in_bfloat16(model_folder, tmp_path, caplog, no_report, family):
    data = looping.write_rows(tmp_path / "rows.jsonl")
    assert main(["train", "--model", model_folder(family), "--data", data, "--dry-run"]) == 0
    settings = {"engine.dtype": "bfloat16", "engine.checkpointing": "always", "steps": 1}
    result = looping.train(model_folder(family), tmp_path / "run", **settings)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model_folder(family), result.model))
    assert [name for name in before if "self_attn" in name and before[name].equal(after[name])] == []
    assert "flat path" not in caplog.text and "start-up check" not in caplog.text


def test_a_truncated_library_in_the_cache_is_built_again(broken_native, tmp_path, monkeypatch):
    whole = Path(library.compiled([KVShape(2, 8, 8)])._name)
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:5000])
    shutil.copy(whole.with_suffix(".sha256"), tmp_path)
    monkeypatch.setattr(machine_cache, "_folder", lambda: tmp_path)
    monkeypatch.setattr(library.subprocess, "run", lambda command, **_: shutil.copy(whole, command[-2]))  # in no time
    assert library._build.__wrapped__(8, os.environ.get("CC") or "cc").int16_lines(32) > 0
    assert (tmp_path / whole.name).read_bytes() == whole.read_bytes()
