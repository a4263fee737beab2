"""Models, tokenizers and peft configurations that are given as objects."""

import shutil

import accelerate
import peft
import pytest
import seeing
import tiny
import torch
import transformers
from looping import ROWS, never, steps, timeless, train, weights, write_rows
from safetensors.torch import load_file

from rollwise import RollwiseError, Trainer
from rollwise.cli import main
from rollwise.models.tokenizers import load_processor
from rollwise.storage.files import Journal

pytestmark = pytest.mark.usefixtures("no_report")

PROMPT = torch.tensor([[1, 7, 8, 9]])


def assert_same_function(model, folder):
    torch.testing.assert_close(model(PROMPT).logits, tiny.stock_model(folder)(PROMPT).logits, atol=1e-4, rtol=0)


def adapted(folder, name="default", **config):
    """An adapter that already changes the model."""
    model = tiny.stock_model(folder)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **config), name)


def test_a_changed_model_trains_as_its_folder_would_and_the_moved_run_repeats(model_folder, tmp_path):
    model = tiny.stock_model(model_folder())
    model.model.norm.weight.data *= 2
    model.save_pretrained(tmp_path / "changed")
    tiny.tokenizer().save_pretrained(tmp_path / "changed")
    data = write_rows(tmp_path / "d.jsonl")
    result = train(model, tmp_path / "a", data=data)
    expected = weights(train(tmp_path / "changed", tmp_path / "b", data=data).model)
    assert weights(result.model).equal(expected) and not expected.equal(weights(tmp_path / "changed"))
    assert_same_function(model, result.model)
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert main(["train", f"{tmp_path}/moved/config.yaml", "--out", f"{tmp_path}/again"]) == 0
    assert weights(tmp_path / "again/model").equal(expected)


def test_a_run_resumes_with_the_model_as_it_was_or_as_it_was_left_and_with_no_other(model_folder, tmp_path):
    model = tiny.stock_model(model_folder())
    train(model, tmp_path / "a", steps=1)
    with pytest.raises(RollwiseError, match="holds a run"):
        train(model, tmp_path / "a", steps=2)
    train(model, tmp_path / "a", steps=2, resume=True)
    result = train(tiny.stock_model(model_folder()), tmp_path / "a", steps=3, resume=True)
    assert weights(result.model).equal(weights(train(model_folder(), tmp_path / "b", steps=3).model))
    with pytest.raises(RollwiseError, match="another model"):
        train(tiny.stock_model(model_folder("qwen2")), tmp_path / "a", resume=True)
    with pytest.raises(RollwiseError, match="another tokenizer"):
        train(model, tmp_path / "a", tokenizer=tiny.tokenizer(), resume=True)
    assert weights(tmp_path / "a/initial/model").equal(weights(model_folder()))


def test_a_run_that_began_with_a_name_keeps_no_copy_of_a_refused_model(model_folder, tmp_path):
    train(model_folder(), tmp_path, steps=1)
    with pytest.raises(RollwiseError, match="weights differ"):
        train(tiny.stock_model(model_folder("mistral")), tmp_path, resume=True)
    assert len(train(tiny.stock_model(model_folder()), tmp_path, steps=2, resume=True).metrics) == 2


def test_a_tokenizer_goes_with_a_named_model(model_folder, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace("<bot>", "<bot>so ")
    found = train(model_folder(), tmp_path / "a", tokenizer=tokenizer, steps=1)
    expected = train(model_folder(), tmp_path / "b", chat={"template": tokenizer.chat_template}, steps=1)
    assert timeless(found.metrics) == timeless(expected.metrics)
    assert transformers.AutoTokenizer.from_pretrained(found.model).chat_template == tokenizer.chat_template


def test_a_processor_goes_with_a_loaded_vision_model(tmp_path):
    folder = seeing.save_model("qwen2_5_vl", tmp_path / "model")
    rows = [row | {"image": seeing.noise(index)} for index, row in enumerate(ROWS[:4])]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = load_processor(folder, False)
    processor.chat_template += "so "
    found = train(model, tmp_path / "a", data=rows, tokenizer=processor)
    expected = train(folder, tmp_path / "b", data=rows, chat={"template": processor.chat_template})
    assert weights(found.model).equal(weights(expected.model))
    trained = type(model).from_pretrained(expected.model)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), atol=0, rtol=0)
    assert not weights(folder).equal(weights(expected.model))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"target_modules": "all-linear", "lora_alpha": 5},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj", "use_rslora": True},
        {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [0]},
    ],
)
def test_a_peft_configuration_makes_the_adapter_that_peft_makes(config, model_folder, tmp_path):
    result = train(model_folder(), tmp_path, steps=1, lora=peft.LoraConfig(r=4, **config))
    theirs = peft.get_peft_model(tiny.stock_model(model_folder()), peft.LoraConfig(r=4, **config))
    trained = load_file(tmp_path / "checkpoints/step-000001/weights.safetensors")
    assert trained.keys() == {name for name, each in theirs.get_base_model().named_parameters() if each.requires_grad}
    theirs.get_base_model().load_state_dict(trained, strict=False)
    assert_same_function(theirs, result.model)
    assert not (tmp_path / "initial").exists() and steps(result)[0]["updates/taken"] == 1


