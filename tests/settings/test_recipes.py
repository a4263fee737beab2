"""Recipes, studies and flags as people type them, and configurations as runs write them."""

import random
from pathlib import Path

import pytest
import yaml

from rollwise.cli import main, train
from rollwise.config.config import Config, read_recipe, to_yaml
from rollwise.errors import RollwiseError
from rollwise.migrations import migrate_recipe
from rollwise.settings.keys import dotted
from rollwise.settings.recipes import read_yaml, write_yaml
from rollwise.study.settings import Study

ROOT = Path(__file__).parents[2]
LATEX = r"\frac \text{a} \times \right \neq \alpha \sqrt \xi \( \rank \thinspace \b \0 \_"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "recipe.yaml").write_text(text, "utf-8")
        return Config.build({}, {"model": "m", "data": "d"} | read_recipe(tmp_path / "recipe.yaml")).values()

    return read


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        (r'system: "Put it in \boxed{}"', "system", r"Put it in \boxed{}"),
        (f'system: "{LATEX}"', "system", LATEX),
        (r'system: "a\nb\tc \\boxed \"d\" \u00e9"', "system", 'a\nb\tc \\boxed "d" é'),
        (r"system: '\boxed{} #### \n'", "system", r"\boxed{} #### \n"),
        ("system: |-\n  End with #### 5", "system", "End with #### 5"),
        ("system: Be brief.  # a comment", "system", "Be brief."),
        ("system: no", "system", "no"),
        ("system: null", "system", None),
        (r'dataset: {template: "# {input}\nanswer ="}', "dataset.template", "# {input}\nanswer ="),
        (r'sampling: {stop: ["\n", 010]}', "sampling.stop", ("\n", "010")),
        ("steps: 010", "steps", 10),
        ("steps: 1e3", "steps", 1000),
        ("steps: 1_000 # a comment", "steps", 1000),
        ("stop: {tokens: 2.5e6}", "stop.tokens", 2_500_000),
        ("lr: 1e-5", "lr", 1e-5),
        ("out: 1.10", "out", "1.10"),
        ("out: 2024-03-04", "out", "2024-03-04"),
        ("out: 12:30", "out", "12:30"),
        (r'out: "C:\Users\me"', "out", r"C:\Users\me"),
        ("data: 2024_03", "data", "2024_03"),
        ("data: [{prompt: Q, answer: 007, n: 7}]", "data", [{"prompt": "Q", "answer": "007", "n": 7}]),
        ("eval.data: [{prompt: Q, answer: 007}]", "eval.data", [{"prompt": "Q", "answer": "007"}]),
        ("eval: {data: {2024: 1.10}}", "eval.data", {"2024": "1.10"}),
        ("system: null # later", "system", None),
        ('format: 1\nsystem: "\\boxed{}"', "system", r"\boxed{}"),
        ("dataset.config: no", "dataset.config", "no"),
        ("order: {shuffle: no}", "order.shuffle", False),
        ("eval:\nchat:\n  args:", "chat.args", {}),
        ("reward:\n  # - format", "reward", ["math"]),
        ("method: dapo\nloss:", "loss.clip_high", 0.28),
        ("optim:\n  max_grad_norm:", "optim.max_grad_norm", None),
        ("chat.args: {a: off, b: 0.5, c: 2024-03-04}", "chat.args", {"a": False, "b": 0.5, "c": "2024-03-04"}),
    ],
)
def test_a_recipe_means_what_was_typed(read, caplog, text, key, value):
    assert read(text)[key] == value
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("system: End with #### and the number", "line 1: YAML takes '#### and .* for a comment.*single quotes"),
        ("system: Follow rule #1", "for a comment"),
        ("graph:\n  delimiter: ####", "line 2: .*'graph.delimiter'"),
        ("dataset:\n  template: # {input}", "for a comment"),
        ("dataset:\n  template: {question}", "braces of 'dataset.template'"),
        ("system: Answer: briefly", "(?s)line 1.*single quotes"),
        (r'data: "sets\train.jsonl"', "a backslash of 'data' became a tab"),
        ("stop: {tokens: 250.000}", "may separate thousands"),
        ("stop: {minutes: 1:30}", "cannot be '1:30'"),
        ("steps: 1.5e0", "steps cannot be '1.5e0'"),
        ("steps: 1e999999999", "steps cannot be"),
        ("eval: {holdout: yes}", "give a number"),
        ("max_tokens: 1\nmax-tokens: 2", "line 2: 'max_tokens' is given twice"),
        ("lora.rank: 1\nlora: {rank: 2}", "line 2: 'lora.rank' is given twice"),
        ("evl:", "Unknown setting 'evl'"),
        ("system: " + "[" * 200 + "]" * 200, "nested more than 50"),
        ("system: " + "[" * 1000 + "]" * 1000, "nested more than 50"),
        ("chat.args." + "a." * 400 + "a: 1", "nested more than 50"),
        ("chat: &own {args: *own}", "holds itself"),
    ],
    ids=lambda value: value[:30],
)
def test_a_recipe_that_may_mean_something_else_is_refused(read, text, message):
    with pytest.raises(RollwiseError, match=message):
        read(text)


@pytest.mark.parametrize("text", ["system: Put # before it", "out: try #2"])
def test_a_comment_that_may_be_text_is_reported(read, caplog, text):
    read(text)
    assert "for a comment" in caplog.text


AWKWARD = ["\boxed{}", r"\boxed{}", "a\t\neq \times", "a #### b", "010", "089", "1e6", "1.10", "no", "é\u2028a \n" * 40]


