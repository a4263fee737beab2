"""Layouts of conversations: each is read into the one form, or refused by the name of what is not understood."""

import datetime
import json

import datasets
import pytest
import templates
import tiny
from looping import train, write_rows

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.data.load import load_problems
from rollwise.data.prompts import Prompter
from rollwise.data.settings import ChatSettings, DataSettings

RAIN = {
    "name": "rain",
    "description": "mm",
    "parameters": {"type": "object", "properties": {"town": {"type": "string"}}},
}
TIDE = {
    "name": "tide",
    "description": "m",
    "parameters": {"type": "object", "properties": {"hour": {"type": "integer"}}},
}
CALL = '<tool_call>\n{"name": "rain", "arguments": {"town": "Oslo"}}\n</tool_call><|im_end|>\n'
ASKED = {"role": "user", "content": "Rain?"}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(name, arguments):
    return said("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def trained(row, family="qwen2_5", **dataset):
    return templates.trained(templates.tokenizer(family), row, **dataset)


def prompts(rows, family="qwen2_5", chat=None, **dataset):
    prompter = Prompter(templates.tokenizer(family), None, ChatSettings(**chat or {}))
    return [prompter.text(problem) for problem in load_problems(rows, DataSettings(**dataset))]


def test_the_data_command_shows_what_sft_trains(tmp_path, capsys):
    templates.tokenizer("qwen2_5").save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    turns = {"human": "Rain?", "function_call": '{"name": "rain", "arguments": {"town": "Oslo"}}', "observation": "12"}
    turns = [{"from": role, "value": text} for role, text in (turns | {"gpt": "Yes."}).items()]
    rows = write_rows(tmp_path / "rows.jsonl", [{"conversations": turns, "tools": json.dumps([RAIN])}])
    command = ["data", rows, "--model", str(tmp_path / "model"), "--method", "sft"]
    assert main([*command, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["trained"] == [CALL, "Yes.<|im_end|>\n"]
    assert "<tool_response>\n12\n</tool_response>" in shown["text"] and shown["prompt"][2]["role"] == "tool"
    assert main(command) == 0 and f"--- trained\n{CALL}\n--- context\n" in capsys.readouterr().out


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_a_marked_turn_is_only_context(mark):
    assert trained({"messages": [ASKED, said("No.", **mark), ASKED, said("Yes.")]}) == ["Yes.<|im_end|>\n"]


def test_alpaca_needs_no_flag():
    row = {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Ho"]]}
    assert prompts([row]) == [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>\n"
        "<|im_start|>user\nAdd.\n\n1, 2<|im_end|>\n<|im_start|>assistant\n"
    ]
    assert trained(row) == trained(row | {"history": "[['Hi', 'Ho']]"}) == ["Ho<|im_end|>\n", "3<|im_end|>\n"]
    assert "Be brief." not in prompts([row], ignore=["system"])[0]
    assert prompts([row], template="{system} {instruction}")[0].count("Be brief.") == 1


def test_a_system_column_reaches_a_transcript_under_sft():
    row = {
        "system": "In French.",
        "conversations": [{"from": "human", "value": "Yes?"}, {"from": "gpt", "value": "Oui"}],
    }
    ((context, turn),) = templates.pieces(templates.tokenizer("qwen2_5"), [row])
    assert context[1].startswith("<|im_start|>system\nIn French.<|im_end|>") and turn == (True, "Oui<|im_end|>\n")


def test_all_spellings_of_tools_and_calls_give_one_prompt():
    result = {"role": "tool", "content": "12"}
    plain = {"prompt": [ASKED, calling("rain", {"town": "Oslo"}), result], "tools": [{"function": RAIN}]}
    legacy = said(None, function_call={"name": "rain", "arguments": '{"town": "Oslo"}'})
    anthropic = {"name": "rain", "description": "mm", "input_schema": RAIN["parameters"]}
    (text,) = prompts([plain])
    assert json.dumps({"type": "function", "function": RAIN}) in text and CALL in text
    assert set(
        prompts(
            [
                plain | {"prompt": [ASKED, calling("rain", '{"town": "Oslo"}'), result]},
                {"question": [plain["prompt"]], "function": [RAIN]},
                {"prompt": [ASKED, legacy, {"role": "function", "content": 12}], "functions": json.dumps(RAIN)},
                {"prompt": json.dumps(plain["prompt"]), "chat_template_kwargs": {"tools": [anthropic]}},
            ]
        )
    ) == {text}


def test_arrows_filler_is_not_shown_or_trained_and_a_real_null_is(tmp_path):
    rows = [
        {"messages": [ASKED, calling(tool["name"], arguments)], "tools": [tool]}
        for tool, arguments in [(RAIN, {"town": "Oslo"}), (TIDE, {"hour": 3})]
    ]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_json(tmp_path / "rows.jsonl")
    words = templates.tokenizer("qwen2_5")
    for source in (table, tmp_path / "rows.parquet", tmp_path / "rows.jsonl"):
        assert templates.pieces(words, source) == templates.pieces(words, rows)
    assert "null" in trained({"messages": [ASKED, calling("rain", {"town": None})], "tools": [RAIN]})[0]


def test_a_templated_message_goes_in_as_it_stands_or_is_refused():
    text = "<|im_start|>system\nThink.<|im_end|>\n<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n<think>"
    rows = [{"prompt": [{"role": "user", "content": text}]}]
    assert prompts(rows, chat={"template": "none"}) == [text]
    for family in ("qwen2_5", "llama3_2"):
        with pytest.raises(RollwiseError, match=r"--chat\.template none"):
            prompts(rows, family)


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nNo.<|im_end|>\n"),
        ("smollm3", "<think>\nHm.\n</think>\n\nNo.<|im_end|>\n"),
        ("glm5_1", "Hm.</think>No.<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_the_models_own_form(family, turn):
    assert trained({"messages": [ASKED, said("No.", reasoning="Hm.")]}, family) == [turn]
    assert trained({"question": "Rain?", "reasoning": "Hm.", "response": "No."}, family) == [turn]


def test_a_turn_follows_the_empty_reasoning_that_only_the_sampler_is_given():
    row = {"messages": [ASKED, said("No.")]}
    ((context, turn),) = templates.pieces(templates.tokenizer("gemma4_v10"), [row])
    assert (context[1], turn[1]) == (*prompts([row], "gemma4_v10"), "No.<turn|>\n")


def test_a_template_sees_the_given_day():
    assert "03 Feb 2026" in prompts([{"prompt": "?"}], "llama3_2", {"date": datetime.date(2026, 2, 3)})[0]
    assert str(datetime.date.today().year) in prompts([{"prompt": "?"}], "gptoss")[0]


@pytest.mark.parametrize(
    ("row", "family", "message"),
    [
        ({"messages": [{"role": "critic", "content": "?"}, said("a")]}, "qwen2_5", "role 'critic'"),
        ({"messages": [ASKED, said("a", function_calls="f()")]}, "qwen2_5", "key 'function_calls'"),
        ({"messages": [ASKED, said("a", weight=0.5)]}, "qwen2_5", "'weight' is 0.5"),
        ({"messages": [ASKED, said("a", weight=0)]}, "qwen2_5", "marked as not to be trained"),
        ({"messages": [ASKED, said([{"type": "audio", "audio": "a"}])]}, "qwen2_5", "type 'audio'"),
        ({"messages": [ASKED, said([{"type": "text", "words": "a"}])]}, "qwen2_5", "key 'words'"),
        ({"messages": [ASKED, said([{"type": "text", "text": "a", "train": False}])]}, "qwen2_5", "key 'train'"),
        ({"messages": [ASKED, said("")]}, "qwen2_5", "turns is empty"),
        ({"messages": [ASKED, calling("rain", "{town")]}, "qwen2_5", "object of 'arguments'"),
        ({"messages": [ASKED, {"from": "function_call", "value": "rain in Oslo"}]}, "qwen2_5", "a tool call needs"),
        ({"prompt": "a", "completion": "b", "label": False}, "qwen2_5", "'label' is False"),
        *(({"prompt": "a", "completion": "0.5", "label": no}, "qwen2_5", "'label' is") for no in (0, 0.0, "0", -1)),
        ({"messages": [ASKED, said("a")], "kto_tag": False}, "qwen2_5", "'kto_tag' is False"),
        ({"prompt": "Translate.", "input": "Hello", "output": "b"}, "qwen2_5", "'input' is not in the prompt"),
        ({"messages": [ASKED, said("a")], "documents": [{"text": "b"}]}, "qwen2_5", "'documents' is not in"),
        ({"messages": [ASKED, said("a"), ASKED], "chosen": said("b")}, "qwen2_5", "preference pair.*completion chosen"),
        ({"messages": [ASKED, said("a")], "chat_template_kwargs": {"rules": "b"}}, "qwen2_5", "never reads"),
        ({"prompt": "a", "completion": "b", "tools": ["hammer"]}, "qwen2_5", "--dataset.ignore tools"),
        ({"prompt": "a", "completion": "b", "history": "A cough."}, "qwen2_5", "--dataset.ignore history"),
        ({"question": [[ASKED], [ASKED]], "completion": "b"}, "qwen2_5", "2 turns without the replies"),
        (
            {"system": "a", "messages": [{"role": "system", "content": "b"}, ASKED, said("c")]},
            "qwen2_5",
            "that the messages have",
        ),
        ({"messages": [ASKED, said("a")], "tools": [RAIN]}, "smollm2", "does not show the row's tools"),
        ({"messages": [ASKED, said("a", thinking="b")]}, "qwen2_5", "leaves out the reasoning"),
        ({"messages": [ASKED, {"role": "tool", "content": "Rain"}, said("a")]}, "phi4", "message 2, tool"),
        ({"messages": [ASKED | {"content": "Hm</think>No"}, said("Hm</think>No")]}, "deepseek_r1_distill", "the text"),
    ],
)
def test_what_is_not_understood_or_would_vanish_is_refused_by_name(row, family, message):
    with pytest.raises(RollwiseError, match=f"row 1: .*{message}"):
        trained(row, family)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"messages": [ASKED, said("Earlier."), ASKED], "response": "No."}, "No."),
        ({"input": [ASKED], "output": "No.", "reasoning": "off"}, "No."),
        ({"instruction": "Edges?", "output": '[{"from": "A", "to": "B"}]'}, '[{"from": "A", "to": "B"}]'),
        ({"prompt": "True?", "completion": "False", "label": "False"}, "False"),
        ({"prompt": "Class?", "completion": "It is 0.", "label": 0}, "It is 0."),
    ],
)
def test_a_completion_is_the_rows_own_text(row, text):
    assert trained(row) == [f"{text}<|im_end|>\n"]


def test_results_follow_the_order_of_their_calls():
    calls = [{"id": town, "function": {"name": "rain", "arguments": {"town": town}}} for town in ("Oslo", "Rome")]
    results = [{"role": "tool", "tool_call_id": town, "content": f"{town} is wet"} for town in ("Rome", "Oslo")]
    (text,) = prompts([{"prompt": [ASKED, said("", tool_calls=calls), *results]}])
    assert 0 < text.index("Oslo is wet") < text.index("Rome is wet")


def test_tags_and_schemas_that_the_data_has_written_out_are_not_written_twice():
    system = {"role": "system", "content": f"<tools>{RAIN}</tools>"}
    results = {"role": "tool", "content": "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"}
    (text,) = prompts([{"prompt": [system, ASKED, said("..."), results], "tools": [RAIN]}])
    assert results["content"] in text and text.count("<tool_response>") == 2 and text.count("parameters") == 1


def test_an_ignored_key_is_left_out():
    row = {"messages": [ASKED, said("a", thinking="b", toxic=False)]}
    assert trained(row, ignore=["thinking", "toxic"]) == ["a<|im_end|>\n"]
    unknown = {"history": "A cough.", "weight": 70}
    assert trained(row | unknown, ignore=["thinking", "*"]) == ["a<|im_end|>\n"]


def test_with_a_star_a_run_leaves_out_the_tools_that_its_template_cannot_show(model_folder, tmp_path):
    rows = [{"system": "add", "prompt": "1+1", "tools": [RAIN]}]
    with pytest.raises(RollwiseError, match="does not show the row's tools"):
        train(model_folder(), tmp_path, data=rows, steps=1)
    (row,) = train(model_folder(), tmp_path, data=rows, steps=1, prompts=1, dataset={"ignore": ["*"]}).metrics
    assert row["tokens/prefilled"] == len(tiny.tokenizer().encode("<s><system>add<user>1+1<bot>")) - 1


def test_beside_a_system_column_a_reward_still_gets_text(model_folder, tmp_path):
    seen = []

    def watch(prompts, completions, **_):
        seen.extend(zip(prompts, completions, strict=True))
        return [0.0] * len(prompts)

    (row,) = train(model_folder(), tmp_path, watch, [{"system": "add", "prompt": "1+1"}], steps=1, prompts=1).metrics
    assert {(prompt, type(completion)) for prompt, completion in seen} == {("1+1", str)}
    assert row["tokens/prefilled"] == len(tiny.tokenizer().encode("<s><system>add<user>1+1<bot>")) - 1
