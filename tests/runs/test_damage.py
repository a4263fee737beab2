"""A damaged file is named, and costs nothing but what was in its damaged part."""

import json
import shutil
import tracemalloc
from pathlib import Path

import looping
import pytest
import storing

from rollwise.cli import main
from rollwise.runs.controls import read_findings
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal

STORED = Path(__file__).parents[1] / "stored/format-1"
RESUME = "train graphs/config.yaml --resume --steps 4 --model start --data rows.jsonl --reward own.py:reward"
COMPARE = "compare study.yaml --out study"
LINES = {
    "cut": b'{"step": 2, "rew',
    "binary": b"\0\xff\xfe",
    "list": b"[1]",
    "emptied": b'{"step": 99}',
    "deep": b"[" * 200_000,
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))


def put_line(path, line, at=1):
    lines = Path(path).read_bytes().splitlines(keepends=True)
    Path(path).write_bytes(b"".join([*lines[:at], line + b"\n", *lines[at:]]))
    return Path(path).read_bytes()


@pytest.mark.parametrize("name", ["metrics", "samples", "graphs"])
@pytest.mark.parametrize("line", LINES)
def test_a_damaged_line_is_named_and_left_out(name, line, caplog):
    rows = getattr(RunFolder(Path("graphs")), name).read()
    put_line(f"graphs/{name}.jsonl", LINES[line])
    journal = getattr(RunFolder(Path("graphs")), name)
    assert not caplog.text
    assert list(journal.backwards()) == rows[::-1] and f"{name}.jsonl is damaged in the line that" in caplog.text
    assert journal.read() == rows and f"{name}.jsonl is damaged in line 2." in caplog.text


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("metrics", {"reward": "high"}),
        ("metrics", {"reward": float("nan")}),
        ("metrics", {"step": 10**400}),
        ("metrics", {"seconds/learn": None}),
        ("samples", {"prompt": [1]}),
        ("graphs", {"edges": []}),
        ("graphs", {"edges": [{"parent": 0, "state": None, "text": "", "advantage": 1, "correct": None}]}),
        ("graphs", {"edges": [{"parent": -1, "state": None, "text": "", "advantage": "1", "correct": None}]}),
    ],
)
def test_a_value_of_the_wrong_kind_damages_its_line(name, change, caplog):
    journal = getattr(RunFolder(Path("graphs")), name)
    rows = journal.read()
    put_line(journal.path, json.dumps(rows[1] | change).encode())
    assert journal.read() == rows and "damaged in line 2." in caplog.text


def test_a_run_with_damaged_journals_is_reported_and_resumes_and_loses_no_byte(caplog):
    before = {name: put_line(f"graphs/{name}.jsonl", LINES["deep"]) for name in ("metrics", "samples", "graphs")}
    assert main(["report", "graphs"]) == 0 and "metrics.jsonl is damaged" in caplog.text
    assert main(RESUME.split()) == 0
    assert all(Path(f"graphs/{name}.jsonl").read_bytes().startswith(content) for name, content in before.items())
    assert [row["step"] for row in RunFolder(Path("graphs")).metrics] == [0, 1, 2, 3, 3, 4, 4]


