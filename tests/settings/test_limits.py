"""Absurd sizes are refused at once, and a dry run says whether a run fits."""

from pathlib import Path

import pytest
import yaml
from looping import write_rows

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.config.config import Config, read_recipe
from rollwise.evaluation.settings import EvalConfig

PLACES = {"model": "never-read", "data": "never-read"}
NEEDS = {
    "eval.": {"eval.holdout": 2, "eval.temperature": 1},
    "agent.": {"agent.tools": "own.py:tool"},
    "search.": {"search.corpus": "never-read"},
    "vllm.": {"vllm.command": "never-run"},
}
SHARED = """samples max_tokens engine.threads rewards.workers rewards.concurrency agent.turns agent.concurrency
agent.observation_tokens search.top_k vllm.concurrency""".split()  # noqa: SIM905
TRAINING = """prompts explore.samples eval.samples eval.max_tokens optim.passes lora.rank resample.limit
entropy.max_volume graph.summary_tokens""".split()  # noqa: SIM905


def given(key, value):
    return PLACES | NEEDS.get(key.partition(".")[0] + ".", {}) | {key: value}


@pytest.fixture
def dry_run(model_folder, tmp_path, capsys):
    def run(flags):
        data = write_rows(tmp_path / "d.jsonl")
        status = main(["train", "--model", model_folder(), "--data", data, "--dry-run", *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("read", "keys"), [(Config.build, SHARED + TRAINING), (EvalConfig.read, SHARED)])
def test_a_billion_is_refused_by_name_with_the_limit(read, keys):
    for key in keys:
        with pytest.raises(RollwiseError, match=f"{key} cannot be 1,000,000,000: the limit is"):
            read(given(key, 10**9))


@pytest.mark.parametrize(
    "settings",
    [
        {"prompts": 10**4, "samples": 10**4},
        {"prompts": 10**3, "samples": 10**3, "method": "eframe"},
        {"method": "tree", "graph.schedule": [10] * 9},
        {"steps": 10**400},
        {"seed": 2**64},
        {"stop.epochs": 1e308},
        {"engine.cache_gb": 1e308},
        {"rewards.timeout": 1e18},
    ],
)
def test_products_and_overflows_are_refused(settings):
    with pytest.raises(RollwiseError, match="the limit is"):
        Config.build(PLACES | settings)


def test_real_use_is_within_the_limits():
    large = {"prompts": 4096, "samples": 64, "max_tokens": 10**6, "steps": 10**9, "stop.tokens": 10**13, "seed": 2**63}
    assert Config.build(PLACES | large | {"engine.batch_tokens": 10**9, "method": "eframe"}).samples == 64
    recipes = list(Path(__file__).parents[2].glob("recipes/*.yaml"))
    assert recipes and all(Config.build(PLACES, read_recipe(path)) for path in recipes)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--gpu-gb 80 --ranks 8 --engine.device cuda", 0, "on 8 GPUs of 80 GiB."),
        ("--gpu-gb 24 --engine.device cpu", 0, "on a GPU of 24 GiB."),
        ("--gpu-gb 0.1", 2, "will not fit: it needs about 0.6 of 0.1 GiB"),
        ("--engine.device cpu --ranks 60000", 2, "will not fit"),
        ("--engine.device cpu --prompts 64 --samples 65536 --max-tokens 19000 --ranks 30", 2, "will not fit"),
        ("--engine.cache-gb 1e-6", 2, "for one answer of full length"),
        ("--gpu-gb nan", 2, "--gpu-gb cannot be nan"),
        ("--gpu-gb 0", 2, "--gpu-gb cannot be 0"),
        ("--ranks 0", 2, "--ranks cannot be 0"),
        ("--data generated:words,count=1000000000", 2, "the limit is"),
    ],
)
def test_a_dry_run_names_the_planned_machine_and_fails_where_the_run_would(dry_run, flags, status, words):
    found, printed = dry_run(flags)
    assert found == status and words in printed


def test_a_study_that_will_not_fit_fails_its_dry_run(model_folder, tmp_path, capsys):
    base = {"model": model_folder(), "data": write_rows(tmp_path / "d.jsonl"), "eval.holdout": 4}
    study = {"base": base, "arms": {"a": {}, "b": {"engine.cache_gb": 1e-6}}, "budget": {"tokens": 9}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    command = ["compare", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"), "--dry-run"]
    assert main(command) == 2 and "Arm 'b': The run will not fit" in capsys.readouterr().err
    assert main([*command, "--jobs", "1000000000"]) == 2 and "at most 1,024" in capsys.readouterr().err


def test_a_cache_that_cannot_be_allocated_is_named(model_folder, tmp_path, capsys):
    flags = ["--model", model_folder(), "--data", write_rows(tmp_path / "d.jsonl"), "--engine.cache-gb", "1e8"]
    assert main(["eval", *flags, "--engine.device", "cpu"]) == 2 and "Lower engine.cache_gb" in capsys.readouterr().err
