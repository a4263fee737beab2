"""What is saved loads wherever the original did."""

import functools
import json
import shutil
from pathlib import Path

import layouts
import peft
import pytest
import tiny
import torch
import transformers
from looping import train
from safetensors.torch import load_file

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.inference.startup import load_policy
from rollwise.inference.vllm.nccl import _Checkpoint
from rollwise.models.saving import save_for_servers, save_model
from rollwise.models.settings import EngineSettings, LoraSettings

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore:Found .* adapter keys")]

IDS = torch.arange(6, 30)[None]
FLAT = EngineSettings(device="cpu", flat=True)
TEXT_ONLY = transformers.AutoModelForCausalLM
WHOLE = transformers.AutoModelForImageTextToText
EXACTLY = {"atol": 0, "rtol": 0, "check_dtype": False}
UNTRAINED = ("mtp.", "visual.", "vision", "audio", "projector", "layers.2.self_attn.k_proj", "h.0.attn.bias")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return functools.cache(lambda family: Path(layouts.save_model(family, tmp_path_factory.mktemp(family))))


def changed_policy(folder, rank=0, **lora):
    policy = load_policy(str(folder), FLAT, LoraSettings(rank=rank, **lora))
    policy.flat_logits(IDS[0], 4).square().sum().backward()
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight += 0 if weight.grad is None else 0.01 * weight.grad.sign()
    return policy


@torch.no_grad()
def logits(model):
    return model.float().eval()(input_ids=IDS, use_cache=False).logits


def without_dtypes(document):
    if not isinstance(document, dict):
        return document
    return {key: without_dtypes(value) for key, value in document.items() if key != "dtype"}


