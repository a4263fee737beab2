"""Which evaluations count, which checkpoints stay, and what the end of a run says of them."""

import shlex
from types import SimpleNamespace

import pytest
import torch
from looping import ROWS, SMALL, starts_in_hex, train, weights
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, EarlyStoppingCallback, TrainerCallback

from rollwise import RollwiseError, Trainer, evaluate, trainer
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.integrations.hub.card import model_card
from rollwise.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")

HELD = [{"prompt": f"{number}*1", "place": number} for number in range(20)]
DATA = [row | {"place": -1} for row in ROWS]
SETTINGS = {"eval.data": HELD, "eval.every": 1, "checkpoint.keep": 1, "rewards.retries": 0, "max_tokens": 2}


def scripted(*script, failure=ConnectionError):
    """For each step, how many held-out answers are right, and on how many of the last the judge fails."""
    now = SimpleNamespace(step=0)

    def clock(completions, trainer_state, **_):
        now.step = trainer_state.global_step
        return [0] * len(completions)

    def judge(solution_str, extra_info):
        if (place := extra_info["place"]) < 0:
            return starts_in_hex([solution_str])[0]
        right, failing = script[now.step]
        if place < len(HELD) - failing:
            return float(place < right)
        if failure:
            raise failure
        return None

    data = {"data": [row | {"extra_info": row} for row in DATA], "eval.data": [r | {"extra_info": r} for r in HELD]}
    return SETTINGS | data | {"reward": [clock, judge], "rewards.correct_by": "judge", "steps": len(script) - 1}


def curve(result):
    return {row["step"]: row["eval/accuracy"] for row in result.metrics if "eval/accuracy" in row}


def saved(result):
    return [int(path.name[5:]) for path in sorted(result.folder.glob("checkpoints/step-*"))]


@pytest.mark.parametrize("failure", [ConnectionError, KeyError])
def test_an_evaluation_whose_judge_was_down_is_no_number_and_never_the_best(failure, model_folder, tmp_path, caplog):
    settings = scripted((2, 0), (18, 0), (20, 19), (17, 2), (3, 0), failure=failure)
    result = train(model_folder(), tmp_path / "run", callbacks=[EarlyStoppingCallback(3)], **settings)
    assert curve(result) == {0: 0.1, 1: 0.9, 3: 17 / 18 if failure is ConnectionError else 0.85, 4: 0.15}
    assert [row["eval/problems"] for row in result.metrics if row.get("eval/left_out")] in ([], [18])
    assert 1 in saved(result) and "Step 2 has no held-out result. The reward failed or gave None on 19" in caplog.text

    closing = caplog.messages[-1]
    assert "clearly worse than that of step 1: 15.0% against 90.0%" in closing
    command = shlex.split(closing.partition("rollwise ")[2].replace("DIR", str(tmp_path / "best")))
    assert main(command) == 0
    assert weights(tmp_path / "best").equal(
        weights(train(model_folder(), tmp_path / "short", **settings | {"steps": 1}).model)
    )


def test_a_last_evaluation_that_failed_is_repeated_on_resume(model_folder, tmp_path, caplog):
    assert curve(train(model_folder(), tmp_path, **scripted((10, 0), (20, 19)))) == {0: 0.5}
    assert curve(train(model_folder(), tmp_path, resume=True, **scripted((10, 0), (9, 0)))) == {0: 0.5, 1: 0.45}
    assert "clearly worse" not in caplog.text


@pytest.mark.parametrize("lacking", [None, ConnectionError])
def test_eval_gives_no_number_either(lacking, model_folder):
    def judge(solution_str, ground_truth):
        if lacking and ground_truth != "0":
            raise lacking
        return 1 if ground_truth == "0" else None

    with pytest.raises(RollwiseError, match="failed or gave None on 11 of 12 answers"):
        evaluate(model_folder(), ROWS, judge, max_tokens=1, rewards={"retries": 0})


def test_a_few_failures_leave_both_sides_of_a_comparison(model_folder):
    def judge(solution_str, ground_truth):
        if ground_truth == "0":
            raise ConnectionError
        return 1

    found = evaluate(model_folder(), ROWS, judge, max_tokens=1, against=model_folder(), rewards={"retries": 0})
    assert (found["accuracy"], found["problems"], found["left_out"], found["against"]["difference"]) == (1, 11, 1, 0)


def test_where_all_checkpoints_stay_those_of_the_clock_do_not_pile_up(model_folder, tmp_path):
    settings = {"steps": 5, "checkpoint_every": 2, "checkpoint": {"keep": None, "minutes": 1e-9}}
    assert saved(train(model_folder(), tmp_path, **settings)) == [2, 4, 5]


def test_the_best_by_another_metric_or_an_earlier_curve_stays(model_folder, tmp_path, capsys):
    settings = scripted((0, 0), (9, 0), (1, 0), (5, 0), (5, 0), (6, 0), (7, 0)) | SMALL
    settings |= {"model": model_folder(), "out": tmp_path, "resume": True, "log.quiet": False}
    lowest = SimpleNamespace(metric_for_best_model="reward", greater_is_better=False, load_best_model_at_end=False)
    assert saved(trainer.train(Config.build(settings | {"steps": 4}), arguments=lowest)) == [1, 2, 4]
    assert f"metric_for_best_model is {tmp_path}/checkpoints/step-000002" in capsys.readouterr().out.replace("\n", "")
    assert saved(trainer.train(Config.build(settings | {"eval.max_tokens": 1}))) == [1, 2, 6]


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2)])
def test_load_best_model_at_end_saves_the_best_and_resumes_from_the_last(model_folder, tmp_path, lora):
    class Failing(TrainerCallback):
        def on_train_end(self, *_, **__):
            raise ConnectionError

    def run(steps, **more):
        model = AutoModelForCausalLM.from_pretrained(model_folder())
        model = get_peft_model(model, lora) if lora else model
        given = {"out": tmp_path / "run", "resume": True, "steps": steps, "lr": 0.01}
        own = Trainer(model, tokenizer=AutoTokenizer.from_pretrained(model_folder()), **settings | given | more)
        own._arguments = SimpleNamespace(
            metric_for_best_model="accuracy", greater_is_better=True, load_best_model_at_end=True
        )
        return model, own.train()

    def exported(name, *flags):
        assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / name), *flags]) == 0
        return weights(tmp_path / name)

    torch.manual_seed(0)
    settings = SMALL | scripted((0, 0), (9, 0), (1, 0), (5, 0), (5, 0))
    with pytest.raises(ConnectionError):  # saving after this must not put the best weights in the last checkpoint
        run(3, callbacks=[Failing()])
    best, last = exported("best", "--best"), exported("last")
    assert weights(tmp_path / "run/model").allclose(best, atol=1e-6) and not best.allclose(last, atol=1e-4)

    torch.manual_seed(0)
    model, result = run(4)
    assert curve(result).keys() == set(range(5)) and weights(result.model).allclose(best, atol=1e-6)
    (model.merge_and_unload() if lora else model).save_pretrained(tmp_path / "given")
    assert weights(tmp_path / "given").allclose(best, atol=1e-6)
    assert "to 45.0% at step 1." in model_card(RunFolder(result.folder), "a/b")


def test_an_environment_that_never_answers_gives_no_accuracy(model_folder):
    def down(*_, **__):
        raise TimeoutError

    agent = {"environment": down, "stop": "a", "turns": 2}
    with pytest.raises(RollwiseError, match="gave no result in any of its"):
        evaluate(model_folder(), ROWS, starts_in_hex, max_tokens=60, samples=4, agent=agent)
