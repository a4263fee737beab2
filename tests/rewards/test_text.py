"""The rewards on words. The cases are model-written and model-labelled."""

import pytest

from rollwise.data.problem import Problem
from rollwise.rewards.scorer import Response, Scorer
from rollwise.rewards.settings import RewardSettings


def reward(name, gold, text, **problem):
    return Scorer([name], RewardSettings()).score([Response(Problem("", gold, **problem), text)])[0].reward


@pytest.mark.parametrize(
    ("gold", "text", "expected"),
    [
        ("B", "B", 1),
        ("B", "(b)", 1),
        ("B", "B. Mars is red.", 1),
        ("B", "A planet is meant. The answer is (B).", 1),
        ("B", "**Answer:** B", 1),
        ("B", "The correct answer is option B because it is red.", 1),
        ("B", "The correct option is B.", 1),
        ("B", r"Not A. \boxed{\text{B}}", 1),
        ("B", r"\boxed{\textbf{(B)}\ 12}", 1),
        ("B", "<think>A?</think><answer>B) Mars</answer>", 1),
        ("B", "The answer is A. No, wait: the answer is B.", 1),
        ("A", "The answer is A because it is red.", 1),
        ("I", "The answer is (I)", 1),
        ("2", r"\boxed{2}", 1),
        ("A", "A planet is meant.", 0),
        ("A", "The answer is a planet.", 0),
        ("I", "I think so.", 0),
        ("B", "Because.", 0),
        ("B", "The answer is B or C.", 0),
        ("B", r"\boxed{B, C}", 0),
        ("B", r"\boxed{BC}", 0),
        ("B", r"\boxed{A} \boxed{B}", 0),
        ("A", "A) Venus\nB) Mars", 0),
        ("B", "<think>The answer is B", 0),
        # Boxes in the working
        ("B", "We get \\boxed{p \\gg m c}, so it is fast.\n\n**Answer: B**", 1),
        ("B", "The speed is \\boxed{12}, which is option B.\n\nAnswer: B", 1),
        ("A", "So \\boxed{A = \\pi r^2}.\n\nAnswer: C", 0),
        ("C", "So \\boxed{A = \\pi r^2}.\n\nAnswer: C", 1),
        ("C", "The charge is \\boxed{Q}.\n\nAnswer: C", 1),
        ("B", "Answer: B\n\nAs a check, \\boxed{12}", 1),
        ("B", "\\boxed{v = 12}\n\n\\boxed{B}", 1),
        ("B", r"\boxed{B}, so the speed is \boxed{v_0 t}", 1),
        ("B", r"\boxed{B}. The answer is 2 more than 17.", 1),
        ("B", r"\boxed{B}. The answer is A if we ignore friction.", 1),
        ("B", r"\boxed{A}. Wait, the answer is B because it is red.", 1),
        ("B", "<answer>\\boxed{E = 3}\nAnswer: B</answer>", 1),
        ("B", r"The answer is \boxed{B}", 1),
        ("B", r"\boxed{B}. Answer: B or C", 0),
        ("B", r"Answer: B. \boxed{BC}", 0),
        ("2", r"\boxed{2.5}", 0),
        ("1", r"\boxed{1/2}", 0),
        ("B", "We get \\boxed{F}.\nThe answer is B because it is largest.", 1),
        ("B", "Answer: B\n\nCheck: \\boxed{v}", 1),
        ("B", "Answer: B\n\nCheck: \\boxed{V}", 1),
        ("C", "Answer: B\n\nWait, it is \\boxed{c}", 1),
        ("C", "Answer: B\n\n\\boxed{C}", 1),
        ("E", "E. coli is a bacterium used in labs.", 0),
        ("C", "C. elegans has neurons.", 0),
        ("B", "B. carbon dioxide", 1),
        # Formulas, parts of a solution and rejections
        ("E", "E = m c^2 gives the energy, and then we", 0),
        ("E", "The answer is E = m c^2", 0),
        ("A", r"\boxed{A^2}", 0),
        ("A", r"\boxed{A \cdot B}", 0),
        ("F", "F(x) is increasing", 0),
        ("C", "C is a constant.", 0),
        ("E", "e.g. a planet", 0),
        ("A", "(a) First find the mass of the beam, which is", 0),
        ("A", "A) First, find the mass.", 0),
        ("A", "(A) The beam weighs 3 kg, and so we", 0),
        ("A", "a) The mass of the beam is three kilograms.", 0),
        ("A", "(a)\nThe mass is 3 kg.", 0),
        ("1", "1. Find the mass.", 0),
        ("A", "A is incorrect because it is blue.", 0),
        ("A", "A) Venus is wrong.", 0),
        ("B", "(b) Mars", 1),
        ("B", "B is correct.", 1),
        ("B", "B\n1. It is red.\n2. It is near.", 1),
        ("B", "It is red.\n\n**B) Mars**", 1),
        ("B", "Answer: B) -5", 1),
        ("B", "Answer: B - Mars", 1),
        ("B", "## Answer\nB", 1),
        # Other languages
        ("B", "Antwort:\n\nAntwort: B", 1),
        ("B", "Die richtige Antwort ist B.", 1),
        ("B", "Réponse : B", 1),
        ("B", "La respuesta correcta es la opción B.", 1),
        ("B", "Ответ: B", 1),
        ("B", "答案\N{FULLWIDTH COLON}B", 1),
        ("B", "所以答案是B选项。", 1),
        ("B", "故选\N{FULLWIDTH LATIN CAPITAL LETTER B}。", 1),
        ("B", "答えはBです。", 1),
        ("B", "정답은 B입니다.", 1),
        ("B", "उत्तर: B", 1),
        ("B", "Antwort: B oder C", 0),
        ("B", "答案是B或C", 0),
        ("B", "答案是B、C", 0),
    ],
)
def test_choice(gold, text, expected):
    assert reward("choice", gold, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("B", 0), ("B) Mars, since it", 0), ("It is red.\nB", 0), ("Answer: B", 0), ("Answer: B\nIt is", 1)],
)
def test_a_choice_that_was_cut_off(text, expected):
    response = Response(Problem("Which is red?\nA) Venus\nB) Mars", "B"), text, truncated=True)
    assert Scorer(["choice"], RewardSettings()).score([response])[0].reward == expected


