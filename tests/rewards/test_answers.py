"""From a row's gold and a response to a reward. The cases are model-written and model-labelled."""

import pickle

import pytest
from scoring import make

from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.rewards.scorer import Response


@pytest.fixture(scope="module")
def maths():
    with make("math") as scorer:
        yield scorer


def read(row, **settings):
    return load_problems([{"question": "Which?", **row}], DataSettings(**settings))[0]


def rewards(name, problem, *texts, truncated=False):
    with make(name) as scorer:
        return [
            score.reward for score in scorer.score([Response(problem, text, truncated=truncated) for text in texts])
        ]


@pytest.mark.parametrize("name", ["math", "exact", "f1", "squad-exact", "squad-f1", "choice"])
def test_a_cut_off_answer_counts_only_where_it_is_marked_and_finished(name):
    marked = [
        r"\boxed{19}. Since",
        r"So \boxed{19}",
        "<answer>19</answer> as",
        "The answer is 19. Since",
        "#### 19\n",
        "答案是19。 接下来",
        "Die Antwort ist 19. Nun",
        "18 is not right so the answer is 19. Since",
    ]
    marked.append(r"\boxed{19}. Wait, the answer is 1")
    others = ["19", "12 + 7 = 19. Then I", "The answer is 19", "The answer is 19.", r"\boxed 19", "<answer>19"]
    others += ["Answer: We add 12 and 7 to get 19. Then I", "Maybe the answer is 19. But", r"\boxed{19} or \boxed{2"]
    others += ["I do not think the answer is 19. Let", "I doubt that the final answer is 19. Let", "答案是19"]
    others += ["Let me verify that the answer is 19. First", "Die Antwort ist nicht 19. Nun"]
    found = rewards(name, Problem("", "19"), *marked, *others, truncated=True)
    assert [int(reward) for reward in found] == [1] * len(marked) + [0] * len(others)


def test_a_stated_value_in_another_language_may_have_a_unit():
    texts = [
        "Die Antwort ist 19 Äpfel. Nun",
        "答えは19です。次",
        "答えは19ではない。次",
        "Die Antwort ist 19 oder 20. Nun",
    ]
    assert rewards("math", Problem("", "19"), *texts, truncated=True) == [1, 1, 0, 0]


def test_a_denied_statement_is_no_answer():
    texts = ["I don't think the answer is 19. It is 18.", "There is no doubt the answer is 19. Not 18."]
    assert rewards("math", Problem("", "19"), *texts) == [0, 1]


def test_a_stated_unknown_is_no_working():
    assert rewards("math", Problem("", "19"), "Answer: x = 19\nSo", "Answer: 12 + 7 = 19\nSo", truncated=True) == [1, 0]


def test_a_cut_off_calculation_or_solution_earns_nothing():
    texts = ["12 + 7", "12 + 7\nThen", r"\boxed{12 + 7} and", "```\n12 + 7\n``` and"]
    assert rewards("calculator", Problem("", "19"), *texts, truncated=True) == [0, 0, 1, 1]
    at_the_target = Problem("", columns={"numbers": [12, 7], "target": 19})
    assert [rewards("countdown", at_the_target, "12+7=19", truncated=cut) for cut in (False, True)] == [[1], [0]]


def test_equal_formulas_share_a_vote_whether_right_or_wrong(maths):
    kinds = [
        ["x+1", "1+x", "y = 1 + x"],
        ["(x-1)^2", "x^2 - 2x + 1"],
        [r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}"],
        ["0.5x", r"\frac{x}{2}"],
        [r"\sqrt{4}", "2"],
        ["1, -2", "-2, 1", r"1} and \boxed{-2"],
        ["x > 2", "2 < x"],
        ["x < 2"],
        ["(1, 2)"],
        ["(2, 1)"],
        ["[1, 2)"],
    ]
    for gold in ("x+1", "7"):
        scores = [maths.score([Response(Problem("", gold), rf"\boxed{{{a}}}") for a in kind]) for kind in kinds]
        votes = [{score.extracted for score in kind} for kind in scores]
        assert [len(vote) for vote in votes] == [1] * len(kinds), votes
        assert len(set.union(*votes)) == len(kinds)


