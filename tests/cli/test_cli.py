import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from looping import weights, write_rows

from rollwise.algorithms.registry import METHODS
from rollwise.cli import COMMANDS, demo, main
from rollwise.config.config import Config, read_recipe

ROOT = Path(__file__).parents[2]
REWARD = "tests/looping.py:starts_in_hex"


@pytest.fixture
def command(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    data = write_rows(tmp_path / "data.jsonl")
    return ["train", "--model", model_folder(), "--data", data, "--reward", REWARD, "--max-tokens", "8"]


def test_help_imports_nothing_heavy():
    script = "import sys\nfrom rollwise.cli import *\nfor name in COMMANDS: main([name, '-h'])\nprint(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"Usage: rollwise (\w+)", printed) == list(COMMANDS)
    assert not {"torch", "transformers", "sympy", "scipy", "pyarrow"} & set(printed.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-token 3", "Unknown setting 'max_token'. Did you mean 'max_tokens'?"),
        ("--temperature 0.5", "Did you mean 'sampling.temperature'?"),
        ("--num-generations 4", "Did you mean 'samples'?"),
        ("--method grop", "Did you mean 'grpo'?"),
        ("--optim.schedule cosin", "Did you mean 'cosine'?"),
        ("--replay.strategy recent", "Did you mean 'recency'?"),
        ("--lr -1", "lr cannot be '-1': should be greater than 0"),
        ("--lr nan", "lr cannot be 'nan'"),
        ("--samples 2.5", "samples cannot be '2.5'"),
        ("--loss.kl 0.1 --sampling.top-p 0.9", "needs untruncated sampling"),
        ("--method graphpo --explore.enabled", "explore does not combine with graph growth"),
        ("--entropy.target 1", "needs explore.enabled or rehearse.enabled"),
        ("--eval.every 5", "nothing to evaluate on"),
        ("--resume", "resume needs `out`"),
        ("--model ./nowhere", "no model folder ./nowhere"),
    ],
)
def test_a_bad_setting_is_refused_with_its_fix(command, capsys, flags, message):
    assert main(command + flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {schedul: cosine}", "Did you mean 'optim.schedule'?"),
        ("lr: 1e-5\nlr: 1e-6", "'lr' is given twice"),
        ("lora: 8", "'lora' is a group of settings"),
        ("format: 99", "Upgrade"),
        ("- a list", "should hold settings"),
    ],
)
def test_a_bad_recipe_is_refused(command, tmp_path, capsys, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    assert main([*command, str(tmp_path / "recipe.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_flags_override_the_recipe_which_overrides_the_method():
    recipe = yaml.safe_load("{model: m, data: d, method: dapo, lr: 1e-5, loss: {clip_high: 0.3}, lora.rank: 4}")
    config = Config.build({"lora.rank": "8"}, recipe)
    assert (config.lr, config.loss.clip_high, config.lora.rank, config.credit.average) == (
        1e-5,
        0.3,
        8,
        "token",
    )
    switched = Config.build({"method": "repo"}, Config.build({}, recipe).plain())
    assert switched.replay.enabled and not switched.resample.enabled and switched.lora.rank == 4
    assert (switched.loss.clip_high, switched.credit.average) == (0.3, "sequence")  # the user's own, and DAPO's
    assert Config.build({"model": "m", "data": "d", "lora.rank": 4}).lr is None


def test_every_method_has_a_name_and_every_setting_has_help():
    assert f": {', '.join(METHODS)}, or" in Config.model_fields["method"].description
    assert [key for key, field in Config.leaves() if not field.description] == []


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_recipes_are_valid(recipe):
    assert Config.build({}, read_recipe(recipe)).method in recipe.name


def test_config_yaml_repeats_the_run_from_anywhere(command, tmp_path, capsys, monkeypatch):
    flags = ["--steps", "2", "--method", "dapo", "--lr", "1e-3", "--chat.args", "enable_thinking=true"]
    assert main([*command, *flags, "--eval.holdout", "3", "--system", "7", "--out", str(tmp_path / "a")]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\r" not in printed
    step = next(line for line in printed.splitlines() if line.startswith("step 2"))
    assert [step.index(word) for word in ("reward", "signal", "tok/s", "left")] == sorted(
        step.index(word) for word in ("reward", "signal", "tok/s", "left")
    )
    monkeypatch.chdir(tmp_path)
    assert main(["train", "a/config.yaml", "--out", "b"]) == 0
    assert torch.equal(weights("a/model"), weights("b/model"))


def test_a_dry_run_estimates_memory_and_writes_nothing(command, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("rollwise.learner.engine.load_policy")
    assert main([*command, "--dry-run", "--method", "repo", "--stop.epochs", "2", "--out", str(tmp_path / "run")]) == 0
    printed = capsys.readouterr().out
    assert "Estimated peak memory: 0.6 of" in printed and "50% of this run's prompts" in printed
    assert "Estimated time: " in printed and "Estimated disk: up to 1 MiB" in printed
    assert not (tmp_path / "run").exists()


def test_python_m_prints_json_alone_even_if_a_reward_prints(model_folder, tmp_path):
    (tmp_path / "noisy.py").write_text("print('hi')\ndef f(completions, **_):\n print('ho')\n return [1, 0, 0] * 4")
    flags = [
        "--data",
        write_rows(tmp_path / "d.jsonl"),
        "--reward",
        f"{tmp_path}/noisy.py:f",
        "--max-tokens",
        "3",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "rollwise", "eval", "--model", model_folder(), *flags, "--json"],
        capture_output=True,
        check=True,
    )
    result = json.loads(done.stdout)
    assert (result["accuracy"], result["problems"]) == (pytest.approx(1 / 3), 12)


def test_the_demo_shows_answers_and_its_control_and_prints_one_object(model_folder, tmp_path, capfd, monkeypatch):
    small = {"model": model_folder(), "steps": 2, "eval.data": "generated:stories,count=8", "max_tokens": 3}
    monkeypatch.setattr(demo, "SETTINGS", demo.SETTINGS | small)
    assert main(["demo", "--out", str(tmp_path), "--json"]) == 0
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert (result["before"], result["after"]) == (rows[0]["eval/accuracy"], rows[-1]["eval/accuracy"])
    assert result["control"] >= result["before"] and result["problems"] == 8
    assert result["seconds"] > result["training_seconds"] > 0
    assert printed.err.count("    after ") == 4
    assert printed.err.index("    after ") < printed.err.index("best control\n")
