"""Reasoning Gym as a source and a reward, against the library itself."""

import json
import os
import subprocess
import sys

import pytest
import reasoning_gym

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.data.load import load_problems, overlap
from rollwise.data.settings import DataSettings
from rollwise.rewards.scorer import Response, Scorer
from rollwise.rewards.settings import RewardSettings


def load(spec, split="train"):
    return load_problems(f"reasoning-gym:{spec}", DataSettings(), default_split=split)


@pytest.fixture(scope="module")
def score():
    with Scorer(["reasoning-gym"], RewardSettings(workers=1, worker_seconds=1)) as scorer:
        yield lambda problem, text, **more: scorer.score([Response(problem, text, **more)])[0]


def test_the_problems_are_the_librarys_and_the_test_split_has_others():
    problems = load("basic_arithmetic, count=20, seed=3, max_terms=3, allow_negation=false, operators=['+', '*']")
    options = {"max_terms": 3, "allow_negation": False, "operators": ["+", "*"]}
    entries = reasoning_gym.create_dataset("basic_arithmetic", size=20, seed=3, **options)
    assert [(p.prompt, p.answer) for p in problems] == [(entry["question"], entry["answer"]) for entry in entries]
    assert overlap(load("chain_sum,count=50"), load("chain_sum,count=50", "test")) == 0


@pytest.mark.parametrize(
    "task", ["spell_backward", "countdown", "n_queens", "simple_integration", "prime_factorization"]
)
def test_the_gold_is_right_however_it_is_marked(score, task):
    for problem in load(f"{task},count=2"):
        assert score(problem, f"<think>hm</think> So <answer>0</answer>, no: <answer>{problem.answer}</answer>").correct
        assert score(problem, f"<think>hm</think>\n{problem.answer}").correct
        assert not score(problem, f"<think>{problem.answer}").correct
        assert not score(problem, problem.answer, truncated=True).correct
        assert score(problem, f"<answer>{problem.answer}</answer> And", truncated=True).correct
        wrong = score(problem, "no idea")
        assert not wrong.correct and not wrong.failure


def test_partial_credit_is_the_librarys_also_for_its_entries_given_as_rows(score):
    dataset = reasoning_gym.create_dataset("spell_backward", size=1, seed=0)
    (problem,) = load_problems(list(dataset), DataSettings())
    nearly = problem.answer[:-1] + "?"
    assert 0 < score(problem, nearly).reward == dataset.score_answer(nearly, dataset[0]) < 1


@pytest.mark.parametrize("task", ["n_queens", "countdown"])
def test_an_answer_is_not_run_as_a_program(score, tmp_path, task):
    (problem,) = load(f"{task},count=1")
    assert score(problem, f"open('{tmp_path}/made', 'w')").reward == 0
    assert not (tmp_path / "made").exists()


def test_an_answer_that_never_ends_is_cut_short(score):
    assert score(load("countdown,count=1")[0], "9**9**9**9").failure == "timeout"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chain_sums", "Did you mean 'chain_sum'"),
        ("chain_sum,terms=3", "no option 'terms'. It has min_terms"),
        ("chain_sum,max_terms=few", "cannot take max_terms=few"),
        ("chain_sum,count=0", "cannot take count=0"),
        ("chain_sum,max_terms=1", "max_terms must be"),
    ],
)
def test_a_wrong_task_or_option_is_named(spec, message):
    with pytest.raises(RollwiseError, match=message):
        load(spec)


def test_a_task_that_goes_through_sets_is_drawn_alike_in_every_process(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first = load_problems("reasoning-gym:ransom_note,count=8", DataSettings())
    program = (
        "import reasoning_gym as g; print([e['question'] for e in g.create_dataset('ransom_note', size=8, seed=0)])"
    )
    fixed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "0"}, text=True
    )
    assert fixed.strip() == str([problem.prompt for problem in first])


def test_other_problems_are_refused():
    problems = load_problems([{"prompt": "1+1", "answer": "2"}], DataSettings())
    with pytest.raises(RollwiseError, match="source_dataset"):
        Scorer(["reasoning-gym"], RewardSettings()).check(problems)


def test_in_a_mixture_its_part_has_its_reward():
    config = Config.build({"model": "m", "mixture": {"gym": "reasoning-gym:chain_sum", "own": "rows.jsonl"}})
    assert config.all_rewards == ["reasoning-gym", "math"]


def test_the_command_line_trains_with_its_scoring_unasked(model_folder, tmp_path):
    data = "reasoning-gym:spell_backward,count=8"
    small = "--steps 1 --max-tokens 48 --engine.device cpu --rewards.workers 1"
    assert (
        main(f"train --model {model_folder()} --data {data} --eval.data {data} --out {tmp_path} {small}".split()) == 0
    )
    _, step, evaluation = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert 0 < step["rewards/reasoning-gym/mean"] < 1 and step["updates/taken"] == 1
    assert evaluation["eval/problems"] == 8


def test_halting_pays_only_the_right_word(score):
    (problem,) = load("game_of_life_halting,count=1")
    other = {"True": "False", "False": "True"}[problem.answer]
    assert [score(problem, text).reward for text in (problem.answer.lower(), other, "banana")] == [1, 0, 0]
