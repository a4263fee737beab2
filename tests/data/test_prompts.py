import string

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rollwise.data.problem import Problem
from rollwise.data.prompts import Prompter, fit_prompts
from rollwise.data.settings import ChatSettings, DataSettings
from rollwise.errors import RollwiseError

BOS = 0
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% if enable_thinking is false %}!{% endif %}{% endif %}"
)
SYSTEM, USER = {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}


def make_tokenizer(template=None, adds_bos=False):
    """A token for each character, with SentencePiece's habit of marking the first word."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "▁", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)


def text(prompt, own=TEMPLATE, system=None, **settings):
    return Prompter(make_tokenizer(own), system, ChatSettings(**settings)).text(Problem(prompt, where="row 1"))


def test_a_string_becomes_a_user_message_once():
    templated = "<|user|>Q<|end|><|assistant|>"
    in_parts = {"role": "user", "content": [{"type": "text", "text": "Q"}]}
    assert text("Q") == text([USER]) == text([in_parts]) == text(templated) == templated
    assert text("Q", template="none") == "Q"


def test_a_last_assistant_message_is_continued():
    assert text([USER, {"role": "assistant", "content": "So"}]) == "<|user|>Q<|end|><|assistant|>So"


def test_a_base_model_takes_text_and_messages():
    assert text("Q: ", own=None) == "Q: "
    assert text("Q", own=None, system="S") == text([SYSTEM, USER], own=None) == "S\n\nQ"
    dialogue = [USER, {"role": "assistant", "content": "A"}, USER]
    assert text(dialogue, own=None) == "User: Q\n\nAssistant: A\n\nUser: Q\n\nAssistant:"


def test_a_template_comes_from_text_or_a_file(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    assert text("Q", own=None, template=str(tmp_path / "chat.jinja")) == text("Q", None, template=TEMPLATE) == text("Q")
    assert text("Q", args={"enable_thinking": False}) == text("Q") + "!"


@pytest.mark.parametrize("template", [None, TEMPLATE, "{{ bos_token }}" + TEMPLATE])
@pytest.mark.parametrize("prompt", ["Q", "<s>Q", "<s><s>Q", [USER]])
def test_bos_appears_exactly_once(template, prompt):
    prompter, problem = (
        Prompter(make_tokenizer(template, adds_bos=True), None, ChatSettings()),
        Problem(prompt),
    )
    ids = prompter.encode(problem)
    assert ids[0] == BOS
    assert ids.count(BOS) == prompter.text(problem).count("<s>") == 1
    assert list(prompter.lengths([problem])) == [len(ids)]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_raw_text_is_encoded_as_the_tokenizer_would(adds_bos):
    tokenizer = make_tokenizer(adds_bos=adds_bos)
    assert Prompter(tokenizer, None, ChatSettings()).encode(Problem("a b")) == tokenizer.encode("a b")


def test_a_tokenizer_left_truncating_cuts_nothing():
    tokenizer = make_tokenizer()
    prompter = Prompter(tokenizer, None, ChatSettings())
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert len(prompter.encode(Problem("x" * 20))) == 21


def test_a_system_prompt_replaces_the_rows_own_with_a_warning(caplog):
    assert text([SYSTEM, USER], system="S") == text("Q", system="S")
    assert not caplog.text
    assert text([SYSTEM, USER], system="T") == "<|system|>T<|end|><|user|>Q<|end|><|assistant|>"
    assert "replaces the row's own system prompt" in caplog.text


DROPS = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
REJECTS = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TEMPLATE


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Q", {"own": DROPS, "system": "S"}, "drops system prompts"),
        ([SYSTEM, USER], {"own": DROPS}, "row 1: .*drops system prompts"),
        ("Q", {"own": REJECTS, "system": "S"}, "rejects system prompts"),
        ("<|user|>Q", {"system": "S"}, "already templated"),
        ("Q", {"args": {"enable_thinkng": False}}, "never reads 'enable_thinkng'.*'enable_thinking'"),
        ("Q", {"own": None, "args": {"enable_thinking": False}}, "No chat template"),
        ("Q", {"args": {"add_generation_prompt": False}}, "sets 'add_generation_prompt' itself"),
        ("Q", {"template": "missing.jinja"}, "should be a Jinja file"),
        ("Q", {"template": "{% if %}"}, "template failed"),
        ("Q", {"template": "{{ question }}"}, "leaves out the user's message"),
    ],
)
def test_input_that_would_be_lost_is_refused(prompt, options, message):
    with pytest.raises(RollwiseError, match=message):
        text(prompt, **options)


def test_overlong_prompts_are_refused_or_dropped_and_counted(caplog):
    prompter = Prompter(make_tokenizer(), None, ChatSettings())
    problems = [Problem("x" * (tokens - 1), where=f"row {tokens}") for tokens in (5, 30, 10, 20)]
    assert fit_prompts(problems, prompter, None, DataSettings()) == (problems, 0, 30)
    with pytest.raises(RollwiseError, match=r"2 of 4 .* 10 tokens \(first: row 30.*--max-tokens.*overlong drop"):
        fit_prompts(problems, prompter, 10, DataSettings(max_prompt_tokens=25))
    dropping = DataSettings(max_prompt_tokens=10, overlong="drop")
    assert fit_prompts(problems, prompter, 25, dropping) == (problems[::2], 2, 10)
    assert "2 of 4 prompts" in caplog.text
    with pytest.raises(RollwiseError, match="4 of 4"):
        fit_prompts(problems, prompter, 2, dropping)
