"""Model folders as people have them."""

import json
import shutil

import pytest
import tiny
from looping import train

from rollwise import RollwiseError
from rollwise.backends.flat import Flat
from rollwise.cli import main
from rollwise.inference.startup import load_policy
from rollwise.models.settings import EngineSettings


@pytest.fixture
def copy(model_folder, tmp_path):
    return shutil.copytree(model_folder("qwen2"), tmp_path / "copy")


def test_contradictory_generation_defaults_do_not_cost_the_trained_model(copy, tmp_path):
    (copy / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    model = train(copy, tmp_path / "run", steps=1).model
    assert json.loads((model / "generation_config.json").read_text())["eos_token_id"]


def test_cut_weights_and_a_missing_tokenizer_are_named(copy, tmp_path):
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(RollwiseError, match="Cannot load the model"):
        train(copy, tmp_path / "a")
    for path in copy.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(RollwiseError, match="tokenizer"):
        train(copy, tmp_path / "b")


def test_a_misspelt_module_is_refused(model_folder, tmp_path):
    with pytest.raises(RollwiseError, match=r"no 'v_prj'\. Did you mean 'v_proj'"):
        train(model_folder(), tmp_path / "b", lora={"rank": 2, "modules": ["q_proj", "v_prj"]})


def test_an_adapter_can_lie_on_an_adapter(model_folder, tmp_path):
    model = model_folder()
    for name in ("first", "second"):
        run = train(model, tmp_path / name, steps=2, lora={"rank": 2, "modules": ["all-linear"]}).folder
        model = tmp_path / f"{name}-adapter"
        assert main(["export", str(run), "--adapter", "--out", str(model)]) == 0  # which checks the log-probs


def test_longrope_is_held_to_its_short_context(tmp_path):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 4.0, "rope_theta": 1e4}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    model = tiny.save_model("llama", tmp_path / "model", rope_parameters=rope, max_position_embeddings=128)
    with pytest.raises(RollwiseError, match="32"):
        train(model, tmp_path / "run", max_tokens=40, steps=1)
    assert train(model, tmp_path / "run", max_tokens=20, steps=1).metrics


def test_a_window_that_only_the_stock_mask_knows_takes_the_flat_path(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(tiny.FAMILIES, "phimoe", {"sliding_window": 20, "num_local_experts": 2})
    policy = load_policy(tiny.save_model("phimoe", tmp_path), EngineSettings(device="cpu"))
    assert policy.backend == Flat() and policy.has_experts and "sliding window" in caplog.text