def with_comments(text):
    return f"# mine\n\n{text}".replace("\nsteps: null", "\nsteps:   null  # later")


def holding(text):
    settings = {"model": "m", "data": "d", "system": text, "out": text, "chat.args": {"a": text, "b": 1e-7}}
    return Config.build(settings | {"sampling.stop": ["\n"], "lr": 1e-5})


@pytest.mark.parametrize("text", AWKWARD, ids=lambda text: ascii(text[:12]))
def test_what_a_run_writes_reads_back_the_same_with_or_without_comments(read, text):
    config = holding(text)
    written = to_yaml(config.plain())
    assert read(written) == read(with_comments(written)) == config.values()
    assert yaml.safe_load(written)["chat"]["args"] == config.chat.args


@pytest.mark.parametrize("text", AWKWARD, ids=lambda text: ascii(text[:12]))
def test_a_configuration_of_format_1_keeps_its_meaning_when_it_is_edited(read, text):
    stored = yaml.safe_load((ROOT / "tests/stored/format-1/buffers/config.yaml").read_text("utf-8"))
    stored |= {"system": text, "out": text, "chat": {"args": {"a": text}}, "steps": None}
    del stored["lora"]
    written = yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)
    for values in (read(written), read(with_comments(written))):
        assert (values["system"], values["out"], values["chat.args"]) == (text, text, {"a": text})


def test_random_text_reads_back_the_same():
    pieces = [*"\\\"'#:-. \n\t\r\b\f\x85\u2028{}01e+_n", "eq", "imes", "null", "~", "0x", "é", "word " * 9]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(1500)]
    values = {"chat": {"args": {"texts": texts, "keys": dict.fromkeys([*texts, 7], 1)}}}
    assert read_yaml(write_yaml(values), "written", Config) == values


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/stored/**/config.yaml")), ids=lambda path: path.parent.name)
def test_a_stored_configuration_reads_as_plain_yaml_does(read, path):
    text = path.read_text("utf-8")
    stored = dotted(Config, yaml.safe_load(text))
    version = stored.pop("format")
    stored = migrate_recipe(stored, version)
    assert read(text) == read(f"# edited\n{text}") == Config.build({}, stored).values()


def test_a_study_is_read_as_recipes_are(tmp_path):
    (tmp_path / "study.yaml").write_text(
        'base:\n  {model: 1.10, data: d, system: "\\boxed{}", loss: , eval: {holdout: 8}}\n'
        "budget: {tokens: 1e6}\nseeds: [010]\nlearning_rates: [1.5e-5]\n"
        "arms:\n  no:\n  1.10: &own {samples: 010, prompts: 2}\n  more: {<<: *own, prompts: 4}\n"
    )
    study = Study.open(str(tmp_path / "study.yaml"))
    assert (list(study.arms), study.seeds, study.learning_rates) == (["no", "1.10", "more"], [10], [1.5e-5])
    config = study.config("more", 0, None, searching=False)
    assert (config.model, config.system) == ("1.10", r"\boxed{}")
    assert (config.samples, config.prompts, config.stop.tokens) == (10, 4, 1_000_000)


@pytest.mark.parametrize(
    ("flag", "text", "value"),
    [
        ("stop.tokens", "1e6", 1_000_000),
        ("steps", "010", 10),
        ("system", "1e6", "1e6"),
        ("sampling.stop", r"\neq 0\nanswer", ("\\neq 0\nanswer",)),
        ("chat.args", "n=1e6", {"n": 1_000_000}),
        ("chat.args", "end=Answer: #### 010", {"end": "Answer: #### 010"}),
        ("chat.args", "day=2024-03-04", {"day": "2024-03-04"}),
        ("chat.args", "sizes=[0.5, 010]", {"sizes": [0.5, 10]}),
        ("chat.args", '{"think": false, "p": 0.5}', {"think": False, "p": 0.5}),
    ],
)
def test_a_flag_means_what_was_typed(flag, text, value):
    flags = train.command.make_context("train", ["--model", "m", "--data", "d", f"--{flag}", text]).params["given"]
    assert Config.build(flags).values()[flag] == value


@pytest.mark.parametrize(("system", "warning"), [("\boxed{}", "LaTeX had a backslash"), (r"a\nb", "two characters")])
def test_a_backslash_that_went_astray_is_reported(model_folder, caplog, system, warning):
    flags = ["--model", model_folder(), "--data", "generated:countdown,count=4", "--reward", "countdown"]
    assert main(["train", *flags, "--system", system, "--dry-run"]) == 0
    assert warning in caplog.text


@pytest.mark.parametrize("nest", [lambda inner: [inner], lambda inner: {"a": inner}], ids=["lists", "dicts"])
@pytest.mark.parametrize("key", ["system", "chat.args.a"])
def test_deep_nesting_from_python_is_refused(key, nest):
    value = 1
    for _ in range(5000):
        value = nest(value)
    with pytest.raises(RollwiseError, match=r"nested more than|system cannot be \[\["):
        Config.build({"model": "m", "data": "d", key: value})


@pytest.mark.parametrize(("key", "step"), [("checkpoint.reread", "Leave it out"), ("review.max_gb", "replay.max_gb")])
def test_a_removed_setting_is_named_as_removed(read, key, step):
    with pytest.raises(RollwiseError, match=f"'{key}' has been removed. {step}"):
        read(f"format: 1\nmodel: m\ndata: d\n{key}: 1")
