"""Runs outlive changes to the settings and to the reading of data, and still tell other data from their own."""

import datetime
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import looping
import pytest

from rollwise import RollwiseError, migrations
from rollwise.algorithms.buffer import from_arrays
from rollwise.cli import main
from rollwise.config.config import Config, read_recipe
from rollwise.data import load
from rollwise.data.problem import Problem
from rollwise.data.prompts import Prompter
from rollwise.data.sets import fingerprint, split_problems
from rollwise.runs.folder import RunFolder, training_rows
from rollwise.storage.files import Journal
from rollwise.training.held_out import read_parts, split_data

READ_ANEW = "reads it in a corrected way"

pytestmark = pytest.mark.usefixtures("no_report")


def answers(tensors):
    """Of all buffers, each record's problem and tokens."""
    buffers = sorted(name.removesuffix("tokens_ends") for name in tensors if name.endswith("/tokens_ends"))
    arrays = ({name.removeprefix(prefix): each.numpy() for name, each in tensors.items()} for prefix in buffers)
    return [(record.problem, record.tokens.tolist()) for own in arrays for record in from_arrays(own)]


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_a_setting_is_renamed_removed_or_given_another_default_by_one_line(enter, monkeypatch):
    enter("format-1-ee1cb20")
    edit("mixture/run.json", '"log.samples": 2', '"log.answers": 3, "engine.turbo": true')
    edit("mixture/run.json", '"weight": 3.0', '"share": 3.0')
    edit("mixture/config.yaml", "log:\n", "log:\n  colour: true\n")
    edit("mixture/config.yaml", "  samples: 2\n", "  answers: 3\n")
    edit("mixture/run.json", '"loss.clip_low": 0.2', '"loss.clip_low": 0.3')
    monkeypatch.setattr(migrations, "_RENAMED", {"log.answers": "log.samples", "share": "weight"})
    monkeypatch.setattr(migrations, "_REMOVED", {*migrations._REMOVED, "engine.turbo", "log.colour"})
    monkeypatch.setattr(migrations, "_FORMER_DEFAULTS", {1: {"loss.clip_low": 0.3}})

    assert RunFolder(Path("mixture")).stored_record()["config"]["log.samples"] == 3
    assert Config.build({}, read_recipe("mixture/config.yaml")).log.samples == 3
    for steps in ("4", "5"):  # the second finds a run of today's format
        assert main(["train", "mixture.yaml", "--out", "mixture", "--resume", "--steps", steps]) == 0
    assert RunFolder(Path("mixture")).stored_record()["config"]["loss.clip_low"] == 0.3


@pytest.mark.parametrize("was_paid", [True, False])
def test_a_curve_on_which_cut_off_answers_were_paid_is_not_continued(enter, caplog, was_paid):
    enter("format-1-ee1cb20")
    record = json.loads(Path("auto/run.json").read_text())
    edit("auto/run.json", record["config"]["reward"][0], "exact")
    for path in Path("auto").glob("evaluations/*.jsonl"):
        rows = map(json.loads, path.read_text().splitlines())
        looping.write_rows(path, [row | {"truncated": True, "correct": was_paid} for row in rows])
    command = "train recipe.yaml --out auto --method auto --reward exact --resume --steps 4"
    assert main(command.split()) == 0 and ("a new curve starts" in caplog.text) == was_paid


def test_a_later_format_is_refused(enter, capsys):
    enter("format-1-ee1cb20")
    edit("auto/run.json", '"format": 1', f'"format": {migrations.FORMAT + 1}')
    edit("auto/config.yaml", "format: 1", f"format: {migrations.FORMAT + 1}")
    for command in ("report auto", "train auto/config.yaml --out again"):
        assert main(command.split()) == 2 and "Upgrade it" in capsys.readouterr().err


