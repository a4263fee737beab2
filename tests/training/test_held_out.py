"""The held-out problems are asked what the training problems are asked, and are never among them."""

import looping
import pytest
from looping import train

from rollwise import RollwiseError
from rollwise.config.config import Config
from rollwise.evaluation.inherit import plan_evaluation
from rollwise.rewards.base import TrainerState
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.training.held_out import read_parts, split_data
from rollwise.training.job import prepare
from rollwise.training.record import record_of

pytestmark = pytest.mark.usefixtures("no_report")

ROWS = [{"question": "1+1", "hint": "add", "short": "1 1", "result": "2", "answer": "9"}]
TEMPLATE = {"dataset.template": "{hint}: {question}"}


@pytest.fixture
def held_out(model_folder):
    def first(row, settings):
        config = Config.build({"model": model_folder(), "data": ROWS, "eval.data": [row]} | settings)
        with prepare(config) as job:
            (problem,) = job.held_out.problems
        return problem.prompt, problem.answer

    return first


def split_of(settings):
    config = Config.build(settings)
    return split_data(config, read_parts(config))


def test_a_template_that_does_not_fit_is_refused_and_one_of_its_own_is_taken(held_out):
    row = {"problem": "2+2", "answer": "4"}
    with pytest.raises(RollwiseError, match=r"eval\.data: .*names 'hint'.*--eval\.template"):
        held_out(row, TEMPLATE)
    assert held_out(row, TEMPLATE | {"eval.template": "add: {problem}"}) == ("add: 2+2", "4")
    with pytest.raises(RollwiseError, match=r"--eval\.template names 'problm'"):
        held_out(row, TEMPLATE | {"eval.template": "add: {problm}"})


@pytest.mark.parametrize(
    ("row", "settings", "read"),
    [
        ({"question": "2+2", "hint": "add", "answer": "4"}, TEMPLATE, ("add: 2+2", "4")),
        ({"question": "2+2", "short": "2 2", "answer": "4"}, {"dataset.prompt": "short"}, ("2 2", "4")),
        ({"question": "2+2", "result": "4", "answer": "9"}, {"dataset.prompt": "short"}, ("2+2", "4")),
        ({"question": "2+2", "answer": "4"}, {"dataset.prompt": "short"}, ("2+2", "4")),
    ],
)
def test_only_the_column_that_is_missing_goes_by_its_name(held_out, caplog, row, settings, read):
    assert held_out(row, settings | {"dataset.answer": "result"}) == read
    assert "is read without dataset." in caplog.text


def test_a_bad_row_does_not_switch_to_another_column(held_out):
    with pytest.raises(RollwiseError, match="is empty"):
        held_out({"question": "2+2", "short": "", "answer": "4"}, {"dataset.prompt": "short"})


def asked(result):
    """The prompts that the run trained on, and those that it was last evaluated on."""
    folder = RunFolder(result.folder)
    return ({row["prompt"] for row in rows} for rows in (folder.samples, Journal(folder.evaluations()[-1])))


SUMS = looping.ROWS
WORDS = "generated:words,count=12"
WHOLE_SWEEP = {"samples": 2, "max_tokens": 1, "log.samples": 99, "stop.epochs": 2}
OTHERWISE = {"data": SUMS, "dataset": {"template": "Add {prompt}."}}


@pytest.mark.parametrize(
    ("settings", "trained", "said"),
    [
        ({"data": SUMS + SUMS[:1], "eval.data": SUMS[:3]}, 9, "4 of the 13"),
        ({"data": SUMS, "eval.data": SUMS[:4], "eval.limit": 2}, 8, "4 of the 12"),
        ({"data": WORDS, "eval.data": "generated:words,count=3"}, 9, "3 of the 12"),
        ({"data": WORDS, "eval.data": WORDS, "eval.limit": 3}, 9, "3 of the 12"),
        ({"data": None, "mixture": {"a": SUMS[:6], "b": SUMS[6:]}, "eval.data": {"b": SUMS[:2]}}, 10, "2 of the 12"),
        (
            {"data": None, "mixture": {"a": SUMS, "b": OTHERWISE | {"data": SUMS[::-1]}}, "eval.holdout": 1},
            20,
            "2 of the 22",
        ),
    ],
)
def test_held_out_problems_are_not_trained_on(settings, trained, said, model_folder, tmp_path, caplog):
    training, held = asked(train(model_folder(), tmp_path, **WHOLE_SWEEP | settings))
    bare = [{prompt.removeprefix("Add ").removesuffix(".") for prompt in side} for side in (training, held)]
    assert len(training) == trained and held and not bare[0] & bare[1]
    assert f"{said} training problems are held out too" in caplog.text


