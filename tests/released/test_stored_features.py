"""Runs of `auto`, `sft`, mixtures and the rest, as each format and release stored them."""

import json
import runpy
import shutil
from pathlib import Path

import looping
import pytest

from rollwise.cli import main

STORED = Path(__file__).parents[1] / "stored"
RUNS = [
    ("1-63411ec", "auto"),
    *(("1-ee1cb20", name) for name in ("auto", "sft", "mixture", "controls", "overlap")),
    *(("2", name) for name in ("auto", "sft", "mixture")),
]
# Their held-out problems had no system prompt, or were training problems too.
NEW_CURVES = {("1-ee1cb20", name) for name in ("sft", "mixture", "overlap")}

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda folder: monkeypatch.chdir(shutil.copytree(STORED / f"format-{folder}", tmp_path / "moved"))


def rows_of(name):
    return [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("folder", "name"), RUNS)
def test_a_run_exports_and_resumes(folder, name, enter):
    enter(folder)
    before = rows_of(name)
    assert main(["export", name, "--model", "start", "--out", "exported"]) == 0
    assert looping.weights("exported").allclose(looping.weights(f"{name}/model"), atol=1e-6)
    recipe = "recipe.yaml" if name == "auto" else f"{name}.yaml"
    method = ["--method", "auto"] if name == "auto" else []
    assert main(["train", recipe, "--out", name, "--resume", "--steps", "4", *method]) == 0
    after = rows_of(name)
    if (folder, name) in NEW_CURVES:
        assert rows_of(f"{name}/earlier-evaluations-1") == [row for row in before if "eval/accuracy" in row]
        before = [row for row in before if "eval/accuracy" not in row]
    assert after[: len(before)] == before and after[-1]["step"] == 4


def test_a_run_on_loaded_objects_resumes_with_its_callbacks_state(enter):
    enter("1-ee1cb20")
    before = rows_of("objects")
    stopping = runpy.run_path("program.py")["train"](4, resume=True)
    assert rows_of("objects")[: len(before)] == before
    assert stopping.early_stopping_patience_counter == 3  # it was stored at 2


def test_a_study_with_shares_is_summed_up_again_without_training(enter, capsys):
    enter("1-ee1cb20")
    before = json.loads(Path("shares/summary.json").read_text())
    assert main(["compare", "shares.yaml", "--out", "shares"]) == 0
    assert " 0 are still to do" in capsys.readouterr().out
    after = json.loads(Path("shares/summary.json").read_text())
    assert after["arms"]["auto"]["share"] == 0.5
    assert all(after["arms"][arm]["accuracy"] == own["accuracy"] for arm, own in before["arms"].items())