def test_the_first_auto_stays_what_it_was(enter):
    enter("format-1-63411ec")
    first = {"adaptive.enabled": False, "review.enabled": False, "optim.norm_boost": 300}
    repeated = Config.build({"out": "again"}, read_recipe("auto/config.yaml")).plain()
    assert repeated | first == repeated
    for steps in ("4", "5"):
        assert main(["train", "recipe.yaml", "--out", "auto", "--method", "auto", "--resume", "--steps", steps]) == 0
        resumed = RunFolder(Path("auto")).stored_record()["config"]
        assert resumed | first == resumed


@pytest.mark.parametrize("release", ["format-1-ee1cb20", "format-2"])
def test_a_run_that_backed_off_goes_on_reviewing_without_a_watch(enter, release):
    enter(release)
    assert Config.build({"out": "again"}, read_recipe("auto/config.yaml")).review.watch == 0
    assert main(["train", "recipe.yaml", "--out", "auto", "--method", "auto", "--resume", "--steps", "4"]) == 0
    last = training_rows(RunFolder(Path("auto")).metrics.read())[-1]
    assert last["step"] == 4 and last["review/records"] and "seconds/watch" not in last


def test_format_1_loses_its_keys_and_keeps_its_respelled_names(enter):
    enter("format-1-ee1cb20")
    edit("auto/run.json", '"sandbox.url": null', '"sandbox.url": "http://127.0.0.1:1/run_code?key=SECRET"')
    assert "SECRET" not in json.dumps(RunFolder(Path("auto")).stored_record())

    edit("controls/run.json", '"vision.args": {}', '"vision.args": {"size": {"a_b": 1}}')
    resume = ["train", "controls.yaml", "--out", "controls", "--resume", "--dry-run", "--vision.args"]
    assert main([*resume, "size={a-b: 1}"]) == 0 and main([*resume, "size={a-c: 1}"]) == 2


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("auto", "rows.jsonl", '"answer": "1"', '"answer": "8"'),
        ("mixture", "more.jsonl", '"3+0"', '"3+9"'),
        ("sft", "dialogues.jsonl", '"value": "0+', '"value": "9+'),
        ("sft", "dialogues.jsonl", "]}\n", ']}\n{"prompt": "5+5", "completion": "10"}\n'),
    ],
)
def test_format_1_refuses_data_that_has_changed(enter, capsys, name, file, old, new):
    enter("format-1-ee1cb20")
    edit(file, old, new)
    recipe = ["recipe.yaml", "--method", "auto"] if name == "auto" else [f"{name}.yaml"]
    assert main(["train", *recipe, "--out", name, "--resume", "--dry-run"]) == 2
    assert "the problems differ" in capsys.readouterr().err


def test_format_1_tells_a_column_that_is_read_now_from_an_edit_of_any_row(enter, caplog):
    enter("format-1-ee1cb20")
    rows = [row | {"system": "add."} for row in looping.ROWS[:6]]
    read_then = [Problem(row["prompt"], row["answer"], {"answer": row["answer"], "system": "add."}) for row in rows]
    trained_on, _ = split_problems(read_then, 2, seed=0)
    edit("auto/run.json", RunFolder(Path("auto")).stored_record()["content"]["data"], fingerprint(trained_on))

    def resume(rows):
        looping.write_rows(Path("rows.jsonl"), rows)
        return main(["train", "recipe.yaml", "--method", "auto", "--out", "auto", "--resume", "--steps", "4"])

    for problem in trained_on:
        assert resume([row | {"answer": "9"} if row["prompt"] == problem.prompt else row for row in rows]) == 2
    assert resume(rows) == 0 and READ_ANEW in caplog.text and "no longer apply" not in caplog.text