@pytest.mark.parametrize("gold", [[3], "[3]", [[1, 2]], [-0.5]])
def test_a_list_of_one_item_accepts_itself(gold, maths):
    texts = [rf"\boxed{{{gold}}}", f"The answer is {gold}.", r"\boxed{[4]}"]
    assert [score.reward for score in maths.score([Response(read({"answer": gold}), t) for t in texts])] == [1, 1, 0]
    assert rewards("exact", read({"answer": gold}), *texts) == [1, 1, 0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("Nov. 3, 1903", "Nov. 3, 1903. It rained.", "Nov. 4, 1903."),
        ("Nov 3, 1903", "Nov. 3, 1903.", "Nov."),
        ("Warner Bros. Pictures", "Warner Bros. Pictures.", "Warner Bros. Records."),
        ("3. Mai 1903", "3. Mai 1903.", "3. Juni 1903."),
        ("Mrs. Dalloway", "Mrs. Dalloway. Woolf wrote it.", "Mrs. Brown."),
        ("J. R. R. Tolkien", "J. R. R. Tolkien.", "J. K. Rowling."),
        ("U.S.", "the U.S. It is large.", "the U.S. Navy."),
        ("Vitamin C", "Vitamin C. It helps.", "Vitamin D. It helps."),
        ("no", "No. Paris is larger.", "No. 5."),
        ("no", "no. 1990 came before 1995.", "yes. 3 of them fail."),
        ("no", "No. 3 + 4 is 7.", "no. 5"),
        ("C", "C. 12 is the largest.", "c. 1200."),
        ("No. 5 in C", "No. 5 in C.", "No. 6 in C."),
        ("Apple Inc.", "Apple Inc. Jobs founded it.", "Apple. Jobs founded it."),
        ("] ) >", "])>.", ">"),
        ("] }", "**] }**", "} ]"),
        (") }", r"\boxed{) \}}", r"\boxed{)}"),
        ("*", "*", "+"),
        ("[]", "`[]`", "{}"),
        ("[[1], [2, 3]]", "[[1],[2,3]].", "[[1], [[2, 3]]]"),
    ],
)
def test_a_stated_answer_keeps_its_abbreviations_and_signs(gold, right, wrong):
    assert rewards("exact", Problem("", gold), f"The answer is {right}", f"The answer is {wrong}") == [1, 0]


def test_a_number_may_follow_an_abbreviation():
    assert rewards("math", Problem("", "500"), "The answer is Rs. 500.", "The answer is approx. 500. Not 3.") == [1, 1]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"answers_spans": {"spans": ["Lind", "Moe"], "types": ["span", "span"]}}, {}),
        (
            {"answers_spans": {"spans": ["Lind", "Moe", "Lind"], "types": ["span"] * 3}},
            {"answer": "answers_spans.spans"},
        ),
        ({"answers_spans": "{'spans': ['Lind', 'Moe'], 'types': ['span', 'span']}"}, {}),
        ({"answer": {"number": "", "date": {"day": "", "month": "", "year": ""}, "spans": ["Lind", "Moe"]}}, {}),
        ({"answer": ["Lind", "Moe"], "answer_type": "multi-span"}, {}),
        ({"spans": ["Lind", "Moe"]}, {"answer": "spans"}),
    ],
)
def test_an_answer_of_several_spans_needs_them_all_in_any_order(row, settings):
    problem = pickle.loads(pickle.dumps(read(row, **settings)))
    texts = ["Answer: Lind, Moe", "Moe and Lind", r"\boxed{Moe}, \boxed{Lind}", "Answer: Lind", "Lind, Moe, Ek"]
    assert rewards("exact", problem, *texts) == [1, 1, 1, 0, 0]
    assert rewards("f1", problem, *texts) == pytest.approx([1, 1, 1, 2 / 3, 0.8])


