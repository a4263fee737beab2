"""The defaults that are fitted to the model, the data and the length of a run."""

import gc
import json
import weakref

import looping
import pytest
import tiny
from looping import steps, train, write_rows

from rollwise import RollwiseError, Trainer
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.controls import command as controls
from rollwise.controls.share import affordable
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.training.job import prepare
from rollwise.training.state import State


def sums(count):
    return [{"prompt": f"{number // 20}+{number % 20}=", "answer": "7"} for number in range(count)]


def starts_with_seven(completions, **_):
    return [float(text.startswith("7")) for text in completions]


def fitted(model, **settings):
    with prepare(Config.build({"model": model, "reward": starts_with_seven, "max_tokens": 8} | settings)) as job:
        return job


LEARNS = {"steps": 12, "lr": 2e-2, "samples": 32, "max_tokens": 1}


@pytest.mark.parametrize(
    ("settings", "held_out"),
    [
        ({"data": sums(400)}, 60),
        ({"data": sums(400), "steps": 25}, 40),
        ({"data": sums(400), "stop.tokens": 25 * 64 * 4}, 40),
        ({"data": sums(400), "stop.minutes": 60}, 60),
        ({"data": sums(4000)}, 500),
        ({"mixture": {"many": sums(380), "few": sums(400)[380:]}}, 57 + 3),
        ({"data": sums(400), "steps": 2, "eval.every": 1}, 30),
        ({"data": sums(199), "steps": 1000}, 0),
        ({"data": sums(100) * 4, "steps": 1000}, 0),
        ({"data": sums(400), "steps": 18}, 0),
        ({"data": sums(400), "eval.holdout": None}, 0),
        ({"mixture": {"many": sums(399), "one": sums(400)[399:]}}, 0),
        ({"data": [row | {"completion": "7"} for row in sums(400)], "method": "sft", "steps": 1000}, 0),
    ],
)
def test_problems_are_held_out_where_the_data_and_the_run_can_spare_them(model_folder, settings, held_out):
    job = fitted(model_folder(), **settings)
    assert len(job.split.held_out) == held_out
    assert job.config.controls.enabled == job.config.controls.brief == bool(held_out)


@pytest.mark.parametrize(
    ("settings", "points", "enabled"),
    [
        ({"eval.holdout": 9}, None, False),
        ({"eval.data": [{"prompt": "a"}]}, None, False),
        ({"controls.enabled": False, "eval.points": 5}, 5, False),
        ({"controls.enabled": True}, 3, True),
        ({"controls.samples": 2, "eval.every": 9}, None, True),
    ],
)
def test_what_is_given_means_what_it_says(model_folder, settings, points, enabled):
    config = fitted(model_folder(), data=sums(400), **settings).config
    assert (config.eval.points, config.controls.enabled, config.controls.brief) == (points, enabled, False)


def test_a_run_from_trl_trains_on_all_rows(model_folder):
    trainer = Trainer.from_trl(model_folder(), starts_with_seven, train_dataset=sums(400))
    with prepare(trainer._config) as job:
        assert len(job.task.problems) == 400


def test_a_run_with_no_settings_for_it_says_whether_it_learned(model_folder, tmp_path, capsys, monkeypatch):
    models = []
    state_init = State.__init__
    run_controls = controls.run_controls

    def watched_init(self, *arguments):
        state_init(self, *arguments)
        models.append(weakref.ref(self.policy.model))

    def watched_controls(*arguments):
        gc.collect()
        assert [model() for model in models] == [None] * len(models)  # or two models would have to fit
        return run_controls(*arguments)

    monkeypatch.setattr(State, "__init__", watched_init)
    monkeypatch.setattr(controls, "run_controls", watched_controls)
    data = write_rows(tmp_path / "sums.jsonl", sums(220))
    run = tmp_path / "run"
    settings = LEARNS | {"log.quiet": False, "resume": True}
    result = train(model_folder(), run, starts_with_seven, data, **settings)
    said = capsys.readouterr().out
    assert result.controls["verdict"] == "learned" and "The model learned." in said
    assert [row["step"] for row in result.metrics if "eval/accuracy" in row] == [0, 4, 8, 12]
    assert not any("held-out" in line for line in said.splitlines() if " reward " in line)
    responses = [row for path in (run / "evaluations").iterdir() for row in Journal(path)]
    assert sum(len(row["token_ids"]) for row in responses) < steps(result)[-1]["tokens/generated"] / 4
    assert result.controls["sampled"] is None and "`rollwise controls RUN` runs them in full" in said

    assert main(["controls", str(run), "--controls.samples", "2"]) == 0
    full = json.loads((run / "controls.json").read_text())
    assert full["greedy"]["room"]["max_tokens"] == 8 and full["sampled"]["k"] == 2
    assert train(model_folder(), run, starts_with_seven, data, **settings).controls == full

    # With so few steps, a new run would hold out nothing.
    assert fitted(model_folder(), data=data, out=run, steps=1).config.eval.holdout == full["problems"] == 33


def test_a_run_that_began_with_all_problems_keeps_them(model_folder, tmp_path):
    train(model_folder(), tmp_path, data=sums(400), steps=1)
    extended = fitted(model_folder(), data=sums(400), out=tmp_path, steps=1000)
    assert len(extended.task.problems) == 400
    assert "began without" in extended.remarks[0] and "--eval.holdout" not in extended.remarks[0]
    with pytest.raises(RollwiseError, match="began without held-out problems"):
        fitted(model_folder(), data=sums(400), out=tmp_path, **{"eval.every": 1})


