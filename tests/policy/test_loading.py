"""Model folders as people have them."""

import json
import shutil

import pytest
from looping import train

from rollwise import RollwiseError
from rollwise.cli import main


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


def test_a_loaded_model_and_a_misspelt_module_are_refused(model_folder, tmp_path):
    with pytest.raises(RollwiseError, match="not a loaded model"):
        train(type("Model", (), {"save_pretrained": None})(), tmp_path / "a")
    with pytest.raises(RollwiseError, match=r"no 'v_prj'\. Did you mean 'v_proj'"):
        train(model_folder(), tmp_path / "b", lora={"rank": 2, "modules": ["q_proj", "v_prj"]})


def test_an_adapter_can_lie_on_an_adapter(model_folder, tmp_path):
    model = model_folder()
    for name in ("first", "second"):
        run = train(model, tmp_path / name, steps=2, lora={"rank": 2, "modules": ["all-linear"]}).folder
        model = tmp_path / f"{name}-adapter"
        assert main(["export", str(run), "--adapter", "--out", str(model)]) == 0  # which checks the log-probs