@pytest.mark.parametrize(
    ("prompt", "text", "chosen"),
    [
        ("Which?\nA) Venus\nB) Mars", "Answer: B\nThe force is \\boxed{F}", "B"),
        ("Which? (A) Venus (B) Mars", "\\boxed{B}, and the force is \\boxed{F}", "B"),
        ("Which?\nA) Venus\nB) Mars", "B) Mars\nIts radius is \\boxed{3}", "B"),
        ("Which?\nA) Venus\nB) Mars", "J. Kepler saw it.\nB", "B"),
        ("Which?\nA) Venus\nB) Mars", "<answer>F</answer>", None),
        ("Which?\nA) Venus\nB) Mars", "Answer: B. \\boxed{AB}", None),
        ("Which?\nA) yeast\nB) E. coli\nC) c\nD) d\nE) e", "The answer is E. coli.", None),
        ("Which?\nA) yeast\nB) E. coli\nC) c\nD) d\nE) e", "B. E. coli", "B"),
        ("Which?\nA) Venus\nB) it is red and near to us", "B. it is red and near to us.", "B"),
        ("Which?", "\\boxed{F}", "F"),
    ],
)
def test_only_the_problems_own_labels_are_choices(prompt, text, chosen):
    [score] = Scorer(["choice"], RewardSettings()).score([Response(Problem(prompt, "B"), text)])
    assert score.extracted == chosen


@pytest.mark.parametrize("name", ["choice", "exact"])
@pytest.mark.parametrize("piece", ["B ", " ", "\n", "#", "(", "1,", "1.", "答案", "\\boxed{x=1}", "answer is "])
def test_degenerate_repetition_is_wrong(name, piece):
    assert reward(name, "C", "1" + piece * 10_000 + "2") == 0


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5", "-5"),
        ("5", "\N{MINUS SIGN}5"),
        ("$5", "-$5"),
        ("5", ".5"),
        ("314", "3.14"),
        ("15", "1,5"),
        ("12", "1/2"),
        ("12", "1-2"),
        ("1030", "10:30"),
        ("23", "2³"),
        ("11/2", "1½"),
        ("1e5", "1e-5"),
        ("2 * 3", "2 / 3"),
        ("x<5", "x>5"),
        ("x", "-x"),
        ("[0,1]", "(0,1)"),
        ("C++", "C#"),
        ("C", "C#"),
        ("B+", "B-"),
        ("B", "B-"),
        ("x1", "x-1"),
        ("2x1", "2x-1"),
        ("xy1", "xy-1"),
        ("1x", "1-x"),
        ("x2", "x/2"),
        ("x2", "x*2"),
        ("x2", "x²"),
        ("1x", "1/x"),
        ("pi2", "pi/2"),
        ("5", "-(5)"),
        ("5", "- 5"),
        ("ab", "-ab"),
        ("n", "n!"),
        ("5", "5!"),
        ("n-1", "(n-1)!"),
        ("x", "|x|"),
        ("2x+1", "2(x+1)"),
        ("x+1/2", "(x+1)/2"),
        ("x+1/2", r"\frac{x+1}{2}"),
        ("x^n+1", "x^{n+1}"),
        ("xy", "(x,y)"),
        ("1234", "(1,234)"),
        ("(1, 2)", "(2, 1)"),
    ],
)
def test_signs_that_change_the_meaning_count(one, other):
    for name in ("exact", "f1"):
        assert reward(name, one, f"<answer>{other}</answer>") == reward(name, other, f"<answer>{one}</answer>") == 0
        assert reward(name, other, f"The answer is {other}.") == 1


