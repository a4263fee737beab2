"""The estimate of memory, against the tensors that a learner really holds; and the recipes for GPUs."""

import json
import re
from pathlib import Path

import looping
import memory
import numpy as np
import pytest
import tiny
import torch

from rollwise.backends.memory import activation_bytes, cached_bytes, copied_key_bytes
from rollwise.backends.stock import packed
from rollwise.backends.stock.packed import Packed
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.inference.startup import load_policy
from rollwise.learner.learner import Learner
from rollwise.models.loading import outline
from rollwise.models.memory import GIB, Machine
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.sources import load_config
from rollwise.training.estimate import estimate
from rollwise.training.footprint import footprint
from rollwise.tree import Segment

RECIPES = Path(__file__).parents[2] / "recipes"
DELTA_HEADS = {"head_dim": 32, "linear_num_key_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}


def config_of(settings):
    return Config.build({"model": "m", "data": "d"} | settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"loss.kl": 0.1}),
        ("llama", {"optim.state": "8bit"}),
        ("llama", {"lora.rank": 4, "lora.modules": ["q_proj"], "engine.dtype": "bfloat16"}),
        ("llama", {"lora.rank": 4, "lora.four_bit": True}),
        ("qwen3_moe", {"lora.rank": 4}),
    ],
)
def test_weights_gradients_and_moments_are_counted_as_they_are_held(tmp_path, monkeypatch, family, settings):
    held, step = {}, Learner._step

    def watched(self, *given):
        step(self, *given)
        models = self.policy.model, self._reference.model
        scales = [module._scales.absmax for module in models[0].modules() if hasattr(module, "_scales")]
        held["weights"] = sum(w.nbytes for w in {*models[0].parameters(), *models[1].parameters(), *scales})
        held["gradients"] = sum(weight.grad.nbytes for weight in self.policy.trainable().values())
        held["moments"] = sum(tensor.nbytes for name, tensor in self.optimizer.state().items() if "qmap" not in name)

    monkeypatch.setattr(Learner, "_step", watched)
    model = tiny.save_model(family, tmp_path / "model", intermediate_size=256)
    looping.train(model, tmp_path / "run", steps=1, **settings)
    config = config_of(settings | {"engine.device": "cpu"})
    counted = footprint(config, outline(load_config(model), False), Machine.here(config.engine), 1)
    assert {name: getattr(counted, name) for name in held} == pytest.approx(held, rel=0.01)


@pytest.mark.parametrize(
    ("family", "changes", "rank", "dtype"),
    [
        ("qwen2", {}, 0, torch.bfloat16),
        ("qwen2", {}, 2, torch.bfloat16),
        ("qwen3", {"head_dim": 26}, 0, torch.bfloat16),
        ("qwen3", {"head_dim": 26}, 2, torch.bfloat16),
        ("qwen3_moe", {"head_dim": 32, "num_experts_per_tok": 8, "num_experts": 16}, 0, torch.float32),
        ("qwen3_5_text", DELTA_HEADS, 0, torch.bfloat16),
        ("granitemoehybrid", {"shared_intermediate_size": 512, "mamba_d_head": 32}, 0, torch.bfloat16),
        ("lfm2", {"block_auto_adjust_ff_dim": False}, 0, torch.bfloat16),
    ],
)
def test_activations_under_autocast_are_counted_as_autograd_keeps_them(tmp_path, family, changes, rank, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "moe_intermediate_size": 48, "num_attention_heads": 8}
    model = tiny.save_model(family, tmp_path, initializer_range=0.02, **sizes | changes)
    policy = load_policy(model, EngineSettings(device="cpu", dtype="bfloat16"), LoraSettings(rank=rank))

    def kept(tokens):
        saved, packed = [], Packed([Segment(np.ones(tokens + 1, np.int32))], policy.device)
        plan = policy.backend.plan(policy, packed)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()), lambda _: None):
            policy.backend.forward(policy, packed.tokens, packed.positions, plan, lambda h: h)
        return sum({storage.data_ptr(): storage.nbytes() for storage in saved}.values())

    assert activation_bytes(policy.model.config, dtype) == pytest.approx((kept(32) - kept(16)) / 16 / 2, rel=0.15)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "lfm2", "qwen3_5_text", "granitemoehybrid"])
