import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from looping import ROWS, never, starts_in_hex, train, write_rows

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.evaluation import measure
from rollwise.evaluation.statistics import Sample, interval, majority, paired, pass_at, summarise
from rollwise.rollout import writers
from rollwise.storage.files import Journal


def outcomes(table):
    return [[Sample(float(right), bool(right), None, 1, False, False) for right in row] for row in table]


def test_pass_at_k_is_the_mean_over_all_subsets():
    for correct, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at(k, 6, correct) == pytest.approx(np.mean([subset[0] < correct for subset in subsets]))


@pytest.mark.parametrize(("votes", "expected"), [("aab", 1), ("abb", 0), ("ab", 0.5), ("a--", 1), ("--", 0)])
def test_majority_vote(votes, expected):
    assert majority([Sample(0, v == "a", v.strip("-") or None, 1, False, False) for v in votes]) == expected


@pytest.mark.parametrize("right", [0, 3, 30])
def test_for_single_samples_the_interval_is_wilsons(right):
    expected = scipy.stats.binomtest(right, 30).proportion_ci(method="wilson")
    assert interval(right / 30, [1] * right + [0] * (30 - right)) == pytest.approx(tuple(expected), abs=1e-6)


def test_intervals_hold_their_level_and_copies_do_not_narrow_them():
    rng, covered, different = np.random.default_rng(0), 0, 0
    for _ in range(400):
        chances = rng.beta(0.5, 1.5, 40)[:, None]  # their mean is 0.25
        first, second = (outcomes(rng.random((40, 4)) < chances) for _ in range(2))
        summary = summarise(first, range(40))
        covered += summary["low"] <= 0.25 <= summary["high"]
        different += not paired(first, second, range(40))["within_noise"]
    assert 370 <= covered <= 395 and different <= 30
    assert summarise(first * 32, list(range(40)) * 32)["high"] == pytest.approx(summary["high"])


def test_results_come_by_data_source(model_folder):
    def right_for_a(completions, data_source, **_):
        return [float(source == "a") for source in data_source]

    data = [row | {"data_source": "aab"[i % 3]} for i, row in enumerate(ROWS)]
    result = evaluate(model_folder(), data, right_for_a, samples=4, max_tokens=3)
    assert result["accuracy"] == result["pass@4"] == pytest.approx(2 / 3) and result["truncated"] > 0.8
    assert {name: (each["accuracy"], each["problems"]) for name, each in result["sources"].items()} == {
        "a": (1, 8),
        "b": (0, 4),
    }


def test_an_interrupted_evaluation_resumes_and_its_file_can_be_graded(model_folder, tmp_path, monkeypatch, capsys):
    settings = {"samples": 4, "max_tokens": 6, "engine.max_rows": 12}
    expected, sampled, extend = evaluate(model_folder(), ROWS, **settings), [], writers.extend

    async def watched(requests):
        leaves = await extend(requests)
        sampled.append(leaves)
        if len(sampled) == 9:
            raise KeyboardInterrupt
        return leaves

    monkeypatch.setattr(writers, "extend", watched)
    with pytest.raises(KeyboardInterrupt):
        evaluate(model_folder(), ROWS, **settings, out=tmp_path)
    (path,) = tmp_path.glob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-20])  # as if killed while writing
    assert evaluate(model_folder(), ROWS, **settings, out=tmp_path) == expected | {"responses": str(path)}
    assert len(sampled) == 9 + 5  # seven problems were whole

    assert main(["grade", str(path), "--json"]) == 0
    rewards = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    assert len(rewards) == 48 and np.mean(rewards) == pytest.approx(expected["accuracy"])
    assert evaluate(model_folder("mistral"), ROWS, **settings, out=tmp_path)["responses"] != str(path)


def test_two_models_are_compared_on_paired_problems(model_folder, tmp_path, capsys, request):
    trained = train(model_folder(), tmp_path / "run", steps=15, samples=8, lr=5e-3).folder
    same = evaluate(model_folder(), ROWS, starts_in_hex, samples=8, max_tokens=2, against=model_folder())
    assert same["against"]["difference"] == 0 and same["against"]["within_noise"]
    reward = f"{request.config.rootpath}/tests/looping.py:starts_in_hex"
    flags = [
        "--data",
        write_rows(tmp_path / "d.jsonl"),
        "--reward",
        reward,
        "--samples",
        "8",
        "--max-tokens",
        "2",
    ]
    assert main(["eval", "--model", str(trained), "--against", model_folder(), *flags]) == 0
    assert "beyond noise" in capsys.readouterr().out


def test_the_suite_runs_with_the_papers_protocol(model_folder, public_data):
    result = evaluate(model_folder(), "repo-math", benchmark_dir=public_data, limit=2, max_tokens=2)
    protocols = {name: (r["samples"], r["temperature"], r["top_p"]) for name, r in result["benchmarks"].items()}
    assert protocols == dict.fromkeys(["gsm8k", "math500", "minerva", "olympiadbench"], (1, 0.2, 0.95)) | dict.fromkeys(
        ["aime24", "aime25", "amc23"], (32, 0.2, 0.95)
    )
    assert result["problems"] == 14
    with pytest.raises(RollwiseError, match="'aime42' is not the name of a benchmark"):
        evaluate(model_folder(), "gsm8k,aime42")


def test_responses_outlive_a_broken_reward(model_folder, tmp_path, monkeypatch):
    with pytest.raises(RollwiseError, match="ZeroDivisionError"):
        evaluate(model_folder(), ROWS, lambda completions: 1 / 0, max_tokens=3, out=tmp_path)
    monkeypatch.delattr(measure, "grow")
    assert evaluate(model_folder(), ROWS, starts_in_hex, max_tokens=3, out=tmp_path)["problems"] == len(ROWS)


def test_a_runs_model_is_prompted_as_it_was_trained(model_folder, tmp_path):
    def responses(model, **settings):
        path = evaluate(model, ROWS, max_tokens=6, out=tmp_path / "responses", **settings)["responses"]
        return [row["response"] for row in Journal(Path(path)).read()]

    prompting = {"system": "abc", "chat": {"args": {"enable_thinking": True}}}
    run = train(model_folder(), tmp_path / "run", never, steps=1, **prompting)
    assert responses(run.folder) == responses(run.model) == responses(model_folder(), **prompting)
    assert responses(run.folder) != responses(run.folder, system=None)


def test_training_evaluates_on_benchmarks_and_on_files_with_other_columns(model_folder, tmp_path, monkeypatch, caplog):
    own = {"data": [{"text": "9+1", "gold": "10"}], "dataset": {"prompt": "text", "answer": "gold"}, "steps": 1}
    assert train(model_folder(), tmp_path / "a", eval={"data": ROWS}, **own).metrics[0]["eval/problems"] == len(ROWS)
    (tmp_path / "amc23").mkdir()
    write_rows(tmp_path / "amc23/test.jsonl")
    result = train(model_folder(), tmp_path / "b", eval={"data": "amc23", "benchmark_dir": tmp_path}, **own)
    assert "eval/amc23/accuracy" in result.metrics[0]
    monkeypatch.chdir(tmp_path)
    assert evaluate(model_folder(), "amc23", max_tokens=1)["samples"] == 1
    assert "amc23 is read from ./amc23 as plain data" in caplog.text
