"""What an earlier release stored opens whole. `storing.py` wrote these folders, and they never change."""

import json
import runpy
from pathlib import Path

import looping
import pytest
import storing
import torch

from rollwise import migrations
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.evaluation import measure
from rollwise.learner import checkpoints
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.storage.rows import is_evaluation
from rollwise.study import summary

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.rglob("run.json"))
# Their held-out problems had no system prompt, or were training problems too.
NEW_CURVES = {f"format-1-ee1cb20/{name}" for name in ("sft", "mixture", "overlap")}


def test_todays_formats_are_among_them():
    latest = max(module.FORMAT for module in (checkpoints, migrations, measure, summary))
    assert {f"format-{version}" for version in range(1, latest + 1)} <= {run.partition("/")[0] for run in RUNS}


def resume(path, steps):
    """As its user would, after moving the folder."""
    if path == "objects":
        stopping = runpy.run_path("program.py")["train"](steps, resume=True)
        assert stopping.early_stopping_patience_counter == 3  # it was stored at 2
        return
    moved = ["--model", "start", "--data", "rows.jsonl", "--reward", "own.py:reward", "--stop.tokens", "null"]
    recipe = [f"{path}.yaml"] if Path(f"{path}.yaml").exists() else [f"{path}/config.yaml", *moved]
    assert main(["train", *recipe, "--out", path, "--resume", "--steps", str(steps)]) == 0


@pytest.mark.parametrize("name", RUNS)
def test_every_run_opens_exports_and_resumes_with_all_of_its_state(name, enter, restored, no_report):
    folder, _, path = name.partition("/")
    enter(folder)
    run = RunFolder(Path(path))
    assert run.stored_record()["config"].keys() == Config.build({"model": "m", "data": "d"}).plain().keys()

    assert main(["export", path, "--model", "start", "--out", "exported"]) == 0
    assert looping.weights("exported").allclose(looping.weights(run.model), atol=1e-6)

    before, checkpoint, steps = run.metrics.read(), run.checkpoints.latest(), run.last_step() + 1
    stored = {file: checkpoint.tensors(file) for file in ("weights", "optimizer", "method")}
    if "controller" in stored["method"] and not stored["method"]["controller"].any():  # the method has none
        del stored["method"]["controller"]
    stored["method"].pop("review/backoff", None)  # the readings of a rule that is gone
    assert stored["weights"]
    resume(path, steps)
    for file, tensors in stored.items():
        torch.testing.assert_close(
            {key: restored[file][key] for key in tensors}, tensors, rtol=0, atol=0, equal_nan=True
        )

    if name in NEW_CURVES:
        assert RunFolder(run.path / "earlier-evaluations-1").metrics.read() == list(filter(is_evaluation, before))
        before = [row for row in before if not is_evaluation(row)]
    after = run.metrics.read()
    assert after[: len(before)] == before and after[-1]["step"] == run.model_step() == steps
    if path in storing.RUNS:
        assert after[len(before)]["tokens/replayed"] > before[-2]["tokens/replayed"] > 0


def test_the_first_runs_are_reported(enter):
    enter("format-1")
    for name in (*storing.RUNS, "study"):
        assert main(["report", name]) == 0 and Path(name, "report.html").exists()


@pytest.mark.parametrize(("folder", "name"), [("format-1", "study"), ("format-1-ee1cb20", "shares")])
def test_a_study_is_summed_up_again_without_training(folder, name, enter, capsys):
    enter(folder)
    before = json.loads(Path(name, "summary.json").read_text())["arms"]
    assert main(["compare", f"{name}.yaml", "--out", name]) == 0
    assert " 0 are still to do" in capsys.readouterr().out
    after = json.loads(Path(name, "summary.json").read_text())["arms"]
    for arm, own in before.items():
        assert (after[arm]["accuracy"], after[arm]["share"]) == (own["accuracy"], own.get("share", 1))


def test_an_evaluation_finds_its_responses(enter):
    enter("format-1")
    before = {path: Journal(path).read() for path in Path("responses").glob("*.jsonl")}
    assert main(storing.EVALUATION.split()) == 0
    assert before and set(Path("responses").glob("*.jsonl")) == before.keys()
    for path, stored in before.items():  # a row may gain keys
        assert all(old.items() <= new.items() for old, new in zip(stored, Journal(path), strict=True))
