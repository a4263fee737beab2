import json

import numpy as np
import pytest

from rollwise.data.load import load_problems
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
REPLY = {"role": "assistant", "content": "It is"}
LETTERED = "Q\n\nA) red\nB) blue"


def read(row, **settings):
    [problem] = load_problems([row], DataSettings(**settings))
    return problem


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": CHAT, "solution": "4"}, CHAT, "4"),
        ({"prompt": CHAT, "reward_model": {"ground_truth": "4", "style": "rule"}}, CHAT, "4"),
        ({"prompt": json.dumps(CHAT), "reward_model": "{'ground_truth': '4'}"}, CHAT, "4"),
        ({"prompt": np.array(CHAT), "answer": np.int64(4)}, CHAT, "4"),
        ({"prompt": [*CHAT, REPLY]}, [*CHAT, REPLY], None),
        ({"messages": [*CHAT, REPLY], "answer": 0}, CHAT, "0"),
        ({"conversations": [{"from": "human", "value": "Q"}]}, CHAT[1:], None),
        ({"prompt": [{"role": "user", "content": "Q", "tool_calls": None}]}, CHAT[1:], None),
        ({"problem": "Q", "question": "Q ", "answer": "025", "solution": "\\boxed{25}"}, "Q", "025"),
        ({"problem": "Q", "answer": None, "solution": "So \\boxed{4}."}, "Q", "4"),
        ({"problem": "Q", "answer": float("nan"), "label": "hard"}, "Q", None),
        ({"instruction": "Q", "input": "", "output": "4"}, "Q", "4"),
        ({"Body": "Two cats.", "Question": "How many?", "Answer": 2.0}, "Two cats. How many?", "2.0"),
        ({"question": "Q", "options": ["red", "blue"], "answer": "B"}, LETTERED, "B"),
        ({"question": "Q", "choices": ["red", "blue"], "answer": 0}, LETTERED, "A"),
        ({"question": "Q", "choices": '["A) red", "B) blue"]', "answer": "blue"}, LETTERED, "B"),
        ({"question": "Q", "option_a": "red", "option_b": "blue", "answer": "(b)"}, LETTERED, "B"),
        (
            {"question": "Q", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"},
            LETTERED,
            "B",
        ),
        ({"question": "Q", "a": 1, "b": 2, "answer": 3}, "Q", "3"),
    ],
)
def test_usual_layouts_are_recognised(row, prompt, answer):
    problem = read(row)
    assert (problem.prompt, problem.answer) == (prompt, answer)
    assert list(problem.columns) == [name for name in row if name != "prompt"]
    assert all(value is row[name] for name, value in problem.columns.items())


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("2 + 2 = <<2+2=4>>4\n#### 1,234", "1234"),
        ("#### 1,2", "1,2"),
        ("1,234", "1,234"),
        ("#### Step 1\nFirst \\boxed{1}, but then $\\boxed{\\frac{1}{\\{2}}$.", "\\frac{1}{\\{2}"),
        ("So $\\boxed{1}$ and $\\boxed{2}$.", "1, 2"),
        ("So $\\boxed 9$.", "9"),
        ("<think>Hm.</think> <answer> 3 </answer>", "3"),
        ("\\boxed{1", "\\boxed{1"),
        ("[1, 2]", "[1, 2]"),
        ([1, 2], "[1, 2]"),
        (False, "False"),
        ({"target": 24, "numbers": [4, 6]}, '{"target": 24, "numbers": [4, 6]}'),
    ],
)
def test_the_gold_is_found_in_its_cell(cell, gold):
    assert read({"prompt": "Q", "solution": cell}).answer == gold


@pytest.mark.parametrize(
    ("columns", "golds"),
    [
        ({"final_answer": ["$69$,$84$"]}, ("69,84",)),
        ({"final_answer": "['1', '2']"}, ("1, 2",)),
        ({"golden_answers": ["Paris", "City of Light"]}, ("Paris", "City of Light")),
        ({"reward_model": {"ground_truth": {"target": ["a", "b"]}}}, ("a", "b")),
        ({"answers": {"text": ["a", "a", "b"], "answer_start": [0, 0, 2]}}, ("a", "b")),
    ],
)
def test_a_list_holds_parts_or_alternatives(columns, golds):
    problem = read({"question": "Q", **columns})
    assert (problem.answer, *problem.alternatives) == golds


