import io
import json
import re

import pytest

from rollwise.cli import golds, main
from rollwise.rewards import builtin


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


@pytest.mark.parametrize(
    ("gold", "plain"),
    [
        ("7 (kites)", "7"),
        ("1,250 (square feet)", "1250"),
        ("2.5 [m/s]", "2.5"),
        ("3/4 cups", "3/4"),
        ("$12", "12"),
        ("2 (cats); 3 (dogs)", "2; 3"),
        ("-5 \\text{ cm}", "-5"),
        *((gold, gold) for gold in ("7", "2(x + 1)", "2(x)", "2 x", "2 pi", "3 million", "(1, 2)", "Paris")),
    ],
)
def test_the_plain_form_of_a_gold(gold, plain):
    assert golds.plain_form(gold) == plain


def test_a_gold_that_accepts_only_itself_is_counted(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(builtin.RULES, "exact", builtin.Rule(lambda p, text, _: text == f"\\boxed{{{p.answer}}}", str))
    (tmp_path / "a.csv").write_text("question,answer\na,7\nb,7 (kites)\nc,7 (kites)\n")
    assert main(["data", str(tmp_path / "a.csv"), "--reward", "exact"]) == 0
    out = re.sub(" +", " ", capsys.readouterr().out)
    assert "unreadable golds 2 (a.csv, line 3; a.csv, line 4) for exact" in out
    assert "2 are refused, such as '7' for '7 (kites)'" in out


def test_a_long_check_of_golds_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(golds, "_QUIET_SECONDS", 0)
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"q{n},{n % 100}\n" for n in range(200)))
    assert main(["data", str(tmp_path / "a.csv")]) == 0
    assert "checking golds: 64 of 100 different ones" in capsys.readouterr().err


def test_a_gold_in_an_unknown_column_gets_the_flag_that_names_it(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text('{"question": "Even?", "options": ["A)3", "B)8"], "correct": "B"}')
    assert main(["data", str(path)]) == 0
    assert "'correct' holds it, name that with --dataset.answer" in capsys.readouterr().out
    assert main(["train", "--model", "unread", "--data", str(path), "--dry-run"]) == 2
    assert "--dataset.answer" in capsys.readouterr().err
    assert main(["data", str(path), "--dataset.answer", "correct", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == "B"


def test_a_system_prompt_needs_a_model(quiz, capsys):
    assert main(["data", *quiz, "--system", "S"]) == 2
    assert "Add --model" in capsys.readouterr().err


def test_the_flag_that_an_evaluation_set_asks_for_reaches_it(tmp_path, capsys):
    for name, gold in (("a.csv", 0), ("b.csv", 1)):
        (tmp_path / name).write_text(f"question,A,B,C,D,answer\nQ,w,x,y,z,{gold}\n")
    command = ["data", str(tmp_path / "a.csv"), "--eval.data", str(tmp_path / "b.csv")]
    assert main(command) == 2
    assert re.search("eval.data: b.csv.*--dataset.gold-is", capsys.readouterr().err)
    assert main([*command, "--dataset.gold-is", "from-0"]) == 0
    assert re.search("overlap +1 of the 1", capsys.readouterr().out)


def test_a_character_that_the_locale_lacks_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("question\nCafé?\n", "utf-8")
    printed = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed, "ascii"))
    assert main(["data", str(tmp_path / "a.csv")]) == 0
    assert rb"Caf\xe9?" in printed.getvalue()


def test_with_a_star_it_leaves_out_the_tools_that_a_run_leaves_out(model_folder, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "1+1", "tools": [{"name": "rain"}]}))
    command = ["data", str(tmp_path / "a.jsonl"), "--model", model_folder(), "--json"]
    assert main(command) == 2 and "does not show the row's tools" in capsys.readouterr().err
    assert main([*command, "--dataset.ignore", "*"]) == 0 and "rain" not in capsys.readouterr().out
