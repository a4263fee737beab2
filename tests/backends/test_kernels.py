"""How kernels are chosen, remembered and replaced."""

import json

import looping
import numpy as np
import pytest

from rollwise import RollwiseError
from rollwise.backends import choice
from rollwise.backends.cpu import runners as cpu
from rollwise.backends.cpu import timing
from rollwise.inference.startup import load_policy
from rollwise.models.settings import EngineSettings, LoraSettings


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")


@pytest.fixture
def measured(library, monkeypatch, tmp_path):
    """Makes a tiny model worth timing, on a processor with every instruction. Returns the seconds to report."""
    seconds, timed = {}, timing._timed
    monkeypatch.setattr(timing, "SMALLEST", 0)
    monkeypatch.setattr(timing, "_TIMED", 4000)
    monkeypatch.setattr(timing, "_timed", lambda works: {name: seconds.pop(name) for name in timed(works)})
    monkeypatch.setattr(timing, "cache_file", lambda suffix, *inputs: tmp_path / f"{hash(repr(inputs))}{suffix}")
    monkeypatch.setattr(timing, "_has_instructions", lambda name: True)
    return seconds


def test_damaged_weights_do_not_pass_through_native_attention(library, model_folder, tmp_path, monkeypatch):
    attend = cpu.NativeDecode.attend
    monkeypatch.setattr(choice, "find_fault", lambda _: None)  # the damage comes later
    monkeypatch.setattr(cpu.NativeDecode, "attend", lambda self, query, *rest: attend(self, query * np.nan, *rest))
    with pytest.raises(RollwiseError, match="logits are not finite"):
        looping.train(model_folder(), tmp_path, steps=1)


@pytest.mark.parametrize(
    ("family", "dtype", "seconds", "chosen"),
    [
        ("llama", "auto", {"fused-int16": 1.2, "fused": 2, "fused-onednn": 2, "fused-bfloat16": 1}, "fused-int16"),
        ("llama", "auto", {"fused-int16": 2, "fused": 4, "fused-onednn": 4, "fused-bfloat16": 1}, "fused-bfloat16"),
        ("llama", "float32", {"fused": 2, "fused-onednn": 1}, "fused-onednn"),
        ("phi", "auto", {"native": 1.2, "onednn": 1, "torch": 2}, "native"),
        ("phi", "auto", {"native": 3, "onednn": 3, "torch": 1}, "torch"),
    ],
)
def test_a_clear_lead_decides_and_is_remembered(measured, model_folder, family, dtype, seconds, chosen):
    measured.update(seconds)
    for _ in range(2):  # a second measurement would find no seconds left
        assert load_policy(model_folder(family), EngineSettings(device="cpu", dtype=dtype)).backend.name == chosen
        assert not measured


def test_a_small_model_stays_in_float32_and_a_sharded_one_stock(model_folder):
    assert load_policy(model_folder(), EngineSettings(device="cpu")).backend.name == "fused"
    assert load_policy(model_folder(), EngineSettings(device="cpu", shard=True), LoraSettings()).backend.name != "fused"


def test_a_model_with_a_hook_is_not_fused(model_folder):
    policy = load_policy(model_folder(), EngineSettings(device="cpu"))
    policy.model.get_decoder().layers[1].register_forward_hook(lambda *_: None)
    assert policy.backend.name == "fused" and "fused" not in choice.available(policy)


def test_a_resumed_run_keeps_its_kernels(model_folder, tmp_path):
    looping.train(model_folder(), tmp_path, steps=1, **{"engine.kernels": "torch"})
    looping.train(model_folder(), tmp_path, steps=2, resume=True)
    assert json.loads((tmp_path / "run.json").read_text())["kernels"] == "torch"


def test_without_a_compiler_other_kernels_serve(no_compiler, model_folder, caplog):
    policy = load_policy(model_folder(), EngineSettings(device="cpu"))
    assert choice.next_to_try(policy, earlier="native").name == policy.backend.name == "fused"
    assert "rounding will differ" in caplog.text
    with pytest.raises(RollwiseError, match=r"engine\.kernels is native"):
        load_policy(model_folder(), EngineSettings(device="cpu", kernels="native"))


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "no-such-compiler"),
        ("sh -c 'echo no OpenMP >&2; exit 3'", "status 3. no OpenMP"),
        ("'", "quot"),
    ],
)
def test_a_failed_build_is_named_with_its_cause(no_compiler, model_folder, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    load_policy(model_folder(), EngineSettings(device="cpu", kernels="torch"))
    assert not caplog.text
    policy = load_policy(model_folder(), EngineSettings(device="cpu"))
    assert f"cannot be built, so '{policy.backend.name}' sample" in caplog.text and cause in caplog.text
    with pytest.raises(RollwiseError, match=cause):
        load_policy(model_folder(), EngineSettings(device="cpu", kernels="native"))