def test_data_that_is_all_held_out_is_refused(model_folder, tmp_path):
    with pytest.raises(RollwiseError, match="leaves none to train on"):
        train(model_folder(), tmp_path, data=WORDS, eval={"data": WORDS})


def test_a_run_keeps_its_training_problems_and_is_not_evaluated_on_them_later(model_folder, tmp_path, caplog):
    train(model_folder(), tmp_path, **WHOLE_SWEEP, eval={"data": SUMS[:3]})
    resumed = train(model_folder(), tmp_path, **WHOLE_SWEEP | {"stop.epochs": 3}, eval={"data": SUMS[1:5]}, resume=True)
    training, held = asked(resumed)
    assert training == {row["prompt"] for row in SUMS[3:]} and held == {row["prompt"] for row in SUMS[1:3]}
    assert "2 of the 4 held-out problems have been training problems of this run" in caplog.text


def test_a_holdout_stays_where_the_data_is_read_with_a_row_less(model_folder, tmp_path):
    training, held = asked(train(model_folder(), tmp_path, **WHOLE_SWEEP, eval={"holdout": 4}))
    fewer = [row for row in SUMS if row["prompt"] != min(training)]
    settings = {"model": model_folder(), "data": fewer, "eval.holdout": 4}
    fresh, resumed = (split_of(settings | more) for more in ({}, {"out": tmp_path}))
    assert {each.prompt for each in fresh.held_out} != held == {each.prompt for each in resumed.held_out}
    assert {each.prompt for each in resumed.training} == training - {min(training)}


def test_rows_that_an_environment_tells_apart_are_not_copies():
    games = [{"prompt": "Guess my number.", "secret": number} for number in range(6)]
    settings = {"model": "-", "data": games[:4], "eval.data": games[3:], "agent.environment": looping.nudge}
    assert split_of(settings).taken_out == [3]


def test_a_benchmark_that_the_reward_cannot_judge_is_refused():
    with pytest.raises(RollwiseError, match="cannot judge the programs of humaneval"):
        split_of({"model": "-", "data": SUMS, "eval.data": "humaneval", "reward": "choice"})


@pytest.mark.parametrize(("named", "rewards"), [({}, ["choice", "math"]), ({"reward": "exact"}, ["exact", "exact"])])
def test_a_benchmark_brings_its_reward_unless_the_run_names_one(model_folder, tmp_path, named, rewards):
    options = {"label": ["A", "B"], "text": ["ice", "steam"]}
    looping.write_rows(tmp_path / "arc-challenge.jsonl", [{"question": "hot?", "choices": options, "answerKey": "B"}])
    looping.write_rows(tmp_path / "amc23.jsonl", [{"question": "7+7", "answer": "14"}])
    held = {"data": "arc-challenge,amc23", "benchmark_dir": tmp_path}
    given = {"model": model_folder(), "data": SUMS, "eval": held, "out": tmp_path / "run"} | named
    config = Config.build(looping.SMALL | given)
    with prepare(config) as job:
        scores = job.held_out.scorer.score([job.held_out.empty_response(index) for index in (0, 1)], TrainerState())
        (tmp_path / "run").mkdir()
        RunFolder(tmp_path / "run").describe(record_of(job))
    assert [name for score in scores for name in score.parts] == rewards
    later = plan_evaluation({"model": tmp_path / "run", "data": "arc-challenge"}).config
    assert later.reward == (rewards[:1] if named else None)
