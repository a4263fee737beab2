"""The start-up check finds the faults that `benchmarks/rounding.py` measures."""

import functools
import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import looping
import pytest
import rounding
import tiny
import torch
from safetensors.torch import load_file
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rollwise import RollwiseError
from rollwise.backends import choice
from rollwise.backends.cpu import machine_cache
from rollwise.backends.cpu import runners as cpu
from rollwise.backends.cpu.fused import elementwise
from rollwise.backends.cpu.native import library
from rollwise.backends.flat import Flat
from rollwise.backends.kv_cache import KVShape
from rollwise.backends.stock.attention import IMPLEMENTATION
from rollwise.backends.stock.packed import Packed
from rollwise.cli import main
from rollwise.inference.startup import load_policy
from rollwise.models.settings import EngineSettings, LoraSettings

pytestmark = pytest.mark.usefixtures("no_report")

FAULTS = rounding.DECODE_FAULTS | rounding.TREE_FAULTS
OUTLIER = 6000


def is_flat(policy):
    return policy.backend == Flat()


@pytest.fixture
def broken_native(model_folder):
    if "native" not in choice.available(load_policy(model_folder(), EngineSettings(device="cpu"))):
        pytest.skip("there is no C compiler with OpenMP")
    return rounding.scaled(cpu.NativeDecode, 0.9)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_fault_leads_to_the_flat_path_and_rounding_does_not(model_folder, monkeypatch, caplog, fault, dtype):
    monkeypatch.setattr(library, "_build", lambda *_: None)
    with FAULTS[fault]() if fault else nullcontext():
        policy = load_policy(model_folder(), EngineSettings(device="cpu", dtype=dtype), LoraSettings())
    assert is_flat(policy) == bool(fault) == ("flat path" in caplog.text)
    assert ("a decode step's" in caplog.text) == (fault in rounding.DECODE_FAULTS)
    assert ("on a tree differ" in caplog.text) == (fault in rounding.TREE_FAULTS)


@pytest.mark.parametrize("fault", [None, "decode: first page lost", "decode: newest key unseen", *rounding.TREE_FAULTS])
def test_weights_in_bfloat16_are_checked_too(model_folder, fault):
    with FAULTS[fault]() if fault else nullcontext():
        assert is_flat(load_policy(model_folder(), EngineSettings(device="cpu", dtype="bfloat16"))) == bool(fault)


def test_kernels_that_fail_give_way_to_the_next_unless_they_were_asked_for(broken_native, model_folder, caplog):
    with broken_native:
        policy = load_policy(model_folder(), EngineSettings(device="cpu"))
        assert (
            not is_flat(policy)
            and policy.backend.name in ("onednn", "torch")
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
    assert load_policy(model_folder(), EngineSettings(device="cpu"), LoraSettings()).backend.name == "native"
    assert "a layer's gradient differs" in caplog.text


def test_so_is_one_in_the_stock_backends_attention(model_folder, monkeypatch, caplog):
    attend = Packed.attend
    monkeypatch.setattr(Packed, "attend", lambda self, query, key, *rest: attend(self, query, key.detach(), *rest))
    policy = load_policy(model_folder("phi"), EngineSettings(device="cpu", kernels="torch"), LoraSettings())
    assert is_flat(policy) and "a layer's gradient differs" in caplog.text
    assert all(weight.requires_grad and weight.grad is None for weight in policy.model.parameters())


def test_integers_give_way_where_only_later_layers_have_outlier_channels(library, tmp_path, monkeypatch, caplog):
    def kernels_of_a_run(name):
        looping.train(folder, tmp_path / name, steps=1)
        return json.loads((tmp_path / name / "run.json").read_text())["kernels"]

    monkeypatch.setattr(choice, "rounding_pays", lambda *_: True)  # as it does on a large model
    folder = tiny.save_model("llama", tmp_path / "model")
    assert kernels_of_a_run("even") == "fused-int16"
    model = tiny.stock_model(folder)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data[0] *= OUTLIER
    mlp.down_proj.weight.data[:, 0] /= OUTLIER
    model.save_pretrained(folder)
    assert kernels_of_a_run("outliers") == "fused"
    assert "'fused-int16' fail the start-up check, so 'fused' sample: a layer's gradient differs" in caplog.text


def test_an_unknown_argument_of_attention_leads_to_the_flat_path(tmp_path, monkeypatch, caplog):
    """Doge's attention takes a learned mask, which starts out the same everywhere, and so passes any comparison."""
    monkeypatch.setitem(tiny.FAMILIES, "doge", {})
    assert is_flat(load_policy(tiny.save_model("doge", tmp_path), EngineSettings(device="cpu")))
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


def test_a_truncated_library_in_the_cache_is_built_again(broken_native, model_folder, tmp_path, monkeypatch):
    whole = Path(library.compiled([KVShape(2, 8, 8)])._name)
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:5000])
    shutil.copy(whole.with_suffix(".sha256"), tmp_path)
    monkeypatch.setattr(machine_cache, "_folder", lambda: tmp_path)
    compiler = SimpleNamespace(run=lambda command, **_: shutil.copy(whole, command[-2]))  # it takes no time
    monkeypatch.setattr(library, "subprocess", compiler)
    monkeypatch.setattr(library, "_build", functools.cache(library._build.__wrapped__))
    looping.train(model_folder(), tmp_path / "run", steps=1, **{"engine.kernels": "native"})
    assert (tmp_path / whole.name).read_bytes() == whole.read_bytes()