def test_a_peft_model_goes_on_with_its_own_adapter(model_folder, tmp_path):
    model = adapted(model_folder(), "mine", use_rslora=True, target_modules="all-linear")
    assert_same_function(model, train(model, tmp_path / "idle", never, steps=1).model)
    before = model(PROMPT).logits
    controls = {"enabled": True, "samples": 0, "examples": 0, "max_tokens": 8}
    result = train(model, tmp_path / "run", steps=2, lr=0.01, eval={"holdout": 3}, controls=controls)
    assert not torch.allclose(model(PROMPT).logits, before, atol=1e-2)
    assert_same_function(model, result.model)
    with model.disable_adapter():
        assert_same_function(model, model_folder())
    untrained, control = (Journal(tmp_path / f"run/evaluations/{n}.jsonl") for n in ("step-000000", "control-before"))
    assert [row["token_ids"] for row in control] == [row["token_ids"] for row in untrained]
    assert main(["export", f"{tmp_path}/run", "--out", f"{tmp_path}/exported"]) == 0
    assert_same_function(model, tmp_path / "exported")


def test_a_new_adapter_may_have_a_kl_term_and_a_trained_one_may_not(model_folder, tmp_path):
    def new():
        return peft.get_peft_model(tiny.stock_model(model_folder()), peft.LoraConfig(r=2))

    train(new(), tmp_path / "a", steps=1, loss={"kl": 0.1})
    first, second = steps(train(new(), tmp_path / "a", steps=2, loss={"kl": 0.1}, resume=True))
    assert first["kl"] == 0 < second["kl"]
    with pytest.raises(RollwiseError, match="trained already"):
        train(adapted(model_folder()), tmp_path / "b", loss={"kl": 0.1})
    assert not (tmp_path / "b/initial").exists()


def test_an_adapters_folder_must_fit_the_settings(model_folder, tmp_path):
    adapted(model_folder()).save_pretrained(tmp_path / "adapter")
    lora = {"start": tmp_path / "adapter", "rank": 2}
    with pytest.raises(RollwiseError, match=r"needs lora\.rank 2 and lora\.alpha 8"):
        train(model_folder(), tmp_path / "a", lora=lora)
    with pytest.raises(RollwiseError, match="they differ in"):
        train(model_folder(), tmp_path / "a", lora=lora | {"alpha": 8})
    with pytest.raises(RollwiseError, match="should be an adapter's folder"):
        train(model_folder(), tmp_path / "a", lora=lora | {"start": tmp_path})