@pytest.mark.parametrize(
    ("folder", "name", "total", "by_samples"),
    [
        ("format-1", "buffers", 2, False),
        *(("format-1-ee1cb20", "auto", total, False) for total in (1, 4, 5)),
        ("format-1-ee1cb20", "auto", 1, True),
    ],
)
def test_format_1_keeps_its_answers_when_a_row_is_no_longer_a_problem(
    enter, restored, monkeypatch, folder, name, total, by_samples
):
    """That release took a spreadsheet's row of totals for a problem, and trained on it or held it out."""
    enter(folder)
    rows = looping.ROWS[:6]
    lines = ["Total,15" if index == total else f"{row['prompt']},{row['answer']}" for index, row in enumerate(rows)]
    Path("rows.csv").write_text("\n".join(["prompt,answer", *lines]))
    then = [each.prompt for each in split_problems([Problem(row["prompt"]) for row in rows], 2, seed=0)[0]]
    now = [prompt for prompt in then if prompt != rows[total]["prompt"]]
    stored = answers(RunFolder(Path(name)).checkpoints.latest().tensors("method"))
    if by_samples:
        monkeypatch.setattr("rollwise.migrations.problems._likely_places", lambda config, reading: [])

    moved = ["--model", "start", "--data", "rows.csv", "--reward", "own.py:reward"]
    assert main(["train", f"{name}/config.yaml", "--out", name, "--resume", *moved]) == 0
    kept = [(now[problem], tokens) for problem, tokens in answers(restored["method"])]
    assert kept == [(then[problem], tokens) for problem, tokens in stored if then[problem] in now] != []
    last = RunFolder(Path(name)).evaluations()[-1]
    assert {row["prompt"] for row in Journal(last)} == {row["prompt"] for row in rows} - {*then, rows[total]["prompt"]}


@pytest.mark.parametrize("in_memory", [False, True])
def test_state_follows_its_problems_through_a_corrected_reading(
    model_folder, tmp_path, monkeypatch, caplog, restored, in_memory
):
    """A later release leaves out the first row, and asks the second in other words."""
    settings = {"method": "auto", "replay.enabled": True, "prompts": 12, "resume": True}
    read_problems = load.load_problems

    def train(rows, steps):
        data = rows if in_memory else looping.write_rows(tmp_path / "rows.jsonl", rows)
        return looping.train(model_folder(), tmp_path / "run", data=data, steps=steps, **settings)

    def corrected(*args, **kwargs):
        _, second, *rest = read_problems(*args, **kwargs)
        return [replace(second, prompt=f"{second.prompt}=?"), *rest]

    checkpoint = RunFolder(train(looping.ROWS, 1).folder).checkpoints.latest()
    stored = checkpoint.tensors("method")
    monkeypatch.setattr("rollwise.training.held_out.load_problems", corrected)
    with pytest.raises(RollwiseError, match="the problems differ"):
        train([*looping.ROWS[:-1], {"prompt": "9+9", "answer": "18"}], 2)
    assert looping.steps(train(looping.ROWS, 2))[-1]["tokens/replayed"] > 0 and READ_ANEW in caplog.text

    restored = restored["method"]
    assert answers(restored) == [(problem - 1, tokens) for problem, tokens in answers(stored) if problem > 1] != []
    for name in ("curriculum/visits", "review/needs"):
        assert restored[name].tolist() == [0, *stored[name][2:]] and restored[name].any()


def test_a_study_on_data_that_is_read_anew_is_summed_up_and_not_added_to(enter, monkeypatch, capsys):
    enter("format-1")
    read_problems = load.load_problems

    def corrected(*args, **kwargs):
        return [replace(problem, alternatives=("?",)) for problem in read_problems(*args, **kwargs)]

    for reader in ("training.held_out", "migrations.problems"):
        monkeypatch.setattr(f"rollwise.{reader}.load_problems", corrected)
    compare = ["compare", "study.yaml", "--out", "study", "--dry-run"]
    assert main(compare) == 0 and READ_ANEW in capsys.readouterr().err
    assert main([*compare, "--seeds", "0,1"]) == 2 and "does not compare with new runs" in capsys.readouterr().err


