"""No command loses a model, or writes over a file that is not its own."""

import shutil
from pathlib import Path

import pytest
import torch
from looping import train, weights

from rollwise import RollwiseError
from rollwise.cli import main

STORED = Path(__file__).parents[1] / "stored/format-1"
MINE = '{"written": "by hand"}'


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))


def put(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(MINE)
    return Path(path)


@pytest.mark.usefixtures("no_report")
def test_a_run_keeps_every_model_that_it_has_ended_with(model_folder, tmp_path):
    ended = [weights(train(model_folder(), tmp_path, steps=steps, resume=True).model) for steps in (1, 2, 3)]
    notes = put(tmp_path / "model/notes.txt")
    train(model_folder(), tmp_path, steps=3, resume=True)
    assert notes.read_text() == MINE

    shutil.rmtree(tmp_path / "checkpoints/step-000003")
    train(model_folder(), tmp_path, steps=2, resume=True)
    kept = [weights(tmp_path / name) for name in ("earlier-model", "earlier-model-2", "earlier-model-3")]
    assert all(map(torch.equal, kept, ended)) and not ended[0].equal(ended[1]) and not ended[1].equal(ended[2])
    assert weights(tmp_path / "model").equal(ended[1])


@pytest.mark.parametrize(
    "name", ["report.html", "graphs.jsonl", "controls.json", "evaluations/step-000000.jsonl", "model/config.json"]
)
def test_a_run_does_not_begin_among_files_that_it_would_overwrite(model_folder, tmp_path, name):
    mine = put(tmp_path / name)
    with pytest.raises(RollwiseError, match=f"has {name.partition('/')[0]}, which a run would overwrite"):
        train(model_folder(), tmp_path, steps=1, resume=True)
    assert mine.read_text() == MINE


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("compare study.yaml --out new", "new/summary.json"),
        ("compare study.yaml --out new", "new/report.html"),
        ("compare study.yaml --out study", "study/summary.json"),
        ("compare study.yaml --out study", "study/report.html"),
        ("report study", "study/report.html"),
        ("report graphs", "graphs/report.html"),
        (
            "train graphs/config.yaml --resume --model start --data rows.jsonl --reward own.py:reward",
            "graphs/report.html",
        ),
        ("export graphs --model start --out new", "new/config.json"),
    ],
)
def test_a_command_names_the_file_that_is_not_its_own(stored, capsys, command, name):
    mine = put(name)
    assert main(command.split()) == 2 and "overwrit" in capsys.readouterr().err
    assert mine.read_text() == MINE


def test_a_study_leaves_alone_the_results_of_a_run_and_of_another_study(stored, capsys):
    assert main(["compare", "study.yaml", "--out", "graphs"]) == 2 and "holds a run" in capsys.readouterr().err
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("po:", "po-again:"))
    assert main(["compare", "study.yaml", "--out", "study"]) == 2 and "not this study's" in capsys.readouterr().err


def test_a_run_is_reported_again_beside_a_summary_of_the_users(stored):
    mine = put("graphs/summary.json")
    assert main(["report", "graphs"]) == main(["report", "graphs"]) == 0 and mine.read_text() == MINE
