"""Reasoning, calls and the answer are told apart in every family's marks, in files and in the real loop."""

import json

import looping
import pytest
import templates
import testbed
from transformers import AutoTokenizer

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.data.problem import Problem
from rollwise.data.replies import ANY_FAMILY
from rollwise.data.settings import ChatSettings
from rollwise.rewards.base import Response
from rollwise.rewards.decoding import Decoder

GEMMA = "<|channel>thought\n{}<channel|>{}"
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"
CALL = '<tool_call>{"name": "add", "arguments": {"a": 42}}</tool_call>'


def grade(tmp_path, capsys, rows, reward="math"):
    assert main(["grade", looping.write_rows(tmp_path / "rows.jsonl", rows), "--reward", reward, "--json"]) == 0
    return [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]


def test_only_the_final_answer_is_graded(tmp_path, capsys):
    right = [form.format("Not 41.", "42") for form in (GEMMA, HARMONY, "analysis{}assistantfinal{}")]
    right += [GEMMA.format("41", "42<turn|>"), {"role": "assistant", "content": "42", "reasoning": "41"}]
    right += ["<answer>42</answer><reasoning>Not 41.</reasoning>", 'With tag = "<think>" we get 42<|end_of_text|>']
    wrong = [form.format(r"\boxed{42}? No.", "It is 41.") for form in (GEMMA, HARMONY)]
    wrong += [form.partition("{")[0] + r"\boxed{42}, or" for form in (GEMMA, HARMONY)]
    wrong += [CALL, '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 42}<|call|>']
    wrong += ['<|python_tag|>{"name": "add", "parameters": {"a": 42}}<|eom_id|>']
    wrong += ['<|tool▁call▁begin|>add<|tool▁sep|>{"a": 42}<|tool▁call▁end|>'.replace("|", "\uff5c")]
    wrong += [f"Let me see.\n{CALL}\nWaiting.", f"Let me see.\n{CALL[:-14]}", '{"name": "add", "arguments": {"a": 42}}']
    rows = [{"answer": "42", "response": response} for response in right + wrong]
    assert grade(tmp_path, capsys, rows) == [1] * len(right) + [0] * len(wrong)
    ended = ["Paris<|im_end|>\n<|endoftext|>", "Hm<|end_of_thought|>\n<|begin_of_solution|>Paris<|end_of_solution|>"]
    assert grade(tmp_path, capsys, [{"answer": "Paris", "response": each} for each in ended], "exact") == [1, 1]
    assert grade(tmp_path, capsys, [{"answer": CALL, "response": f"<think>So.</think>{CALL}"}], "exact") == [1]


@pytest.mark.parametrize("family", ["gemma4_v5", "gptoss", "mistral_medium_3_5", "glm4moe", "qwen3", "muse_glimmer"])
def test_what_a_template_writes_is_read_back_from_its_tokens(family):
    words = templates.tokenizer(family)
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "42", "thinking": "41"}]
    (turn,) = templates.trained(words, {"messages": messages})
    decode = Decoder(words, ChatSettings())
    reply = decode.reader.read(decode(words.encode(turn.rstrip())[:-1]))
    assert (reply.reasoning.strip(), reply.answer.strip()) == ("41", "42")


def test_unknown_marks_are_refused_unless_the_tokenizer_can_parse_them(monkeypatch):
    words = templates.tokenizer("smollm2")
    template = "{% for m in messages %}{{ m.reasoning_content }}~{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(RollwiseError, match="marks reasoning in a form"):
        Decoder(words, ChatSettings(template=template))
    own = {"start_anchor": "<|im_end|>", "fields": {"content": {"open": "~"}}}
    monkeypatch.setattr(words, "response_template", own)
    reader = Decoder(words, ChatSettings(template=template)).reader
    assert Response(Problem("?"), "41~42", reader=reader).answering == "42"


def test_gemmas_arguments_may_have_any_key_and_no_value():
    (call,) = ANY_FAMILY.read('<|tool_call>call:get{n:None,o:{Content-Type:<|"|>{a:None}<|"|>}}<tool_call|>').calls
    assert call.arguments == {"n": None, "o": {"Content-Type": "{a:None}"}}


def test_a_model_that_reasons_in_a_channel_is_paid_for_its_answer_alone(tmp_path):
    """It was taught to think of 7 and answer 6, and the other way round."""
    marks = ["<|channel>", "<channel|>"]
    texts = [f"{x}<go><|channel>thought{y}<channel|>{x}<end>" for x, y in ("67", "76")] * 8
    spelled = testbed.tokenizer([*marks, "thought", "6", "7"], r"<\|channel>|<channel\|>|thought|.")
    testbed.teach(spelled, texts, tmp_path / "model", 60, batch=4)
    words = AutoTokenizer.from_pretrained(tmp_path / "model")
    words.add_special_tokens({"extra_special_tokens": marks}, replace_extra_special_tokens=False)
    words.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|channel>thought{{ m.reasoning_content }}<channel|>"
        "{{ m.content }}<end>{% else %}{{ m.content }}<go>{% endif %}{% endfor %}"
    )
    words.save_pretrained(tmp_path / "model")
    seen = []

    def watch(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": x}], "answer": "6"} for x in "67"]
    assert evaluate(tmp_path / "model", rows, "exact", max_tokens=8)["accuracy"] == 0.5
    looping.train(tmp_path / "model", tmp_path / "run", watch, rows[:1], steps=1, sampling={"temperature": 0.1})
    assert seen[0] == [{"role": "assistant", "content": "6", "reasoning_content": "7"}]