def test_one_flag_undoes_the_split_in_a_runs_recipe(model_folder):
    recipe = fitted(model_folder(), data=sums(400)).config.values()
    without = Config.build({"eval.holdout": None}, recipe)
    assert (without.eval.holdout, without.eval.points, without.controls.enabled) == (None, None, False)
    other = Config.build({"eval.data": "other.jsonl"}, recipe)
    assert (other.eval.holdout, other.eval.points, other.controls.enabled) == (None, 3, True)


def test_controls_that_nobody_asked_for_cannot_fail_a_run(model_folder, tmp_path, caplog):
    template = tmp_path / "one-turn.jinja"
    template.write_text("{% if messages | length > 1 %}{{ raise_exception('one turn') }}{% endif %}" + tiny.TEMPLATE)

    def says_nothing(completion_ids, **_):
        return [float(ids[0] == tiny.EOS) for ids in completion_ids]

    settings = LEARNS | {"steps": 5, "samples": 64, "lr": 5e-2, "chat.template": str(template)}
    result = train(model_folder(), tmp_path / "run", says_nothing, sums(220), **settings)
    assert result.model.exists() and result.controls is None and "one turn" in caplog.text


def test_brief_controls_take_what_is_left_of_a_fifth_for_room_and_then_for_pass_at_k(model_folder, tmp_path):
    job = fitted(model_folder(), data=sums(400))
    folder = RunFolder(tmp_path)
    folder.responses(0).parent.mkdir()
    cut_off = {
        "index": 0,
        "sample": 0,
        "prompt": "1+1=",
        "answer": "7",
        "response": "",
        "token_ids": [7] * 8,
        "truncated": True,
    }
    Journal(folder.responses(0)).append([cut_off] * 60)
    found = []
    for trained in (10_000, 100_000, 200_000, 1_000_000):
        job.ledger.restore(job.ledger.totals() | {"tokens/learner": trained})
        settings = affordable(job, folder, full_room=64)
        found.append((settings.max_tokens, settings.samples))
    assert found[0] == (8, 0) and 16 < found[1][0] < 64 and found[2:] == [(64, 0), (64, 8)]


def test_a_task_without_right_answers_is_judged_by_its_mean_reward(model_folder, tmp_path, capsys):
    def never_full(completions, **_):
        return [0.1 + 0.5 * text.startswith("7") for text in completions]

    found = train(model_folder(), tmp_path, never_full, sums(220), **LEARNS, **{"log.quiet": False}).controls
    assert found["verdict"] == "rewarded" and found["greedy"]["after"]["accuracy"] == 0
    assert found["reward"]["after"] == pytest.approx(0.6) and "The mean reward went from" in capsys.readouterr().out


def test_the_length_limit_fits_a_short_context(tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=40)
    result = Trainer(model, looping.ROWS, looping.never, out=tmp_path / "run", steps=1, prompts=1).train()
    assert 10 < steps(result)[0]["completions/mean_length"] <= 20


@pytest.mark.parametrize(
    ("settings", "revisit"),
    [
        ({}, 8),
        ({"steps": 7}, 2),
        ({"steps": 26}, None),
        ({"steps": 15, "eval.holdout": 40}, 5),
        ({"steps": 16, "eval.holdout": 40}, None),
        ({"steps": 16, "eval.holdout": 0.4}, None),
        ({"steps": 15, "eval.holdout": 42}, 5),  # only the rest of the last step would come back
        ({"stop.epochs": 1}, None),
        ({"order.revisit": None}, None),
        ({"method": "grpo"}, None),
    ],
)
def test_prompts_come_back_early_only_where_nothing_would_be_replayed(model_folder, settings, revisit):
    settings = {"method": "repo", "data": sums(100), "prompts": 4} | settings
    assert fitted(model_folder(), **settings).config.order.revisit == revisit


def test_step_lines_show_what_the_method_did_in_that_step(model_folder, tmp_path, capsys):
    settings = {"method": "repo", "explore.enabled": True, "data": sums(100), "samples": 2, "log.quiet": False}
    train(model_folder(), tmp_path, steps=2, **settings)
    before, row = steps(train(model_folder(), tmp_path, steps=3, resume=True, **settings))[-2:]
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    replayed, trained = (row[key] - before[key] for key in ("tokens/replayed", "tokens/trained"))
    assert "replayed" not in lines[0] and f"replayed {replayed / trained:.0%}" in lines[2]
    decoded, generated = (row[key] - before[key] for key in ("tokens/decoded", "tokens/generated"))
    assert f"tokens merged {1 - decoded / generated:.0%}" in lines[2]
    assert f"rescued {row['prompts/rescued']} of {row['prompts/hard']}" in lines[2]


def test_a_few_steps_without_signal_do_not_mean_that_nothing_is_learned(model_folder, tmp_path, caplog):
    warned = []

    def dries_up(completions, trainer_state, **_):
        warned.append("Nothing is being learned" in caplog.text)
        return [float(place % 2 or trainer_state.global_step > 0) for place in range(len(completions))]

    train(model_folder(), tmp_path, dries_up, steps=12, prompts=1, max_tokens=1)
    assert warned == [False] * 11 + [True]
