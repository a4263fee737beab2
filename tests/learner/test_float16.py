"""Arithmetic for cards without bfloat16. A CPU has the same range and rounding."""

import shutil

import looping
import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.inference.startup import load_policy
from rollwise.learner.learner import Learner
from rollwise.learner.loss_scale import LossScale
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.memory import choose_dtype
from rollwise.models.saving import weights_fingerprint
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Term

pytestmark = pytest.mark.usefixtures("no_report")


def learner_after_gradient(folder, weight, rank=0, router_aux=0, **engine):
    policy = load_policy(folder, EngineSettings(device="cpu", **{"kernels": "torch"} | engine), LoraSettings(rank=rank))
    segments = [segment for segment in tiny.random_tree(np.random.default_rng(0), 1).walk() if segment.parent]
    for segment in segments:
        segment.logprobs = np.zeros(len(segment.tokens), np.float32)
    learner = Learner(policy, LossSettings(router_aux=router_aux), OptimSettings(), Truncation(), ledger := Ledger())
    assert learner.accumulate([Term(segment, 1, weight, imitated=True) for segment in segments])
    assert ledger["tokens/trained"] == sum(len(segment.tokens) for segment in segments)
    return learner, ledger


@pytest.mark.parametrize(("weight", "overflows"), [(1e-7, False), (10, True)])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"flat": True}), ("qwen3", {"rank": 2}), ("qwen3_moe", {"router_aux": 5})],
)
def test_a_gradient_outside_its_range_is_that_of_float32(model_folder, family, settings, weight, overflows):
    exact, once = learner_after_gradient(model_folder(family), weight, dtype="float32", **settings)
    half, ledger = learner_after_gradient(model_folder(family), weight, dtype="float16", **settings)
    assert tiny.relative_error(tiny.gradient(half.policy.model), tiny.gradient(exact.policy.model)) < 0.03
    assert (ledger["tokens/backward"] > once["tokens/backward"]) == overflows
    assert half.policy.backend.runner(half.policy) or "flat" in settings


def test_without_the_scale_that_gradient_is_lost(model_folder, monkeypatch):
    monkeypatch.setattr("rollwise.learner.loss_scale._FIRST", 1)
    exact, half = (learner_after_gradient(model_folder(), 1e-7, dtype=dtype)[0] for dtype in ("float32", "float16"))
    assert tiny.relative_error(tiny.gradient(half.policy.model), tiny.gradient(exact.policy.model)) > 0.2


def test_the_scale_falls_at_an_overflow_rises_in_calm_and_ignores_other_faults():
    scale = LossScale()
    assert not scale.accept(False) and scale.accept(True) and scale.value == 2**14
    assert [scale.accept(False) for _ in range(8)] == [False] * 7 + [True] and scale.value == 2**14
    assert all(scale.accept(True) for _ in range(100)) and scale.value == 2**15


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_learns_resumes_with_its_scale_and_exports(model_folder, tmp_path, rank):
    settings = {"steps": 12, "samples": 8, "lr": 0.02, "engine.dtype": "float16", "lora.rank": rank}
    settings |= {"checkpoint_every": 10, "checkpoint.keep": None}
    whole = looping.train(model_folder(), tmp_path / "whole", **settings)
    rows = looping.steps(whole)
    assert np.mean([row["reward"] for row in rows[-3:]]) > rows[0]["reward"] + 0.2
    assert not any(row["updates/non_finite"] for row in rows)

    cut = shutil.copytree(whole.folder, tmp_path / "cut")
    for path in (cut / "model", max(cut.glob("checkpoints/step-*"))):
        shutil.rmtree(path)
    resumed = looping.train(model_folder(), cut, resume=True, **settings)
    assert looping.weights(resumed.model).equal(looping.weights(whole.model))
    states = [load_file(max(run.glob("checkpoints/step-*/optimizer*"))) for run in (cut, whole.folder)]
    assert states[0]["loss scale/calm"] > 2
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert main(["export", str(cut), "--out", str(tmp_path / "export")]) == 0


def test_an_old_card_takes_float16_unless_the_family_is_known_to_overflow(monkeypatch):
    def chosen(family, **engine):
        return choose_dtype(EngineSettings(**engine), torch.device("cuda"), transformers.AutoConfig.for_model(family))

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert [chosen("qwen3"), chosen("gemma3"), chosen("qwen3_5")] == [torch.float16, torch.float32, torch.float32]
    assert chosen("qwen3_5", dtype="float16") == torch.float16
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert chosen("qwen3") == chosen("gemma3") == torch.bfloat16


@pytest.mark.parametrize("rank", [0, 2])
def test_another_model_that_overflows_takes_float32_too(model_folder, tmp_path, monkeypatch, caplog, rank):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for kind in ("up", "down"):
        weights[f"model.layers.0.mlp.{kind}_proj.weight"] *= 1000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(RollwiseError, match="overflows in float16"):
        load_policy(str(folder), EngineSettings(device="cpu", dtype="float16"), LoraSettings(rank=rank))

    def on_an_old_card(settings, _, config):
        return choose_dtype(settings, torch.device("cuda"), config)

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr("rollwise.models.loading.choose_dtype", on_an_old_card)
    engine = EngineSettings(device="cpu", kernels="torch")
    assert load_policy(model_folder(), engine, LoraSettings(rank=rank)).dtype == torch.float16
    assert load_policy(str(folder), engine, LoraSettings(rank=rank)).dtype == torch.float32
    assert caplog.text.count("so it runs in float32") == 1


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2)])
def test_weights_in_float32_are_rounded_once_and_keep_their_fingerprint(model_folder, lora):
    half, exact = (
        load_policy(model_folder(), EngineSettings(device="cpu", dtype=dtype, flat=True), lora)
        for dtype in ("float16", "float32")
    )
    for name, weight in half.model.named_parameters():
        assert weight.equal(exact.model.get_parameter(name).to(torch.float32 if "lora" in name else torch.float16))
    assert weights_fingerprint(half) == weights_fingerprint(exact)
