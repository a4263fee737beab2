"""Adapters on the embedding and the head, which may be tied or have added tokens, against peft's own forward pass."""

import peft
import pytest
import tiny
import torch
from looping import never, steps, train, watch_gradients
from safetensors.torch import load_file

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.inference.startup import load_policy
from rollwise.models.settings import EngineSettings

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]

SIZE = len(tiny.VOCABULARY)
GAP = "sampling/sampling_logp_difference/mean"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """By whether they are tied. Gemma scales its embeddings."""
    root = tmp_path_factory.mktemp("bases")
    tied = tiny.save_model("gemma2", root / "tied", tie_word_embeddings=True)
    return {True: tied, False: tiny.save_model("llama", root / "untied")}


def trained_by_peft(base, size=SIZE, **config):
    model = tiny.stock_model(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["q_proj"]} | config))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "size": SIZE + 2},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "size": SIZE + 2},
        {"trainable_token_indices": [SIZE, SIZE + 1], "size": SIZE + 2},
        {"size": SIZE - 2},
    ],
)
def test_an_adapters_folder_loads_as_the_model_that_was_trained(bases, tmp_path, tied, config):
    model = trained_by_peft(bases[tied], **config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers="size" in config)
    load_policy(f"{tmp_path}/adapter", EngineSettings(device="cpu", flat=True)).model.save_pretrained(tmp_path / "out")
    tiny.assert_same_function(model, tmp_path / "out")


def test_a_run_goes_on_from_an_adapter_with_added_tokens(bases, tmp_path):
    model = trained_by_peft(bases[True], SIZE + 1, target_modules=["embed_tokens"])
    model.save_pretrained(tmp_path / "adapter")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    rows = [{"prompt": "<new>", "answer": "1"}]
    tiny.assert_same_function(model, train(tmp_path / "adapter", tmp_path / "run", never, rows, steps=1).model)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(RollwiseError, match="does not fit its base model"):
        train(tmp_path / "adapter", tmp_path / "refused")


@pytest.mark.parametrize(
    "config",
    [{"target_modules": ["embed_tokens"]}, {"target_modules": ["lm_head"]}, {"trainable_token_indices": [7, 3]}],
)
def test_an_adapter_on_tied_layers_trains_as_under_peft_and_merges_to_itself(bases, tmp_path, monkeypatch, config):
    theirs = trained_by_peft(bases[True], **config)
    theirs.save_pretrained(tmp_path / "start")
    lora = {"start": tmp_path / "start", "rank": 2, "alpha": 8, "modules": config.get("target_modules", ["q_proj"])}
    sft = {"method": "sft", "samples": 1, "prompts": 1, "chat.template": "none"}
    gradients = watch_gradients(monkeypatch)
    result = train(
        bases[True], tmp_path / "run", "exact", [{"prompt": "1+", "completion": "12"}], steps=1, lora=lora, **sft
    )

    ids = torch.tensor([tiny.tokenizer().encode("1+12</s>", add_special_tokens=False)])
    theirs(ids, labels=ids.masked_fill(torch.arange(5) < 2, -100)).loss.backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(theirs)) < 1e-4
    theirs.get_base_model().load_state_dict(load_file(next(tmp_path.glob("run/*/*/weights.safetensors"))), strict=False)
    tiny.assert_same_function(theirs, result.model)
    assert main(["export", str(result.folder), "--out", f"{tmp_path}/out"]) == 0
    tiny.assert_same_function(theirs, tmp_path / "out")


@pytest.mark.parametrize("lora", [{"modules": ["embed_tokens", "lm_head"]}, {"tokens": list(range(6, 20))}])
def test_sampler_learner_and_reference_agree_on_those_layers(bases, tmp_path, caplog, lora):
    model = tiny.stock_model(bases[True])
    result = train(model, tmp_path, steps=2, lr=0.03, lora={"rank": 2} | lora, loss={"kl": 0.1})
    first, second = steps(result)
    assert first["kl"] == 0 < second["kl"] and second[GAP] < 1e-4 and "flat path" not in caplog.text
    tiny.assert_same_function(model, result.model)
