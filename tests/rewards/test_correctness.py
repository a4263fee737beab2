"""Which rewards decide whether an answer is correct."""

import pytest
from looping import ROWS, always, never, starts_in_hex, steps, train
from scoring import make, responses

from rollwise import evaluate
from rollwise.rewards.settings import RewardSettings

MIXED = [row | {"task": "ab"[index % 2]} for index, row in enumerate(ROWS)]


def first_task(completions, task):
    return [1.0 if own == "a" else None for own in task]


def second_task(completions, task):
    return [1.0 if own == "b" else None for own in task]


def tidy(completions):
    return [0.5] * len(completions)


def soft_format_reward(completions):
    return [1.0] * len(completions)


def information(completions):
    return [None if text == "?" else float(text == "19") for text in completions]


def verdicts(scorer, *texts):
    return [score.correct for score in scorer.score(responses(*texts))]


@pytest.mark.parametrize(
    ("rewards", "named"),
    [([first_task, second_task], None), ([tidy, first_task, second_task], ["first_task", "second_task"])],
)
def test_each_of_mixed_tasks_is_decided_by_its_own_reward(model_folder, tmp_path, rewards, named):
    settings = {"method": "eframe", "steps": 3, "rewards.correct_by": named}
    result = train(model_folder(), tmp_path, rewards, MIXED, **settings)
    assert [(row["accuracy"], row["prompts/hard"]) for row in steps(result)] == [(1, 0)] * 3
    assert evaluate(model_folder(), MIXED, rewards, max_tokens=2, rewards={"correct_by": named})["accuracy"] == 1


@pytest.mark.parametrize("style", ["format", soft_format_reward])
def test_a_reward_for_format_does_not_decide_wherever_it_stands(style):
    assert verdicts(make(style, information), "19", r"\boxed{18}") == [True, False]
    assert verdicts(make(information, style), "19", r"\boxed{18}") == [True, False]
    assert verdicts(make(style), r"\boxed{18}") == [True]


def test_all_that_are_named_and_apply_must_agree():
    scorer = make("format", "math", correct_by="format, math")
    assert verdicts(scorer, r"\boxed{19}", "19", r"\boxed{18}") == [True, False, False]


def test_a_failure_does_not_pass_the_decision_on():
    assert verdicts(make(lambda solution_str: int(solution_str), always), "1", "1", "x") == [True, True, False]


def test_one_name_is_one_setting_however_it_is_given():
    assert RewardSettings(correct_by=["math"]).correct_by == RewardSettings(correct_by="math").correct_by == "math"
    assert verdicts(make(never, always, correct_by="looping.py:always"), "a") == [True]


def test_a_run_says_which_reward_decides_and_when_another_should(model_folder, tmp_path, capsys, caplog):
    train(model_folder(), tmp_path, [tidy, always], steps=3, **{"log.quiet": False})
    assert "An answer is correct when 'tidy' reaches 1" in capsys.readouterr().out.partition("step 1")[0]
    assert "--rewards.correct-by always" in caplog.text
    assert "easier" not in caplog.text


def test_an_evaluation_says_so_too(model_folder, caplog):
    result = evaluate(model_folder(), ROWS, [tidy, always], max_tokens=2)
    assert "'tidy' reaches 1" in result["correctness"]
    assert "--rewards.correct-by always" in caplog.text


@pytest.mark.parametrize("rewards", [[never, soft_format_reward], [starts_in_hex, always]])
def test_wrong_answers_alone_raise_no_doubt(rewards):
    scorer = make(*rewards)
    scorer.score(responses("a", "z"))
    assert scorer.doubts() == []


def test_partial_credit_that_counts_as_correct_is_pointed_out():
    scorer = make(lambda solution_str: int(solution_str))
    scorer.score(responses("0", "1", "5"))
    assert "raise --rewards.threshold" in scorer.doubts()[0]


@pytest.mark.parametrize("name", ["pos_tag", "json_format"])
def test_a_reward_that_sounds_like_format_decides_where_no_other_applies(name):
    def other_task(completions):
        return [1.0 if text == "?" else None for text in completions]

    other_task.__name__ = name
    for scorer in (make(information, other_task), make(other_task, information)):
        assert verdicts(scorer, "19", "18", "?") == [True, False, True]
        assert scorer.doubts() == []


@pytest.mark.parametrize("texts", [("19", "18"), ("18",)])
def test_a_decider_that_passes_what_another_reward_fails_is_pointed_out(texts):
    scorer = make(always, information)
    scorer.score(responses(*texts))
    [doubt] = scorer.doubts()
    assert "passed some that 'information' fails" in doubt
    assert "--rewards.correct-by information" in doubt


@pytest.mark.parametrize(
    ("other", "named"),
    [(tidy, None), ("format", None), (lambda completions: [0, 0.5, 1], None), (information, "always")],
)
def test_partial_credit_format_and_a_named_decider_are_no_dispute(other, named):
    scorer = make(always, other, correct_by=named)
    scorer.score(responses("19", "18", "17"))
    assert scorer.doubts() == []


@pytest.mark.parametrize(("name", "texts"), [("format_reward", ["?"]), ("json_format", ["?", "18"])])
def test_format_does_not_decide_where_the_verifier_abstains(name, texts):
    def style(completions):
        return [1.0] * len(completions)

    style.__name__ = name
    score = make(information, style).score(responses(*texts))[0]
    assert (score.reward, score.correct, score.abstained) == (1, False, True)


@pytest.mark.parametrize(("name", "correct"), [("accuracy_reward", False), ("correct_format", True)])
def test_a_reward_named_for_accuracy_decides_wherever_it_stands(name, correct):
    def fails(completions):
        return [0.0] * len(completions)

    fails.__name__ = name
    assert verdicts(make(always, fails), "19") == [correct]
    assert verdicts(make("math", fails), "19") == [True]