def test_gpqa_options_are_shuffled_and_the_gold_follows():
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate("ABC", 1)}
    rows = [{"Question": "Q", "Correct Answer": f"right {n}", **wrong} for n in range(40)]
    problems = load_problems(rows, DataSettings())
    assert {problem.answer for problem in problems} == set("ABCD")
    assert all(f"{problem.answer}) right" in problem.prompt for problem in problems)
    assert problems == load_problems(rows, DataSettings())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"q": "Q", "a": "1"}, "there are 'q', 'a'.*--dataset.prompt"),
        ({"context": "Once...", "question": "Who?"}, "'context' and 'question' could each"),
        ({"question": "Q", "answer": "1", "target": "2"}, "could each be the answer"),
        ({"question": "Q", "answer": "1", "Answer": "2"}, "could each be the answer"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 3}, "names none of the 2 options"),
        ({"prompt": [{"role": "user"}]}, "needs a 'role' and a 'content'"),
        ({"prompt": '[{"role": "user", "content": '}, "looks like chat messages"),
        ({"query": "SELECT 1", "question": "Q"}, "--dataset.prompt question --dataset.answer query[^{]*$"),
        ({"prompt": 5}, "should be text"),
    ],
)
def test_an_ambiguous_or_broken_row_is_refused(row, message):
    with pytest.raises(RollwiseError, match=f"row 1: .*{message}"):
        read(row)


def test_settings_name_columns_and_reach_into_them():
    row = {"q": "Q", "answer": "no", "extra_info": {"Gold": "yes"}}
    problem = read(row, prompt="Q", answer="extra_info.gold")
    assert (problem.prompt, problem.answer) == ("Q", "yes")
    with pytest.raises(RollwiseError, match="Did you mean 'answer'"):
        read(row, prompt="q", answer="anwser")
    with pytest.raises(RollwiseError, match=r"nothing under 'extra_info.goal'"):
        read(row, prompt="q", answer="extra_info.goal")


def test_a_template_fills_columns_and_leaves_latex_alone():
    row = {"q": "Is {x} red?", "options": ["red", "blue"], "answer": 0}
    problem = read(row, template=r"{q}\n{{ options }}\nUse \boxed{answer} or \boxed{{}}, x \neq \frac{a}{b}.")
    assert problem.prompt == "Is {x} red?\nA) red\nB) blue\nUse \\boxed{answer} or \\boxed{}, x \\neq \\frac{a}{b}."
    assert problem.answer == "A"
    with pytest.raises(RollwiseError, match="names 'option'"):
        read(row, template="{q} {option}")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"# {q}\nanswer =", "# Q\nanswer ="),
        (r"{q}\nnote:\nequation:\nuse it\ne) none", "Q\nnote:\nequation:\nuse it\ne) none"),
        (r"{q}\r\nleftover \nLeftarrow a \\n", "Q\nleftover " + r"\nLeftarrow a \\n"),
        (r"{q} \boxed{{answer}} \frac{{a}}{{b}} \boxed{{{q}}}", r"Q \boxed{answer} \frac{a}{b} \boxed{Q}"),
        (r"{q}\nagain{q}\t{q}", "Q\nagainQ\tQ"),
        (r"{q} \nu \ne \nabla \notin \norm{q} \times", r"Q \nu \ne \nabla \notin \norm{q} \times"),
    ],
)
def test_a_typed_line_break_is_one_unless_it_begins_a_latex_command(template, prompt):
    assert read({"q": "Q"}, template=template).prompt == prompt


def test_a_prompt_that_shows_the_gold_is_reported(caplog):
    row = {"question": "Q", "query": "SELECT 1"}
    assert read(row, prompt="question", answer="query").answer == "SELECT 1"
    assert read(row, answer="query").prompt == "Q"
    assert not caplog.text
    read(row, template="{question} {query}", answer="query")
    assert "The prompts show 'query', which is the gold" in caplog.text
