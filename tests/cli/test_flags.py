import importlib
import re
import shlex

import pytest

from rollwise.cli import main
from rollwise.config.config import Config

KEY = "sk-4f9a7c1e2b"


def given(typed):
    name, *words = shlex.split(typed)
    return importlib.import_module(f"rollwise.cli.{name}").command.make_context(name, words).params["given"]


@pytest.mark.parametrize(
    ("typed", "settings"),
    [
        ("recipe.yaml", {}),
        ("--seed 0", {"seed": "0"}),
        ("--seed 1 --seed 2", {"seed": "2"}),
        ("--system null --log.to null --chat.args null", {"system": None, "log.to": None, "chat.args": None}),
        ("--replay.enabled --explore.enabled false", {"replay.enabled": "true", "explore.enabled": "false"}),
        ("--resume recipe.yaml", {"resume": True}),
        ("--graph.schedule 5,2 --graph.schedule [3]", {"graph.schedule": ["5", "2", "3"]}),
        ("--reward a,b.py:f --reward math", {"reward": ["a,b.py:f", "math"]}),
        ("--sampling.stop-tokens [END] --sampling.stop-tokens ,", {"sampling.stop_tokens": ["[END]", ","]}),
        ("--chat.args a=x,y --chat.args b=false", {"chat.args": {"a": "x,y", "b": False}}),
        ("--max_tokens 3 --out=my_run", {"max_tokens": "3", "out": "my_run"}),
        (
            "--algorithm.per-token -2 --algorithm.on --algorithm.b=x",
            {"algorithm": {"per_token": -2, "on": True, "b": "x"}},
        ),
    ],
)
def test_only_the_flags_that_were_typed_become_settings(typed, settings):
    assert given(f"train {typed}") == settings


@pytest.mark.parametrize("text", ["007", "", "None", r"\boxed{a_1}, 5%", "-x", "- one_two", "---", "--", "~", "$HOME"])
def test_text_stays_as_it_was_typed(text):
    typed = shlex.join(["train", "--system", text, "--sampling.stop", text, "--dataset.template=--a_b"])
    assert given(typed) == {"system": text, "sampling.stop": [text], "dataset.template": "--a_b"}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train --out --resume", "--out needs a value"),
        ("export run --out --adapter", "--out needs a value"),
        ("train --steps", "'--steps' requires an argument"),
        ("train --ranks two", "'--ranks'"),
        ("train --help lor", "Did you mean 'lora'?"),
        ("export run", "Missing option '--out'"),
        ("export run --out a --adaptor", "'--adapter'"),
        ("controls run --samples 3", "Did you mean 'controls.samples'?"),
        ("controls run --dataset.template x", "rollwise controls does not read dataset.template"),
        ("eval --engine.shard-size 2", "rollwise eval does not read engine.shard_size"),
        ("grade rows.jsonl --dataset.overlong drop", "rollwise grade does not read dataset.overlong"),
        (f"train --search.ulr=http://host/?key={KEY}", "Did you mean 'search.url'?"),
        (f"train --search.url:http://{KEY}@host", "Unknown setting"),
        (f"train recipe.yaml http://host/?key={KEY} {KEY}", "Unexpected argument 'http://host/?<hidden>"),
        (f"train --vllm.command vllm serve --api-key {KEY}", "Unknown setting 'api_key'"),
        (f"train --ranks http://{KEY}@host", "'--ranks'"),
        (f"train --chat.args {KEY}", "--chat.args takes KEY=VALUE"),
        (f"report http://host/?key={KEY}", "fetches nothing from an address"),
    ],
)
def test_a_bad_flag_gets_a_clear_error_that_repeats_no_key(typed, message, capsys):
    assert main(typed.split()) == 2
    error = capsys.readouterr().err
    assert message in error and KEY not in error.replace("_", "-")


def flags_in_help(capsys, *topic):
    assert main(["train", "--help", *topic]) == 0
    return {flag.replace("-", "_") for flag in re.findall(r"(?m)^  --([\w.-]+)", capsys.readouterr().out)}


def test_help_shows_the_common_settings_and_the_others_on_request(capsys):
    keys = {key for key, _ in Config.leaves()}
    common = flags_in_help(capsys) & keys
    assert common > {"model", "data", "lr", "lora.rank", "eval.holdout"} and len(common) <= 25
    assert flags_in_help(capsys, "lora") == {key for key in keys if key.startswith("lora.")}
    assert flags_in_help(capsys, "all") > keys
    groups = {key.partition(".")[0] for key in keys if "." in key}
    assert [group for group in groups if not Config.model_fields[group].annotation.__doc__] == []
