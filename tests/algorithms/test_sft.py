"""The supervised warm start, against TRL's SFTTrainer and against plain passes through the stock model."""

import json
import shutil

import datasets
import pytest
import seeing
import tiny
import torch
import transformers
import trl
from looping import nudge, steps, timeless, train, watch_gradients, weights, write_rows

from rollwise import RollwiseError, Trainer, evaluate
from rollwise.cli import main
from rollwise.models.tokenizers import load_processor

TURN = (
    "{{ m.content }}{% for call in m.tool_calls or [] %}*{{ call.function.name }}:{{ call.function.arguments.x }}"
    "{% endfor %}</s>{{ '\\n' }}"
)
TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}<bot>{% generation %}" + TURN + "{% endgeneration %}"
    "{% else %}<user>{{ m.role }}:{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
# As Qwen3's does, it drops the reasoning of all turns but the last. Here that is what precedes a colon.
FORGETFUL = TEMPLATE.replace(
    "{{ m.content }}{% for call", "{{ m.content if loop.last else m.content.split(':')[-1] }}{% for call"
)
TOOLS = [{"type": "function", "function": {"name": "half", "parameters": {}}}]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def episode(number, spell=dict):
    call = {"type": "function", "function": {"name": "half", "arguments": spell({"x": number})}}
    return [
        {"role": "user", "content": f"half of {number}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(number // 2)},
        {"role": "assistant", "content": f"it is {number // 2}"},
    ]


DIALOGUES = [chat("1+1", "2"), chat("a b", "c d e", "and then?", "f"), chat("x", "y", "z", "a", "b", "long answer")]
LAYOUTS = {
    "text": [{"prompt": "1+1=", "completion": "2"}, {"prompt": "a b", "completion": " c d e</s>"}],
    "prompt and completion": [{"prompt": each[:-1], "completion": each[-1:]} for each in DIALOGUES],
    "messages": [{"messages": each} for each in DIALOGUES],
    "tools": [{"messages": episode(number), "tools": json.dumps(TOOLS)} for number in (8, 124)],
}


def sft(model, out, rows, **settings):
    usual = {"prompts": len(rows), "steps": 1, "samples": 1, "chat.template": TEMPLATE}
    return train(model, out, "math", rows, method="sft", **usual | settings)


def likelihood(model, pairs):
    """The mean loss of the tokens that follow each prompt. Its gradient is left in the model."""
    words = tiny.tokenizer()
    losses = []
    for prompt, turn in pairs:
        ids = torch.tensor(words.encode(prompt + turn))
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[len(words.encode(prompt)) - 1 :])
    loss = torch.cat(losses).mean()
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_and_its_gradient_equal_trls(model_folder, tmp_path, monkeypatch, layout):
    rows, expected = LAYOUTS[layout], []
    found = watch_gradients(monkeypatch)
    template = "none" if layout == "text" else TEMPLATE
    (row,) = sft(model_folder(), tmp_path / "ours", rows, **{"chat.template": template}).metrics

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            expected.append(tiny.gradient(model))

    config = trl.SFTConfig(
        output_dir=tmp_path / "theirs",
        use_cpu=True,
        bf16=False,
        max_steps=1,
        max_grad_norm=0,
        per_device_train_batch_size=len(rows),
        assistant_only_loss="messages" in rows[0],
        report_to="none",
        save_strategy="no",
    )
    words = tiny.tokenizer()
    words.chat_template = TEMPLATE
    data = datasets.Dataset.from_list(rows)
    theirs = trl.SFTTrainer(model_folder(), config, train_dataset=data, processing_class=words, callbacks=[Watch()])
    assert row["loss"] == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert tiny.relative_error(found[0], expected[0]) < 1e-4
    assert row["tokens/generated"] == row["calls/verifier"] == 0
    shared = len(words.encode("<s>half,<user>user:half of ")) if layout == "tools" else 0
    assert row["tokens/learner"] == sum(len(ids) - 1 for ids in theirs.train_dataset["input_ids"]) - shared


@pytest.mark.parametrize("engine", [{}, {"flat": True}, {"batch_tokens": 5}], ids=str)
def test_a_turn_follows_the_prompt_that_it_would_be_sampled_from(model_folder, tmp_path, monkeypatch, engine):
    found = watch_gradients(monkeypatch)
    rows = [{"messages": chat("a", "hm:b", "c", "so:d", "e", "f")}]
    (row,) = sft(model_folder(), tmp_path, rows, engine=engine, **{"chat.template": FORGETFUL}).metrics
    first = "<s><user>user:a<bot>"
    second = first + "b</s>\n<user>user:c<bot>"
    pairs = [(first, "hm:b</s>\n"), (second, "so:d</s>\n"), (second + "d</s>\n<user>user:e<bot>", "f</s>\n")]
    stock = tiny.stock_model(model_folder())
    assert row["loss"] == pytest.approx(likelihood(stock, pairs), rel=1e-5)
    assert tiny.relative_error(found[0], tiny.gradient(stock)) < 1e-4


