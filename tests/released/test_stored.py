"""What an earlier release stored opens whole. `storing.py` wrote these folders, and they never change."""

import json
import shutil
from pathlib import Path

import looping
import pytest
import storing
from safetensors.torch import load_file

from rollwise import migrations
from rollwise.cli import main
from rollwise.evaluation import measure
from rollwise.learner import checkpoints
from rollwise.runs.folder import RunFolder
from rollwise.study import summary
from rollwise.training.state import State

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "moved"))


def test_todays_formats_are_among_them():
    latest = max(module.FORMAT for module in (checkpoints, migrations, measure, summary))
    assert {f"format-{version}" for version in range(1, latest + 1)} <= {path.name for path in STORED.iterdir()}


@pytest.mark.parametrize("name", storing.RUNS)
def test_a_run_exports_and_resumes_with_all_of_its_state(name, monkeypatch):
    run, restored, restore = RunFolder(Path(name)), {}, State.restore
    rows, checkpoint = run.metrics.read(), run.checkpoints.latest()
    stored = {file: checkpoint.tensors(file) for file in ("weights", "optimizer", "method")}

    if not stored["method"]["controller"].any():  # it was written by methods that have none, too
        del stored["method"]["controller"]

    def watched(self, checkpoint):
        restore(self, checkpoint)
        for file, tensors in self.tensors(Path("unused")).items():
            restored[file] = {key: tensor.clone() for key, tensor in tensors.items()}

    assert main(["export", name, "--model", "start", "--out", "exported"]) == 0
    assert looping.weights("exported").allclose(looping.weights(run.model), atol=1e-6)

    monkeypatch.setattr(State, "restore", watched)
    moved = ["--model", "start", "--data", "rows.jsonl", "--reward", "own.py:reward"]
    assert main(["train", f"{name}/config.yaml", "--resume", "--steps", "4", *moved]) == 0
    for file, tensors in stored.items():
        assert len(tensors) > 3 and all(restored[file][key].equal(tensor) for key, tensor in tensors.items())
    later = run.metrics.read()
    assert later[: len(rows)] == rows and later[len(rows)]["tokens/replayed"] > rows[-2]["tokens/replayed"] > 0
    assert load_file(run.model / "model.safetensors") and (run.path / "report.html").exists()


def test_a_study_is_reported_and_summed_up_again_without_training(capsys):
    before = json.loads(Path("study/summary.json").read_text())
    assert main(["report", "study"]) == main(["compare", "study.yaml", "--out", "study"]) == 0
    assert " 0 are still to do" in capsys.readouterr().out
    after = json.loads(Path("study/summary.json").read_text())
    assert all(after["arms"][arm]["accuracy"] == own["accuracy"] for arm, own in before["arms"].items())


def test_an_evaluation_finds_its_responses():
    before = {path: path.read_bytes() for path in Path("responses").glob("*.jsonl")}
    assert main(storing.EVALUATION.split()) == 0
    assert before and {path: path.read_bytes() for path in Path("responses").glob("*.jsonl")} == before