def test_a_study_whose_compute_paid_for_equal_answers_is_summed_up_and_not_added_to(enter, capsys):
    enter("format-1")
    edit("study.yaml", "tokens: 150", "compute: 150")
    for record in Path("study/runs").glob("*/seed-0/run.json"):
        edit(record, '"stop.tokens": 150', '"stop.tokens": null')
        edit(record, '"stop.compute": null', '"stop.compute": 150')
    compare = ["compare", "study.yaml", "--out", "study", "--dry-run"]
    assert main(compare) == 0 and "each copy of an answer" in capsys.readouterr().err
    assert main([*compare, "--seeds", "0,1"]) == 2 and "does not compare with new runs" in capsys.readouterr().err


def test_a_study_whose_arm_was_evaluated_in_its_own_way_is_summed_up(enter, capsys):
    enter("format-1-ee1cb20")
    edit("shares.yaml", "    method: auto\n", "    method: auto\n    max_tokens: 6\n")
    edit("shares/runs/auto/seed-0/run.json", '"max_tokens": 3', '"max_tokens": 6')
    compare = ["compare", "shares.yaml", "--out", "shares", "--dry-run"]
    assert main(compare) == 0 and "evaluated with its arm's own settings" in capsys.readouterr().err
    edit("shares.yaml", "base:\n", "base:\n  eval.max_tokens: 3\n")
    assert main(compare) == 2 and "eval.max_tokens was None" in capsys.readouterr().err


def test_format_1_goes_on_leaving_out_what_is_not_understood(enter):
    enter("format-1-ee1cb20")
    edit("dialogues.jsonl", '"from": "human"', '"lang": "en", "from": "human"')
    assert main(["train", "sft.yaml", "--out", "new", "--dry-run"]) == 2
    for recipe, out in (("sft.yaml", "sft"), ("sft/config.yaml", "again")):
        given = {"out": out, "data": "dialogues.jsonl"}
        config = Config.build(given, read_recipe(recipe))
        assert len(split_data(config, read_parts(config)).training) == 4


def test_a_run_keeps_the_day_that_it_began_on(enter, monkeypatch):
    """First one of format 1, whose files were last written on that day, and then a new one."""
    enter("format-1-ee1cb20")
    template = "{{ strftime_now('%m+%d') }}" + Path("start/chat_template.jinja").read_text()
    Path("start/chat_template.jinja").write_text(template)
    record = json.loads(Path("auto/run.json").read_text())
    Path("auto/run.json").write_text(json.dumps(record | {"template": template}))
    began = datetime.datetime(2025, 3, 4, 12).timestamp()
    os.utime("auto/run.json", (began, began))
    prompts, present = set(), Prompter.present

    def watched(self, problem):
        prompts.add(self.text(problem))
        return present(self, problem)

    def days_shown(out, steps, today):
        class Date(datetime.date):
            @classmethod
            def today(cls):
                return cls(2030, 1, today)

        prompts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(datetime, "date", Date)
            assert main(f"train recipe.yaml --method auto --out {out} --steps {steps} --resume".split()) == 0
        return {re.search(r"\d\d\+\d\d", prompt)[0] for prompt in prompts}

    monkeypatch.setattr(Prompter, "present", watched)
    assert days_shown("auto", 4, today=1) == {"03+04"}
    assert days_shown("new", 1, today=2) == days_shown("new", 2, today=3) == {"01+02"}


def test_a_run_and_a_study_that_named_no_rate_keep_the_one_that_they_had(enter):
    enter("format-1-ee1cb20")
    edit("mixture.yaml", "lr: 0.001\n", "")
    assert main(["train", "mixture.yaml", "--out", "mixture", "--resume", "--steps", "4"]) == 0
    assert [row["learning_rate"] for row in RunFolder(Path("mixture")).metrics if "reward" in row] == [0.001] * 4
    edit("shares.yaml", "  lr: 0.001\n", "")
    assert main(["compare", "shares.yaml", "--out", "shares"]) == 0
    assert json.loads(Path("shares/summary.json").read_text())["arms"]["auto"]["lr"] == 0.001
