"""A mixture of experts through the real loop. Its parity with the stock model is tested with the other families."""

import looping
import pytest
import tiny
import torch
from safetensors.torch import load_file

from rollwise import RollwiseError
from rollwise.inference.startup import load_policy
from rollwise.models.routers import RouterLoss
from rollwise.models.saving import save_for_servers
from rollwise.models.settings import EngineSettings, LoraSettings

GAP = "sampling/sampling_logp_difference/mean"
ATTENTION = {"rank": 2, "modules": ["q_proj", "v_proj"]}


@pytest.mark.parametrize(
    ("lora", "moved"),
    [({}, {"experts", "gate", "q_proj"}), ({"rank": 2}, {"experts", "gate", "q_proj"}), (ATTENTION, {"q_proj"})],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_trains_on_the_tuned_path_and_is_saved_as_it_was_stored(model_folder, tmp_path, caplog, lora, moved, dtype):
    model = model_folder("qwen3_moe")
    result = looping.train(model, tmp_path, steps=2, lr=1e-2, lora=lora, **{"engine.dtype": dtype})
    assert "flat path" not in caplog.text
    assert max(row[GAP] for row in result.metrics) < (1e-4 if dtype == "float32" else 0.05)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model, result.model))
    assert before.keys() == after.keys() and any(".experts.3.up_proj" in name for name in after)  # as vLLM reads them
    changed = [name for name in after if not after[name].bfloat16().equal(before[name].bfloat16())]
    assert {kind for kind in ("experts", "gate", "q_proj") if any(f".{kind}." in name for name in changed)} == moved
    assert tiny.stock_model(result.model).config.model_type == "qwen3_moe"


def test_default_adapters_leave_out_a_router_that_is_a_linear_layer(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "phimoe", {"num_local_experts": 2})
    model = tiny.save_model("phimoe", tmp_path / "model")
    result = looping.train(model, tmp_path / "run", steps=2, lr=1e-2, lora={"rank": 2})
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model, result.model))
    assert any("q_proj" in name and not after[name].equal(before[name]) for name in after)


def test_servers_get_each_expert_under_its_stored_name(model_folder, tmp_path):
    model = model_folder("qwen3_moe")
    save_for_servers(load_policy(model, EngineSettings(device="cpu", dtype="bfloat16"), LoraSettings()), tmp_path)
    stored, served = (load_file(f"{folder}/model.safetensors") for folder in (model, tmp_path))
    torch.testing.assert_close(served, {name: weight.bfloat16() for name, weight in stored.items()}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "asks", "settings", "weight"),
    [
        ("qwen3_moe", True, {"engine.batch_tokens": 1}, 0.5),
        ("qwen3_moe", True, {"engine.flat": True}, 0.5),
        ("gpt_oss", False, {"loss.router_aux": "model", "engine.checkpointing": "never"}, 0.5),
        ("gpt_oss", True, {"loss.router_aux": 2}, 2),
    ],
)
def test_the_routers_loss_is_the_stock_models_on_each_answer(tmp_path, monkeypatch, family, asks, settings, weight):
    model = tiny.save_model(family, tmp_path / "model", output_router_logits=asks, router_aux_loss_coef=0.5)
    sequences = []

    def never(completion_ids, **_):
        sequences.extend(tiny.tokenizer().encode("1+1", add_special_tokens=False) + list(ids) for ids in completion_ids)
        return [0.0] * len(completion_ids)

    gradients = looping.watch_gradients(monkeypatch)
    settings = settings | {"prompts": 1, "steps": 1, "chat.template": "none", "credit.average": "sequence"}
    result = looping.train(model, tmp_path / "run", never, [{"prompt": "1+1", "answer": "2"}], **settings)
    stock = tiny.stock_model(model)
    losses = [stock(torch.tensor([ids[:-1]]), output_router_logits=True).aux_loss for ids in sequences]
    loss = weight * torch.stack(losses).mean()
    loss.backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(stock)) < 1e-4
    assert looping.steps(result)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert tiny.stock_model(result.model).config.output_router_logits == asks


def test_the_routers_loss_is_added_only_where_it_is_asked_for_and_exists(model_folder):
    experts, dense = (tiny.stock_model(model_folder(family)) for family in ("qwen3_moe", "llama"))
    assert RouterLoss.of(experts, None) is RouterLoss.of(dense, "model") is None
    experts.config.output_router_logits = True
    assert RouterLoss.of(experts, 0) is None
    with pytest.raises(RollwiseError, match="no load-balancing loss"):
        RouterLoss.of(dense, 0.1)
