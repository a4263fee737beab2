"""A model stops where the template in force ends a turn, also if only an adapter teaches it that token."""

import importlib.util
import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from looping import never, steps, train
from safetensors.torch import load_file

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.data.settings import ChatSettings
from rollwise.inference.startup import load_policy
from rollwise.learner.engine import LocalEngine
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings

pytestmark = pytest.mark.usefixtures("no_report")

TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ m.content }}<system>{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)
END = tiny.VOCABULARY.index("<system>")
ROWS = [{"prompt": "1+1", "completion": "2"}]
SFT = {"method": "sft", "samples": 1, "prompts": 1, "lr": 2e-2, "chat.template": TEMPLATE}
FLAT = EngineSettings(device="cpu", flat=True)


def base_model(folder, family="qwen2", **changes):
    """It has no template, and as in Qwen's base models the end of a turn has the same row as other unused tokens."""
    model = tiny.stock_model(tiny.save_model(family, folder, **changes))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[[0, 1]] = layer.weight.data[END].clone()
    model.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def answer_of(model):
    """Greedy, with the stop ids that the model brings."""
    prompt = tiny.tokenizer().encode("<user>1+1<system><bot>", add_special_tokens=False)
    ids = model.generate(input_ids=torch.tensor([prompt]), do_sample=False, max_new_tokens=5)
    return tiny.tokenizer().decode(ids[0, len(prompt) :])


@pytest.mark.parametrize(
    ("family", "changes", "rank"),
    [
        ("qwen2", {}, 0),
        ("qwen2", {"tie_word_embeddings": False, "eos_token_id": END}, 4),
        ("gemma4_text", {"tie_word_embeddings": True}, 4),
    ],
)
def test_a_base_model_learns_to_stop_and_is_saved_and_exported_so(tmp_path, family, changes, rank):
    base = base_model(tmp_path / "base", family, **changes)
    settings = SFT | {
        "lora.rank": rank,
        "eval.data": [{"prompt": "0+1+1", "answer": "2"}],
        "eval.every": 25,
        "eval.max_tokens": 3,
    }
    train(base, tmp_path / "run", "exact", ROWS, steps=2, **settings)
    result = train(base, tmp_path / "run", "exact", ROWS, steps=25, resume=True, **settings)
    saved = tiny.stock_model(result.model)
    assert answer_of(saved) == "2<system>" and END in saved.generation_config.eos_token_id
    assert saved.config.tie_word_embeddings == tiny.stock_model(base).config.tie_word_embeddings
    assert steps(result)[-1]["loss"] < 0.5  # among three equal rows, it could not fall below half of log 3
    assert [row for row in result.metrics if "eval/accuracy" in row][-1]["eval/truncated"] == 0
    assert main(["export", str(result.folder), "--out", f"{tmp_path}/out", *["--adapter"] * bool(rank)]) == 0
    assert END in json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    if rank:
        tiny.assert_same_function(
            peft.PeftModel.from_pretrained(tiny.stock_model(base), tmp_path / "out"), result.model
        )


def test_a_peft_model_gets_the_rows_that_it_lacks_and_resumes_with_them(tmp_path):
    base = base_model(tmp_path / "base", tie_word_embeddings=True)
    model = peft.get_peft_model(tiny.stock_model(base), peft.LoraConfig(r=4, target_modules="all-linear"), "mine")
    train(model, tmp_path / "run", "exact", ROWS, steps=2, **SFT)
    result = train(model, tmp_path / "run", "exact", ROWS, steps=30, resume=True, **SFT)
    assert answer_of(model) == "2<system>"
    tiny.assert_same_function(model, result.model)
    tiny.assert_same_function(
        model, train(model, tmp_path / "again", never, steps=1, **{"chat.template": "none"}).model
    )
    with model.disable_adapter():
        tiny.assert_same_function(model, base)


def test_sampled_answers_end_with_the_turn_of_a_given_template(model_folder, tmp_path):
    answers = []

    def noted(completion_ids, **_):
        answers.extend(completion_ids)
        return [float(len(ids)) for ids in completion_ids]

    train(model_folder(), tmp_path, noted, steps=1, max_tokens=40, **{"chat.template": TEMPLATE, "lora.rank": 2})
    assert any(ids[-1] == END for ids in answers) and not any(END in ids[:-1] for ids in answers)
    assert all("lora_" in name for name in load_file(tmp_path / "checkpoints/step-000001/weights.safetensors"))


def test_only_tokens_that_the_model_never_learned_get_rows(model_folder, tmp_path):
    def rows(folder, template="none", **lora):
        chat = ChatSettings(template=template)
        taught = [tiny.EOS, END]
        return load_policy(folder, FLAT, LoraSettings(rank=2, **lora), chat=chat, taught=taught).trained_tokens

    base = base_model(tmp_path)
    assert rows(model_folder()) == rows(base, tokens=[]) == rows(base, modules=["lm_head"]) == []
    assert rows(base) == rows(model_folder(), TEMPLATE) == [END]
    with pytest.raises(RollwiseError, match=r"Take that out of lora\.modules"):
        rows(base, modules=["embed_tokens"])


def test_rows_are_refused_where_vllm_samples(model_folder):
    served = {"vllm.command": "vllm serve", "engine.device": "cpu"}
    config = Config.build({"model": model_folder(), "data": "d", "lora.rank": 2, "lora.tokens": [END]} | served)
    with pytest.raises(RollwiseError, match="rows of <system> beside its adapter"):
        LocalEngine(config, config.objective, "none", Ledger())


def test_a_token_without_an_embedding_is_named(model_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder())
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(RollwiseError, match="has <new>, and the model has no embedding"):
        train(model_folder(), tmp_path, data=[{"prompt": "<new>", "answer": "1"}], tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("template", "stops", "others"),
    [("gptoss", ["<|return|>", "<|call|>"], ["<|end|>"]), ("glm4moe", ["<|user|>"], ["<|assistant|>", "<think>"])],
)
def test_a_real_templates_turn_ends_are_exported_and_its_other_marks_are_not(tmp_path, template, stops, others):
    """gpt-oss's `<|end|>` closes a message within the turn, and GLM ends a turn by opening the user's."""
    base = tiny.save_model("llama", tmp_path / "base", vocab_size=len(tiny.VOCABULARY) + 4)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": stops + others}, replace_extra_special_tokens=False)
    tokenizer.save_pretrained(base)
    path = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja"
    result = train(base, tmp_path / "run", "exact", ROWS, steps=1, **SFT | {"chat.template": str(path)})
    assert main(["export", str(result.folder), "--out", f"{tmp_path}/out"]) == 0
    for folder in (result.model, tmp_path / "out"):
        ids = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        assert set(tokenizer.convert_ids_to_tokens(ids)) == {"</s>", *stops}
