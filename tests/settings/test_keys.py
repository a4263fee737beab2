"""Settings have two spellings, and the user's own keys have one: the one that was given."""

import json

import looping
import pytest

from rollwise import GRPO
from rollwise.cli import main, train
from rollwise.config.config import Config, read_recipe, to_yaml

DOCS = {"a-b.txt": {"c-d": 1}, "a_b": 2, 3: "x"}
BASE = {"model": "m", "data": "d"}


class Weighted(GRPO):
    class Settings(GRPO.Settings):
        by_source: dict[str, float] = {}


def from_flags(*flags):
    return train.command.make_context("train", list(flags)).params["given"]


@pytest.mark.parametrize("key", ["chat.args", "vision.args"])
def test_arguments_keep_their_keys_by_every_way_in(key, tmp_path):
    typed = "{a-b.txt: {c-d: 1}, a_b: 2, 3: x}"
    (tmp_path / "typed.yaml").write_text(f"{key}: {{docs: {typed}}}")
    (tmp_path / "stored.yaml").write_text(to_yaml(Config.build(BASE | {key: {"docs": DOCS}}).plain()))
    layers = [
        {key: {"docs": DOCS}},
        {f"{key}.docs": DOCS},
        {key.partition(".")[0]: {"args": {"docs": DOCS}}},
        from_flags(f"--{key}", f"docs={typed}"),
        from_flags(f"--{key}", f"{{docs: {typed}}}"),
        read_recipe(tmp_path / "typed.yaml"),
        read_recipe(tmp_path / "stored.yaml"),
    ]
    for layer in layers:
        assert Config.build(BASE | layer).values()[key] == {"docs": DOCS}
        assert Config.build(BASE | {key: {"more": 1}}, layer).values()[key] == {"docs": DOCS, "more": 1}


def test_parts_keep_their_names_and_their_settings_have_two_spellings(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "model: m\nmixture:\n  math_v1.5: {data: 1.10, dataset: {max-row-chars: 7, split: 010}}\n"
        "  a-b: {data: x}\n  a_b: {data: y}\n  my.data: 2024\n"
    )
    flags = from_flags("--mixture", "aime-24=1.10") | {"mixture.math_v1.5.weight": 3, "eval.data.math_v1.5": "held"}
    config = Config.build(flags, read_recipe(tmp_path / "recipe.yaml"))
    sources = {name: part.data for name, part in config.mixture.items()}
    assert sources == {"math_v1.5": "1.10", "a-b": "x", "a_b": "y", "my.data": "2024", "aime-24": "1.10"}
    part = config.mixture["math_v1.5"]
    assert (part.weight, part.dataset.max_row_chars, part.dataset.split) == (3, 7, "010")
    assert config.eval.sets == {"math_v1.5": "held"}


def test_a_method_has_settings_of_its_own_with_keys_of_the_users():
    recipe = BASE | {"method": Weighted, "algorithm": {"by-source": {"aime-24": 1, "v1.5": 2}}}
    config = Config.build(from_flags("--algorithm.by-source", "{aime-24: 3}"), recipe)
    assert config.algorithm == {"by_source": {"aime-24": 3, "v1.5": 2}}


@pytest.mark.usefixtures("no_report")
def test_a_run_has_the_users_keys_and_resumes_from_a_commented_configuration(model_folder, tmp_path):
    rows = looping.write_rows(tmp_path / "rows.jsonl", looping.ROWS[:8])
    held = looping.write_rows(tmp_path / "held.jsonl", looping.ROWS[8:])
    template = "{{ docs['a-b.txt'] + messages[-1].content }}"
    settings = {
        "mixture": {"math_v1.5": rows, "aime-24": rows},
        "eval": {"data": {"aime-24": held}},
        "chat": {"template": template, "args": {"docs": {"a-b.txt": "1e6"}}},
    }
    run = looping.train(model_folder(), tmp_path / "run", data=None, steps=1, **settings).folder
    stored = run / "config.yaml"
    stored.write_text(f"# the second go\n{stored.read_text()}")
    assert main(["train", str(stored), "--resume", "--steps", "2"]) == 0
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert {"mixture/math_v1.5/reward", "mixture/aime-24/reward"} <= metrics[-2].keys()
    assert metrics[-1]["step"] == 2 and "eval/aime-24/accuracy" in metrics[-1]
    assert Config.build({}, read_recipe(stored)).chat.args == {"docs": {"a-b.txt": "1e6"}}
