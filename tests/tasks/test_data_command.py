import json
import re

import pytest

from rollwise.cli import main


@pytest.fixture
def quiz(tmp_path):
    (tmp_path / "quiz.csv").write_text("q,answer\n1+1?,2\n1+1?,3\nWhat is 3+4 with zeros?,007\n2+2?,\n")
    return [str(tmp_path / "quiz.csv"), "--dataset.prompt", "q"]


def test_json_has_a_line_for_each_problem(quiz, capsys):
    assert main(["data", *quiz, "--json"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert records[0] == {"prompt": "1+1?", "answer": "2"}
    assert [record["answer"] for record in records] == ["2", "3", "007", None]


def test_the_summary_counts_what_needs_attention(quiz, tmp_path, capsys):
    (tmp_path / "test.jsonl").write_text('{"problem": "2+2?"}\n{"problem": "5+5?"}\n')
    assert main(["data", *quiz, "--eval.data", str(tmp_path / "test.jsonl")]) == 0
    out = re.sub(" +", " ", capsys.readouterr().out)
    assert "problems 4\n" in out
    assert "without a gold 1 (quiz.csv, line 5)" in out
    assert "duplicates 1 (quiz.csv, line 3)\n with other golds 1" in out
    assert "unreadable golds 0 for math" in out
    assert "overlap 1 of the 2 problems" in out


def test_a_model_shows_the_exact_text_and_its_length(quiz, model_folder, capsys):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    command = ["data", *quiz, "--model", model_folder(), "--system", "S", "--chat.template", template]
    assert main([*command, "--json"]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert first["text"].endswith("[S][1+1?]")
    assert main([*command, "--dataset.max-prompt-tokens", str(first["tokens"])]) == 0
    assert re.search(r"overlong +1 \(quiz.csv, line 4\)", capsys.readouterr().out)


def test_a_system_prompt_needs_a_model(quiz, capsys):
    assert main(["data", *quiz, "--system", "S"]) == 2
    assert "Add --model" in capsys.readouterr().err