def test_an_environments_replies_are_running_text_without_a_loss(model_folder, tmp_path):
    turns = [
        {"role": role, "content": text} for role, text in [("assistant", "1a"), ("tool", "=?"), ("assistant", "2")]
    ]
    rows = [{"messages": [*chat("go"), *turns]}]
    (row,) = sft(model_folder(), tmp_path, rows, agent={"environment": nudge}).metrics
    pairs = [("<s><user>user:go<bot>", "1a"), ("<s><user>user:go<bot>1a=?", "2</s>")]
    assert row["loss"] == pytest.approx(likelihood(tiny.stock_model(model_folder()), pairs), rel=1e-5)


def test_no_token_spans_a_turn_and_the_environments_reply(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    spelled = json.loads((folder / "tokenizer.json").read_text())
    spelled["model"]["vocab"]["?2"] = spelled["model"]["vocab"].pop("z")
    spelled["pre_tokenizer"]["pattern"] = {"Regex": r"\?2|[\s\S]"}
    (folder / "tokenizer.json").write_text(json.dumps(spelled))
    assert transformers.AutoTokenizer.from_pretrained(folder).tokenize("=?2") == ["=", "?2"]
    turns = [
        {"role": role, "content": text} for role, text in [("assistant", "1a"), ("tool", "=?"), ("assistant", "2")]
    ]
    rows = [{"messages": [*chat("go"), *turns]}]
    merging, plain = (
        sft(model, tmp_path / name, rows, agent={"environment": nudge}).metrics[0]["loss"]
        for name, model in (("merging", folder), ("plain", model_folder()))
    )
    assert merging == plain


def test_a_warm_started_model_stops_where_its_template_ends_a_turn(model_folder, tmp_path, caplog):
    """As for Qwen's base models, that token is not the EOS."""
    template = {"template": TEMPLATE.replace("</s>", "<system>")}
    warm = sft(model_folder(), tmp_path / "warm", [{"messages": chat("1+1", "2")}], steps=30, lr=1e-2, chat=template)
    problems = [{"prompt": "1+1", "answer": "2"}]
    found = evaluate(warm.model, problems, "exact", max_tokens=8)
    assert (found["accuracy"], found["truncated"]) == (1, 0) and "stop-tokens" not in caplog.text


def test_other_spellings_of_a_row_train_alike(model_folder, tmp_path):
    def loss(name, row, **settings):
        return sft(model_folder(), tmp_path / name, [row], **settings).metrics[0]["loss"]

    plain = loss("plain", {"messages": chat("1+1", "2")})
    assert loss("text", {"prompt": "1+1", "completion": "2"}) == plain
    assert loss("named", {"question": "1+1", "answer": 2}, dataset={"completion": "answer"}) == plain
    spelled = json.dumps([{"from": "human", "value": "1+1"}, {"from": "gpt", "value": "2"}])
    assert loss("sharegpt", {"conversations": spelled}) == plain
    assert loss("openai", {"messages": episode(8, json.dumps)}) == loss("record", {"messages": episode(8)})


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_pictures_in_any_of_the_users_turns(tmp_path, monkeypatch, family):
    folder = seeing.save_model(family, tmp_path / "model")
    template = (tmp_path / "model/chat_template.jinja").read_text().replace("<{{ m.role }}>", "OPEN")
    template = template.replace("OPEN", "{{ '<bot>' if m.role == 'assistant' else '<user>' }}")
    template = template.replace("{% endfor %}<bot>", "</s>{% endfor %}{{ '<bot>' if add_generation_prompt }}")
    pictures = [seeing.noise(0), seeing.noise(1)]
    rows = [{"messages": chat("<image>what?", "a", "sure?", "yes", "and <image>?", "b"), "images": pictures}]
    found = watch_gradients(monkeypatch)
    (row,) = sft(folder, tmp_path / "run", rows, **{"chat.template": template}).metrics

    mark = "<image>" if family == "idefics3" else "<|vision_start|><|image_pad|><|vision_end|>"
    text = f"<user>{mark}what?</s><bot>a</s><user>sure?</s><bot>yes</s><user>and {mark}?</s><bot>b</s>"
    inputs = load_processor(folder, False)(
        text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"
    )
    labels = torch.full_like(inputs["input_ids"], -100)
    openings = (inputs["input_ids"][0] == tiny.VOCABULARY.index("<bot>")).nonzero().flatten()
    for start, length in zip(openings + 1, (2, 4, 2), strict=True):
        labels[0, start : start + length] = inputs["input_ids"][0, start : start + length]
    stock = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    expected = stock(**inputs, labels=labels).loss
    expected.backward()
    assert row["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert tiny.relative_error(found[0], tiny.gradient(stock)) < 1e-3


def test_each_part_of_a_mixture_has_its_own_layout(model_folder, tmp_path):
    named = {"data": [{"question": "a", "answer": "four"}], "dataset": {"completion": "answer"}}
    mixture = {"chats": [{"messages": chat("a", "b")}], "named": named}
    (row,) = train(
        model_folder(), tmp_path, data=None, method="sft", mixture=mixture, steps=1, chat={"template": TEMPLATE}
    ).metrics
    assert row["mixture/chats/prompts"] == row["mixture/named/prompts"] == 2
    assert row["tokens/trained"] == 2 * (3 + 6)


def test_a_resumed_run_with_lora_equals_an_unbroken_one(model_folder, tmp_path):
    rows, settings = LAYOUTS["messages"], {"prompts": 2, "lora.rank": 2, "resume": True}
    whole = sft(model_folder(), tmp_path / "whole", rows, steps=4, **settings)
    sft(model_folder(), tmp_path / "parts", rows, steps=2, **settings)
    parts = sft(model_folder(), tmp_path / "parts", rows, steps=4, **settings)
    assert timeless(parts.metrics) == timeless(whole.metrics)
    assert torch.equal(weights(parts.model), weights(whole.model))
    assert not torch.equal(weights(whole.model), weights(model_folder()))


def test_a_warm_start_and_then_grpo_from_two_commands(model_folder, tmp_path, capsys):
    """The random model never finds the form of an answer. The warm start teaches that, and GRPO which digit."""
    shutil.copytree(model_folder(), tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATE)
    rows = [{"prompt": f"{a}?", "completion": f"so {b}", "answer": "so 1"} for a in range(8) for b in range(3)]
    usual = f"--data {write_rows(tmp_path / 'rows.jsonl', rows)} --reward exact --max-tokens 6 --engine.device cpu"
    warm = f"--model {tmp_path}/model --out {tmp_path}/warm --method sft --steps 40 --lr 1e-2 --eval.holdout 3"
    assert main(f"train {warm} {usual}".split()) == 0
    assert "40   loss" in capsys.readouterr().out and "Loss" in (tmp_path / "warm/report.html").read_text()
    assert main(f"train --model {tmp_path}/warm/model --out {tmp_path}/rl --steps 12 --lr 1e-3 {usual}".split()) == 0
    rewards = [json.loads(line)["reward"] for line in (tmp_path / "rl/metrics.jsonl").read_text().splitlines()]
    assert 0.1 < rewards[0] < 0.6 and rewards[-1] > 0.8


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "a", "answer": "b"}, {}, "row 2: there is no column 'completion'.*--dataset.completion"),
        ({"prompt": "a", "completion": " "}, {}, "row 2: the completion .* is empty"),
        ({"messages": chat("a")}, {}, "the assistant writes nothing"),
        ({"messages": [*chat("a", "b"), chat("", "c")[1]]}, {}, "two messages in a row"),
        (
            {"messages": episode(2)},
            {"chat.template": TEMPLATE.replace(TURN, "{{ m.content }}</s>")},
            "leaves out the call of half",
        ),
        ({"messages": chat("a", "b", "c", "d")}, {"chat.template": "none"}, "no place for a user's message"),
        ({"messages": chat("a", "b")}, {"chat.template": "{{ messages[-1].content }}<bot>"}, "leaves out.*text 'a'"),
        ({"messages": chat("a", "b" * 30)}, {"dataset.max_prompt_tokens": 30}, "1 of 2 rows with their completions"),
        ({"messages": chat("a", "b")}, {"replay.enabled": True}, "no answers for replay"),
        ({"messages": chat("a", "b")}, {"sampling.top_p": 0.9}, "would bend"),
        ({"messages": chat("a", "b")}, {"stop.tokens": 100}, "would never be met"),
    ],
)
def test_what_would_train_the_wrong_thing_is_refused_at_once(model_folder, tmp_path, row, settings, message):
    with pytest.raises(RollwiseError, match=message):
        sft(model_folder(), tmp_path / "run", [{"messages": chat("a", "b")}, row], **settings)
    assert not (tmp_path / "run").exists()


def test_long_rows_can_be_left_out_and_a_turn_without_an_end_gets_the_eos(model_folder, tmp_path, caplog):
    rows = [{"messages": chat("a", "b" * length)} for length in (30, 3)]
    settings = {"dataset": {"max_prompt_tokens": 30, "overlong": "drop"}, "chat.template": TEMPLATE.replace("</s>", "")}
    result = Trainer(model_folder(), rows, method="sft", out=tmp_path, log={"quiet": True}, **settings).train()
    assert [row["tokens/trained"] for row in steps(result)] == [5]
    assert "left out" in caplog.text