def test_the_cache_is_counted_as_the_layers_fill_it(model_folder, family):
    layers = load_policy(model_folder(family), EngineSettings(device="cpu")).backend.layers
    counted = cached_bytes(outline(load_config(model_folder(family)), False), torch.float32)
    assert counted == (layers.bytes_per_token(torch.float32), layers.state_bytes)


def test_masked_attention_on_a_gpu_is_counted_with_its_copies_of_keys(tmp_path, monkeypatch):
    """With a key head for each query head and a GPU's blocks, a CPU makes the same copies."""
    monkeypatch.setitem(packed._SMALLEST_BLOCK, "cpu", packed._SMALLEST_BLOCK["cuda"])
    model = tiny.save_model("qwen2", tmp_path, num_key_value_heads=4)
    policy = load_policy(model, EngineSettings(device="cpu", dtype="float16"), LoraSettings())

    def kept(tokens):
        """By each of two layers, without the masks, which are counted apart."""
        saved, plan = [], Packed([Segment(np.ones(tokens + 1, np.int32))], policy.device)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()), lambda _: None):
            policy.backend.forward(policy, plan.tokens, plan.positions, plan, lambda h: h)
        masks = {mask.data_ptr() for mask in plan._masks[None]}
        return sum({each.data_ptr(): each.nbytes() for each in saved if each.data_ptr() not in masks}.values()) / 2

    in_one_block = (kept(32) - kept(16)) / 16
    copies = (kept(3000) - kept(16)) / (3000 - 16) - in_one_block
    assert copied_key_bytes(policy.model.config, torch.float16, 3000) == pytest.approx(copies, rel=0.2)


def test_what_is_split_or_leaves_the_gpu_is_not_counted():
    model = outline(memory.CARDS[-1][1], False)
    count = model.num_parameters()

    def per_weight(ranks, **settings):
        config = config_of({"engine.shard": True} | settings)
        return (estimate(config, model, 9, Machine.gpu(config.engine, 80), ranks).resident - 0.6 * GIB) / count

    served = {"vllm.command": "vllm serve"}
    assert per_weight(8) == per_weight(16, **{"engine.shard_size": 8}) == pytest.approx(2 + 12 / 8)
    assert per_weight(8, **{"loss.kl": 0.1, "optim.state": "offloaded"}) == pytest.approx(2 + 6 / 8)
    assert per_weight(8, **served) == pytest.approx(12 / 8)
    assert per_weight(8, **served | {"lora.rank": 8}) == pytest.approx(2 / 8, rel=0.02)


@pytest.mark.parametrize("card", [card for card in memory.CARDS if not card[-1]], ids=lambda card: card[0])
def test_a_recipe_fits_its_gpus_with_the_peak_that_the_docs_give(card, tmp_path, capsys):
    name, shape, ranks, gib, _ = card
    shape.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "1" * 430, "answer": "1"}))  # near the limit
    flags = ["--model", str(tmp_path), "--data", str(data), "--ranks", str(ranks), "--gpu-gb", str(gib)]
    assert main(["train", str(RECIPES / f"{name}.yaml"), "--dry-run", *flags]) == 0
    peak = re.search(r"peak memory: ([\d.]+)", capsys.readouterr().out)[1]
    row = re.search(rf"\| `{name}` .* ([\d.]+) \|", (RECIPES.parent / "docs/scaling.md").read_text("utf-8"))
    assert float(peak) == pytest.approx(float(row[1]), abs=0.2)


def test_a_small_card_is_taken_for_one_without_bfloat16(tmp_path, capsys):
    name, shape, *_ = memory.CARDS[0]
    shape.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    flags = ["--model", str(tmp_path), "--data", looping.write_rows(tmp_path / "rows.jsonl"), "--gpu-gb", "15"]

    def dry_run(*more):
        status = main(["train", str(RECIPES / f"{name}.yaml"), "--dry-run", *flags, *more])
        said = capsys.readouterr().out
        return status, re.search(r"peak memory: ([\d.]+)", said)[1], said

    status, peak, said = dry_run()
    assert (status, peak) == dry_run("--engine.dtype", "float16")[:2]
    assert float(peak) < float(dry_run("--engine.dtype", "float32")[1]) - 7  # two bytes of each weight
    assert f"A newer one takes {dry_run('--engine.dtype', 'bfloat16')[1]} GiB" in said