@pytest.mark.parametrize(
    ("row", "golds"),
    [
        ({"answer": "a", "answer_aliases": ["b"]}, "ab"),
        ({"answer": "a", "Aliases": "['b', 'c']"}, "abc"),
        ({"answer": "a", "alternative_answers": [1, 2], "incorrect_answers": ["x"], "s_aliases": ["y"]}, "a12"),
        ({"answer": "a", "answer_aliases": []}, "a"),
        ({"answer": "a", "possible_answers": '["a", "b"]', "o_aliases": '["c"]', "s_aliases": '["x"]'}, "abc"),
        ({"answer": "a", "possible_answers": '["a", "b"]', "prop": "genre"}, "ab"),
        ({"answer": "a", "possible_answers": ["a", "b"]}, "a"),  # these may be options
        ({"answers": [{"text": "a", "answer_start": 0}, {"text": "b", "answer_start": 4}]}, "ab"),
        ({"answers": [{"answer": "a", "aliases": ["b"], "answer_id": "m.1"}]}, "ab"),
        ({"answer": {"Value": "a", "Aliases": ["b"]}}, "ab"),
        ({"answers_spans": {"spans": ["3", "3", "4"], "types": ["number"] * 3}}, "34"),
        (
            {"answer": {"number": "3", "spans": []}, "validated_answers": {"number": ["4", ""], "spans": [[], ["a"]]}},
            "34a",
        ),
        ({"answer": {"text": "a", "mood": "b"}}, ['{"text": "a", "mood": "b"}']),
    ],
)
def test_other_right_answers_are_read(row, golds):
    problem = read(row)
    assert [problem.answer, *problem.alternatives] == list(golds)


def test_aliases_belong_only_to_the_usual_gold():
    assert not read({"answer": "a", "answer_aliases": ["b"], "hops": 2}, answer="hops").alternatives


@pytest.mark.parametrize(
    "total",
    [
        ",Total,12",
        "Total,2 questions,6",
        "Average,2 problems in all,6",
        "Total,2,12",
        "TOTAL,=COUNTA(B2:B3),12",
        ",Total: 2 questions,12",
        "TOTAL:,,12",
        "Grand total,,",
        ",Summe,=SUM(C2:C3)",
        ",Average,6.0",
        "Total,,12",
        ",Total,6 kg",
        "-,TOTAL:,6",
        "n/a,Total marks,6",
        ",Total (2 rows),6",
        ",Total cost (EUR),EUR 6.50",
    ],
)
def test_a_spreadsheets_total_is_no_problem(total, tmp_path, caplog):
    (tmp_path / "a.csv").write_text(f"id,question,answer\n1,2 + 3?,5\n2,Total of 3 and 4?,7\n{total}\n")
    assert [problem.answer for problem in load_problems(tmp_path / "a.csv", DataSettings())] == ["5", "7"]
    assert "line 4: skipped" in caplog.text


def test_a_problem_may_open_like_a_total(tmp_path):
    prompts = ["2 + 3?", "Total Recall", "Sum (3 4)", "Count vowels", "Total legs of 2 cats", "Total (3 + 4)"]
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"{prompt},7\n" for prompt in prompts))
    assert [problem.prompt for problem in load_problems(tmp_path / "a.csv", DataSettings())] == prompts


def test_a_topic_may_be_named_like_a_total(tmp_path):
    (tmp_path / "a.csv").write_text("topic,question,answer\nSum,2 + 3,5\nTotal,4 + 4,8\nCount,12,2\n")
    assert len(load_problems(tmp_path / "a.csv", DataSettings())) == 3


def test_total_may_be_a_word_like_any_other(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\ncat,3\ntotal,5\n2 + 3 is a?,sum\nsum,Addition\n")
    assert len(load_problems(tmp_path / "a.csv", DataSettings())) == 4


@pytest.mark.parametrize(
    "text",
    [
        "The answer is $2.5 million.",
        r"\boxed{2.5 \text{ million}}",
        r"\boxed{2.5} million",
        "So 2,500 thousand.",
    ],
)
def test_a_scale_word_counts_unless_the_question_asks_in_it(text, maths):
    cases = [("How many?", "2500000"), ("How many?", "2.5 million"), ("How many millions?", "2500000")]
    cases += [("How many millions?", "2.5"), ("How many?", "2.5"), ("How many?", "2.5 billion")]
    scores = maths.score([Response(Problem(question, gold), text) for question, gold in cases])
    assert [score.reward for score in scores] == [1, 1, 1, "million" in text, 0, 0]
