"""Data, models and functions are known by their content, whatever their names."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from looping import ROWS, train, write_rows

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.runs.fingerprints import code_fingerprint, named_fingerprints
from rollwise.runs.folder import RunFolder
from rollwise.runs.identity import check_same_run
from rollwise.storage.files import Journal

STORED = Path(__file__).parents[1] / "stored/format-1"
RESUME = "train buffers/config.yaml --resume --steps 4 --model start --data rows.jsonl --reward own.py:reward"
COMPARE = "compare study.yaml --out study"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))


def evaluated(rows):
    return [row["step"] for row in rows if "eval/accuracy" in row]


@pytest.mark.parametrize(
    ("name", "rows", "change", "same"),
    [
        ("renamed.jsonl", ROWS[:3], {}, True),
        ("held.jsonl", ROWS[3:6], {}, False),
        ("held.jsonl", [row | {"answer": "7"} for row in ROWS[:3]], {}, False),
        ("held.jsonl", ROWS[:3], {"limit": 2}, False),
        ("held.jsonl", ROWS[:3], {"max_tokens": 2}, False),
    ],
)
def test_a_curve_holds_one_evaluation(model_folder, tmp_path, caplog, name, rows, change, same):
    run = tmp_path / "run"
    first = train(
        model_folder(), run, data=ROWS[6:], steps=1, eval={"data": write_rows(tmp_path / "held.jsonl", ROWS[:3])}
    )
    held = {"data": write_rows(tmp_path / name, rows)} | change
    later = train(model_folder(), run, data=ROWS[6:], steps=2, eval=held, resume=True)
    assert evaluated(later.metrics) == ([0, 1, 2] if same else [2])
    assert [row["step"] for row in later.metrics if "step_time" in row] == [1, 2]
    assert ("a new curve starts" in caplog.text) != same
    if not same:
        aside = run / "earlier-evaluations-1"
        assert Journal(aside / "metrics.jsonl").read() == first.metrics[::2] and (aside / "step-000001.jsonl").exists()


def test_a_mended_reward_starts_a_new_curve_and_a_new_best(model_folder, tmp_path, no_report):
    def run(steps, score):
        (tmp_path / "own.py").write_text(f"def reward(completions, **_):\n    return [{score}] * len(completions)\n")
        reward = f"{tmp_path}/own.py:reward"
        return train(model_folder(), tmp_path / "run", reward, steps=steps, eval={"holdout": 2}, resume=True)

    run(1, "1.0")
    assert evaluated(run(2, "1.0  ").metrics) == [0, 1, 2]
    assert evaluated(run(3, "0.0").metrics) == [3]
    assert RunFolder(tmp_path / "run").checkpoints.latest().state["progress"]["best_step"] == 3


def test_golds_that_a_setting_reads_differently_are_other_data(model_folder, tmp_path):
    rows = [row | {"answer": "['1', '2']"} for row in ROWS]
    train(model_folder(), tmp_path, data=rows, steps=1)
    with pytest.raises(RollwiseError, match="the problems differ"):
        train(model_folder(), tmp_path, data=rows, steps=2, resume=True, dataset={"gold_lists": True})


def test_a_finished_run_is_evaluated_on_the_new_problems(model_folder, tmp_path):
    train(model_folder(), tmp_path, data=ROWS[5:], steps=1, eval={"data": ROWS[:3]})
    for _ in range(2):
        rows = train(model_folder(), tmp_path, data=ROWS[5:], steps=1, eval={"data": ROWS[3:5]}, resume=True).metrics
        assert [row["eval/problems"] for row in rows if "eval/problems" in row] == [2]


def test_a_setting_that_the_stored_run_lacks_had_its_default(stored, capsys):
    assert "sampling.stop" not in json.loads(Path("buffers/run.json").read_text())["config"]
    assert main([*RESUME.split(), "--sampling.stop", "="]) == 2
    assert "sampling.stop was [] and is now ['=']" in capsys.readouterr().err
    assert main(RESUME.split()) == 0 and evaluated(RunFolder(Path("buffers")).metrics) == [0, 3, 4]


@pytest.mark.parametrize(("then", "now"), [("right", ["right"]), (None, [])])
def test_one_deciding_reward_equals_a_list_of_it(then, now):
    def record(names):
        plain = Config.build({"model": "m", "data": "d"}).plain()
        return {"config": plain | {"rewards.correct_by": names}, "content": {}}

    check_same_run("run", record(then), record(now))
    with pytest.raises(RollwiseError, match=r"rewards\.correct_by was"):
        check_same_run("run", record(then), record([*now, "tidy"]))


def other_rows():
    write_rows(Path("rows.jsonl"), ROWS[6:])


def other_weights():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.save_model("llama", "start", num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.3, **sizes)


def other_template():
    Path("start/chat_template.jinja").write_text("{{ messages[0].content }}")


def new_setting():
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("base:", "base:\n  sampling.stop: x"))


def no_record():
    shutil.rmtree("study/runs/grpo/seed-0/checkpoints")
    Path("study/runs/grpo/seed-0/run.json").unlink()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_rows, "the problems differ"),
        (other_weights, "the model's weights differ"),
        (other_template, "the prompts' tokens differ"),
        (new_setting, "sampling.stop was []"),
        (no_record, "run.json is missing"),
    ],
)
def test_a_study_does_not_reuse_runs_of_something_else(stored, capsys, change, message):
    change()
    for flags in ([], ["--dry-run"]):
        assert main([*COMPARE.split(), *flags]) == 2 and message in capsys.readouterr().err


def test_a_study_reuses_runs_whose_data_and_model_were_renamed(stored):
    Path("rows.jsonl").rename("sums.jsonl")
    Path("start").rename("begin")
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("rows.", "sums.").replace("start", "begin"))
    assert main(COMPARE.split()) == 0 and not list(Path("study").rglob("output.txt"))


def test_a_changed_reward_is_named_on_resume_and_refused_in_a_study(stored, capsys):
    assert main(RESUME.split()) == 0 and "reward" not in capsys.readouterr().err
    path = Path("study/runs/grpo/seed-0/run.json")
    record = json.loads(path.read_text())
    record["content"]["reward"] = code_fingerprint("own.py:reward")
    path.write_text(json.dumps(record))
    assert main(COMPARE.split()) == 0
    Path("own.py").write_text(Path("own.py").read_text().replace("isdigit", "isalpha"))
    assert main(COMPARE.split()) == 2 and "the files of reward differ" in capsys.readouterr().err
    assert main(RESUME.split()) == 0 and "the files of reward differ" in capsys.readouterr().err


def test_code_is_known_by_what_it_does_with_the_neighbours_that_it_imports(tmp_path):
    def fingerprint(own, neighbour):
        (tmp_path / "own.py").write_text(own)
        (tmp_path / "grading.py").write_text(neighbour)
        return code_fingerprint(f"{tmp_path}/own.py:reward")

    first = fingerprint("from grading import reward", "import own\nreward = 1")
    assert fingerprint("# why\nfrom grading import (reward)", "import own\nreward=1") == first
    assert fingerprint("from grading import reward", "import own\nreward = 2") != first


def test_an_embedder_is_known_by_its_files_or_its_whole_name(tmp_path):
    def record(name, weights=None):
        if weights:
            Path(name).mkdir(parents=True)
            Path(name, "model.safetensors").write_text(weights)
        config = Config.build({"model": "m", "data": "d", "method": "graphpo", "graph.embedder": str(name)})
        return {"config": config.plain(), "content": named_fingerprints(config)}

    first = record(tmp_path / "a/mini", "1")
    check_same_run("run", first, record(tmp_path / "renamed", "1"))
    for then, now in [(first, record(tmp_path / "b/mini", "2")), (record("one/mini"), record("other/mini"))]:
        with pytest.raises(RollwiseError, match="the embedder's files differ"):
            check_same_run("run", then, now)


def test_controls_belong_to_the_held_out_problems_that_they_ran_on(model_folder, tmp_path, capsys):
    run, held = tmp_path / "run", write_rows(tmp_path / "held.jsonl", ROWS[:3])
    settings = {"steps": 1, "eval.data": held, "controls": {"examples": 0, "samples": 0}}
    train(model_folder(), run, "exact", write_rows(tmp_path / "rows.jsonl", ROWS[6:]), **settings)
    assert main(["controls", str(run)]) == 0 and "the best control" in (run / "report.html").read_text("utf-8")
    write_rows(Path(held), ROWS[3:6])
    assert main(["controls", str(run)]) == 2
    assert f"{run} has changed since it ran: the held-out problems differ" in capsys.readouterr().err
    assert main(["train", str(run / "config.yaml"), "--resume"]) == 0
    assert "the best control" not in (run / "report.html").read_text("utf-8")
    assert (run / "earlier-evaluations-1/controls.json").exists()