def test_what_a_copy_would_lose_is_refused(model_folder):
    class Own(transformers.LlamaForCausalLM): ...

    folder = model_folder()
    merged = adapted(folder)
    merged.merge_adapter()
    two = adapted(folder)
    two.add_adapter("other", peft.LoraConfig())
    thawed = adapted(folder)
    thawed.lm_head.requires_grad_(True)
    nameless = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    nameless.name_or_path = ""
    masked, steered, patched, usual = (tiny.stock_model(folder) for _ in range(4))
    masked.lm_head.weight.register_hook(lambda gradient: 0 * gradient)
    steered.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    patched.model.norm.forward = lambda hidden: hidden
    usual.enable_input_require_grads()
    usual.gradient_checkpointing_enable()
    accelerate.hooks.add_hook_to_module(usual.lm_head, accelerate.hooks.AlignDevicesHook("cpu"))
    usual(torch.tensor([[1, 2]]), output_hidden_states=True)
    Trainer(usual, ROWS)
    for settings, message in [
        ({"model": masked}, r"a hook on \S+weight"),
        ({"model": steered}, "a hook on model.norm"),
        ({"model": patched}, "another forward method on model.norm"),
        ({"model": Own.from_pretrained(folder)}, "model is a Own"),
        ({"model": transformers.AutoModel.from_pretrained(folder)}, "model is a LlamaModel"),
        ({"model": nameless}, "has no tokenizer"),
        ({"model": adapted(folder).get_base_model()}, "adapter inside"),
        ({"model": merged}, "merged or switched off"),
        ({"model": thawed}, "trains lm_head.weight beside its adapter"),
        ({"model": two}, "adapters default, other"),
        ({"model": adapted(folder), "lora": {"rank": 4}}, "Leave out `lora`"),
        ({"lora": peft.LoraConfig(use_dora=True, modules_to_save=["lm_head"])}, "modules_to_save and use_dora"),
        ({"lora": peft.LoraConfig(target_modules=["nothing"])}, "does not fit this model"),
        ({"lora": peft.IA3Config()}, "not a IA3Config"),
        ({"tokenizer": folder}, "should be a loaded tokenizer"),
    ]:
        with pytest.raises(RollwiseError, match=message):
            Trainer(**{"model": folder, "data": ROWS} | settings)


def test_a_users_own_folder_named_initial_is_left_alone(model_folder, tmp_path):
    (tmp_path / "initial").mkdir()
    with pytest.raises(RollwiseError, match="would overwrite"):
        train(tiny.stock_model(model_folder()), tmp_path)
    assert (tmp_path / "initial").exists()


def test_rows_from_python_are_named_when_a_run_is_repeated(model_folder, tmp_path, capsys):
    train(model_folder(), tmp_path / "a", steps=1)
    assert main(["train", f"{tmp_path}/a/config.yaml", "--out", f"{tmp_path}/b"]) == 2
    assert "got these rows from Python" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_a_model_in_bfloat16_gets_all_of_a_small_update(model_folder, tmp_path, lora):
    model = tiny.stock_model(model_folder()).bfloat16()
    result = train(model, tmp_path, steps=1, lr=1e-6, lora=lora)
    torch.testing.assert_close(model.state_dict(), tiny.stock_model(result.model).state_dict(), atol=0, rtol=0)
    assert_same_function(model, result.model)
    assert not weights(result.model).equal(weights(tmp_path / "initial/model").float())


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_frozen_weights_stay_as_they_were_also_when_the_run_is_repeated(model_folder, tmp_path, kernels):
    def partly_frozen():
        model = tiny.stock_model(model_folder())
        for module in (model.model.embed_tokens, model.model.layers[0], model.model.layers[1].self_attn.k_proj):
            module.requires_grad_(False)
        return model

    model, before = partly_frozen(), partly_frozen().state_dict()
    settings = {"data": write_rows(tmp_path / "d.jsonl"), "engine.kernels": kernels, "optim.weight_decay": 0.1}
    result = train(model, tmp_path / "run", steps=1, **settings)
    moved = {name for name, weight in model.named_parameters() if not weight.equal(before[name])}
    assert moved == {name for name, weight in partly_frozen().named_parameters() if weight.requires_grad}
    assert main(["train", f"{tmp_path}/run/config.yaml", "--out", f"{tmp_path}/again"]) == 0
    assert main(["export", f"{tmp_path}/run", "--out", f"{tmp_path}/exported"]) == 0
    assert weights(tmp_path / "again/model").equal(weights(result.model))
    with pytest.raises(RollwiseError, match="other weights are frozen"):
        train(model.requires_grad_(True), tmp_path / "run", steps=2, resume=True, **settings)


def test_an_adapters_frozen_half_stays_and_its_other_half_becomes_float32(model_folder, tmp_path):
    model = adapted(model_folder(), "mine").bfloat16()
    for name, weight in model.named_parameters():
        weight.requires_grad &= "lora_A" not in name
    before = {name: weight.float() for name, weight in model.state_dict().items()}
    train(model, tmp_path, steps=1, lr=1e-6)
    moved = {name for name, weight in model.named_parameters() if not weight.float().equal(before[name])}
    assert moved == {name for name in before if "lora_B" in name}
    assert model(PROMPT).logits.isfinite().all()


def test_adapters_on_fused_experts_are_refused_by_name(model_folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    with pytest.raises(RollwiseError, match="experts are not layers"):
        Trainer(model_folder("qwen3_moe"), ROWS, never, lora=config).train()