def assert_whole(saved, original):
    """The original's names, untrained values, configuration and files."""
    before, after = map(layouts.tensors_in, (original, saved))
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    moved = [name for name in before if not before[name].float().equal(after[name].float())]
    assert moved and not [name for name in moved if any(part in name for part in UNTRAINED)]
    configs = [without_dtypes(json.loads((folder / "config.json").read_text())) for folder in (saved, original)]
    assert configs[0] == configs[1]
    for path in original.iterdir():
        if not path.name.startswith(("model", "config", "generation")):
            assert (saved / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", layouts.FAMILIES)
def test_a_saved_model_is_its_original_with_other_values(stored, tmp_path, family, rank):
    policy = changed_policy(stored(family), rank)
    save_model(policy, tmp_path, policy.tokenizer.chat_template)
    assert_whole(tmp_path, stored(family))
    model = layouts.whole_class(family).from_pretrained(tmp_path)
    assert model.dtype == torch.float32 and policy.processor is None
    torch.testing.assert_close(logits(model), logits(policy.model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", layouts.FAMILIES)
def test_servers_get_the_names_that_they_started_from(stored, tmp_path, family):
    policy = load_policy(str(stored(family)), FLAT.model_copy(update={"dtype": "bfloat16"}), LoraSettings())
    original = layouts.tensors_in(stored(family))
    torch.testing.assert_close(dict(_Checkpoint(policy).named_parameters()), original, **EXACTLY)
    save_for_servers(policy, tmp_path)
    on_disk = layouts.tensors_in(tmp_path)
    torch.testing.assert_close({name: on_disk[name] for name in original}, original, **EXACTLY)
    assert on_disk.keys() - original.keys() <= {"lm_head.weight", "language_model.lm_head.weight"}


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3_5", {"tokens": [7]}), ("qwen3_5_moe", {}), ("llama4", {}), ("gemma4", {})],
)
def test_an_adapter_lies_on_either_class_and_starts_another_run(stored, tmp_path, family, lora):
    policy = changed_policy(stored(family), 2, **lora)
    expected = logits(policy.model)
    save_model(policy, adapter := tmp_path / "adapter", tiny.TEMPLATE, merge=False)
    found = [
        peft.PeftModel.from_pretrained(kind.from_pretrained(stored(family), dtype="float32"), adapter)
        for kind in (TEXT_ONLY, WHOLE)
    ]
    found.append(load_policy(str(adapter), FLAT).model)
    found.append(load_policy(str(stored(family)), FLAT, LoraSettings(rank=2, start=str(adapter), **lora)).model)
    for model in found:
        torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=0)

    save_for_servers(policy, tmp_path / "served")
    assert all("language_model." in name for name in load_file(tmp_path / "served/adapter_model.safetensors"))


@pytest.mark.parametrize("targets", [["q_proj", "qkv"], r"model\.(language_model.*q_proj|visual.*qkv)"])
def test_an_adapter_on_the_whole_model_is_merged_into_its_tower_too(stored, tmp_path, targets):
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(WHOLE.from_pretrained(stored("qwen3_5"), dtype="float32"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    save_model(load_policy(str(tmp_path / "adapter"), FLAT), tmp_path / "saved", tiny.TEMPLATE)
    saved = WHOLE.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), adapted.merge_and_unload().state_dict())


def test_a_run_and_its_export_are_whole_and_take_no_private_or_stale_files(stored, tmp_path):
    model = shutil.copytree(stored("mistral3"), tmp_path / "model")
    strays = ["consolidated.safetensors", "params.json", "train.jsonl", "train.py", ".env", "tokenizer_corpus.txt"]
    for name in strays:
        (model / name).write_text("{}")
    run = train(model, tmp_path / "run", steps=1, samples=8)
    assert main(["export", str(run.folder), "--out", str(tmp_path / "export")]) == 0
    for saved in (run.model, tmp_path / "export"):
        assert_whole(saved, stored("mistral3"))
        assert not any((saved / name).exists() for name in strays)


def test_another_template_and_an_untied_head_reach_every_file_that_tells_them(stored, tmp_path):
    model = shutil.copytree(stored("qwen3_5"), tmp_path / "model")
    policy = changed_policy(model, 2, modules=["lm_head"])
    shutil.rmtree(model)  # a run may outlast it
    save_model(policy, saved := tmp_path / "saved", template := tiny.TEMPLATE + ":")
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == template
    assert transformers.ProcessorMixin.get_processor_dict(saved)[0]["chat_template"] == template
    for kind in (TEXT_ONLY, WHOLE):
        torch.testing.assert_close(logits(kind.from_pretrained(saved)), logits(policy.model), atol=2e-4, rtol=0)


def test_a_checkpoint_in_eight_bits_comes_out_in_plain_numbers(stored, tmp_path):
    model = shutil.copytree(stored("mistral3"), tmp_path / "model")
    tensors = layouts.tensors_in(model)
    plain = set(tensors)
    for name in [name for name in tensors if name.startswith("language_model") and name.endswith("_proj.weight")]:
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.tensor(0.25)
        tensors[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
    layouts.write_tensors(tensors, model)
    quantisation = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    quantisation["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))

    policy = changed_policy(model)
    save_model(policy, saved := tmp_path / "saved", tiny.TEMPLATE)
    assert layouts.tensors_in(saved).keys() == plain and "quantization" not in (saved / "config.json").read_text()
    torch.testing.assert_close(logits(WHOLE.from_pretrained(saved)), logits(policy.model), atol=2e-4, rtol=0)


def test_a_checkpoint_in_mxfp4_comes_out_in_plain_numbers(tmp_path):
    model = Path(tiny.save_model("gpt_oss", tmp_path / "model"))
    tensors = layouts.tensors_in(model)
    plain = set(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    layouts.write_tensors(tensors, model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))

    policy = changed_policy(model)
    save_model(policy, saved := tmp_path / "saved", tiny.TEMPLATE)
    assert layouts.tensors_in(saved).keys() == plain
    torch.testing.assert_close(logits(TEXT_ONLY.from_pretrained(saved)), logits(policy.model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", [TEXT_ONLY, WHOLE])
def test_a_loaded_model_comes_out_whole_and_takes_its_result(stored, tmp_path, kind):
    model = kind.from_pretrained(stored("qwen3_5"))
    if kind is WHOLE:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    run = train(model, tmp_path, steps=1, samples=8, lr=1e-2, **{"engine.flat": True})
    assert_whole(run.model, stored("qwen3_5"))
    torch.testing.assert_close(logits(model), logits(WHOLE.from_pretrained(run.model)), atol=2e-4, rtol=0)


def test_only_the_code_that_a_model_names_and_all_its_templates_are_saved(model_folder, tmp_path):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling_own.Own"}}
    files = {
        "config.json": json.dumps(config),
        "modeling_own.py": "from .parts import x\n",
        "parts.py": "",
        "keys.py": "",
    }
    for name, text in files.items():
        (model / name).write_text(text)
    words = tiny.tokenizer()
    words.chat_template = {"default": tiny.TEMPLATE, "tool_use": tiny.TEMPLATE + ":"}
    words.save_pretrained(model)
    saved = train(model, tmp_path / "run", steps=1).model
    assert {path.name for path in saved.glob("*.py")} == {"modeling_own.py", "parts.py"}
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == words.chat_template


def test_a_quantised_checkpoint_is_refused_before_it_trains(model_folder, tmp_path):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(RollwiseError, match="stored in quantised form"):
        train(model, tmp_path / "run", steps=1, **{"lora.rank": 2})