def test_steps_after_the_checkpoint_go_although_a_line_before_it_was_deleted():
    lines = Path("graphs/metrics.jsonl").read_text().splitlines(keepends=True)
    later = json.dumps(json.loads(lines[1]) | {"step": 4}) + "\n"
    Path("graphs/metrics.jsonl").write_text("".join([lines[0], *lines[3:], later, '{"step": 5, "r']))
    assert main(RESUME.split()) == 0
    lines = Path("graphs/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [0, 3, 3, 4, 4]


def test_a_journal_that_was_cut_short_keeps_its_rest(caplog):
    rest = Path("graphs/metrics.jsonl").read_bytes()[:-1]
    Path("graphs/metrics.jsonl").write_bytes(rest)
    assert main(RESUME.split()) == 0 and "shorter than it was" in caplog.text
    assert [row["step"] for row in RunFolder(Path("graphs")).metrics] == [0, 1, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(
    "harm",
    [
        lambda record: "",
        lambda record: "[" * 200_000,
        lambda record: '{"format": 1}',
        lambda record: json.dumps(record | {"content": {}}),
        lambda record: json.dumps(record | {"config": record["config"] | {"chat.args": 3}}),
    ],
)
def test_a_damaged_record_is_named_and_a_resumed_run_mends_it(harm, capsys):
    path = Path("graphs/run.json")
    record = json.loads(path.read_text())
    path.write_text(harm(record))
    for command in ("report graphs", "eval --model graphs --data rows.jsonl"):
        assert main(command.split()) == 2 and "run.json is" in capsys.readouterr().err
    assert main(RESUME.split()) == 0 and json.loads(path.read_text())["id"] == record["id"]


@pytest.mark.parametrize(
    "text",
    ["[" * 200_000, '{"format": 1, "state": {}, "checksums": {}}', '{"format": 1, "state": {}, "checksums": []}'],
    ids=len,
)
def test_a_damaged_state_is_named(text, capsys):
    Path("graphs/checkpoints/step-000003/state.json").write_text(text)
    assert main(RESUME.split()) == 2 and "step-000003 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("keep", [slice(0), slice(-1), slice(1, None), slice(None, None, 2), None])
def test_a_study_is_not_summed_up_from_a_damaged_curve(keep, capsys):
    path, summary = Path("study/runs/grpo/seed-0/metrics.jsonl"), Path("study/summary.json").read_bytes()
    if keep:
        path.write_text("".join(path.read_text().splitlines(keepends=True)[keep]))
    else:
        put_line(path, LINES["cut"])
    assert main(COMPARE.split()) == 2 and f"{path} is damaged" in capsys.readouterr().err
    assert Path("study/summary.json").read_bytes() == summary


@pytest.mark.parametrize("change", [{"arms": {}}, {"arms": {"grpo": {}}}, {"target": 1}, {"budget": {}}])
def test_a_damaged_summary_is_named_and_written_anew(change, capsys):
    path = Path("study/summary.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert main(["report", "study"]) == 2 and "summary.json is damaged" in capsys.readouterr().err
    assert main(COMPARE.split()) == main(["report", "study"]) == 0


def test_damaged_responses_are_sampled_again(caplog):
    (path,) = Path("responses").glob("*.jsonl")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b'"index": 0', b'"index": 99', 1).replace(b'"index": 1', b'"ind', 1))
    assert main(storing.EVALUATION.split()) == 0
    assert "damaged in line 1, and 1 more" in caplog.text
    for stored, rewritten in zip(whole.splitlines(), path.read_bytes().splitlines(), strict=True):
        assert json.loads(stored).items() <= json.loads(rewritten).items()  # a row may gain keys


def test_a_journal_is_read_and_rewound_a_line_at_a_time(tmp_path):
    journal = Journal(tmp_path / "long.jsonl")
    journal.append({"text": "x" * 10_000} for _ in range(500))
    tracemalloc.start()
    count = sum(1 for _ in journal)
    journal.rewind()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 500 and peak < journal.mark() / 10


def test_damaged_controls_are_named_and_the_report_goes_without(model_folder, tmp_path, caplog):
    settings = {"steps": 1, "eval.holdout": 3, "controls": {"enabled": True, "examples": 0, "samples": 2}}
    found = looping.train(model_folder(), tmp_path / "run", **settings).controls
    assert "damaged" not in caplog.text
    changes = [{key: 1} for key in found.keys() - {"format", "step", "problems"}] + [{"best": "examples"}]
    for text in ["{", '{"format": 1}', *(json.dumps(found | change) for change in changes)]:
        (tmp_path / "run/controls.json").write_text(text)
        caplog.clear()
        assert read_findings(RunFolder(tmp_path / "run")) is None and "controls.json is" in caplog.text
    assert main(["report", str(tmp_path / "run")]) == 0