@pytest.mark.parametrize(
    ("gold", "text"),
    [
        ("1000", "$1,000."),
        ("-5", "**\N{MINUS SIGN}5**"),
        ("1/2", r"\boxed{\frac{1}{2}}"),
        ("1990-1995", "1990\N{EN DASH}1995"),
        ("F-16", "F16"),
        ("U.S.", "US"),
        ("May 4, 1990", "may 4 1990"),
        ("Paris", "- Paris"),
        ("Paris", "Antwort: Paris"),
        ("7 (kites)", "7"),
        ("x-1", "x - 1"),
        ("2x + 1", "2x+1"),
        ("y = -x / 2", "y=-x/2"),
        ("-5", "-(5)"),
        ("(x + 1)/2", r"$\frac{x+1}{2}$"),
        ("(1,2)", "(1, 2)"),
        ("(1, 234)", "(1,234)"),
        ("(x, -y)", "(x,-y)"),
        ("[0, 1)", "[0,1)"),
        ("1,2,3", "1, 2, 3"),
        ("F16", "F-16"),
        ("F-16", "f-16"),
        ("3-D", "3D"),
        ("COVID-19", "covid19"),
        ("well-known", "wellknown"),
        ("X-ray", "xray"),
        ("Wi-Fi", "wifi"),
        ("5-star", "5star"),
        ("AC/DC", "ACDC"),
        ("Paris", "Paris!"),
        ("Jay-Z", "Jay-Z!"),
        ("Episode 4: A New Hope", "Episode 4 - A New Hope"),
        ("x^2", "x²"),
        ("5 m2", "5 m²"),
        ("Plan B", "Plan B!"),
        ("Apollo 13", "Apollo 13!"),
        ("42", "The answer is 42!"),
        ("5!", "The answer is 5!"),
        ("Paris", "| Paris |"),
    ],
)
def test_other_punctuation_does_not_count(gold, text):
    assert reward("exact", gold, text) == 1


def test_the_sign_of_a_function_counts():
    assert reward("exact", "sin x", "-sin x") == reward("exact", "-sin x", "sin x") == 0


def test_squads_rule_goes_by_its_own_name():
    assert reward("squad-exact", "314", "3.14") == reward("squad-exact", "the -5", "<answer>5</answer>") == 1
    assert reward("squad-f1", "Vitamin A", "vitamin") == 1 > reward("f1", "Vitamin A", "vitamin")
    assert reward("squad-exact", "Paris", "Rome") == 0


@pytest.mark.parametrize(
    ("gold", "text", "exact", "f1"),
    [
        ("The Eiffel Tower", "eiffel  tower!", 1, 1),
        ("John F. Kennedy", "The answer is John F. Kennedy. He won.", 1, 1),
        ("St. Louis", "<think>Paris?</think><answer> St. Louis </answer>", 1, 1),
        ("O'Neil", "\\boxed{\\text{O\N{RIGHT SINGLE QUOTATION MARK}Neil}}", 1, 1),
        ("Eiffel Tower", "the tall tower", 0, 0.5),
        ("Paris", "<answer>Rome</answer><answer>Paris</answer>", 0, 2 / 3),
        ("Paris", "<think>Paris", 0, 0),
        ("yes", "yes no", 0, 0),
        ("A", "the", 0, 0),
        ("?", "!", 0, 0),
    ],
)
def test_exact_and_f1(gold, text, exact, f1):
    assert (reward("exact", gold, text), reward("f1", gold, text)) == (exact, pytest.approx(f1))


@pytest.mark.parametrize("name", ["exact", "f1"])
def test_the_best_gold_counts(name):
    assert reward(name, "New York", "NYC", alternatives=("NYC",)) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"So \boxed{1}.", 1),
        (r"<think>\boxed{2}</think><answer>1</answer>", 1),
        (r"Hm.</think><answer>\boxed{1}</answer>", 1),
        ("1", 0),
        (r"\boxed{}", 0),
        (r"\boxed{1} \boxed{2}", 0),
        (r"<think>\boxed{1}", 0),
        (r"<think>a</think><think>b</think>\boxed{1}", 0),
        ("<answer>1</answer><answer>", 0),
    ],
)
def test_format_needs_no_gold(text, expected):
    assert reward("format", None, text) == expected
