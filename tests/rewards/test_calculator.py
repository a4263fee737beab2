import random
from fractions import Fraction

import pytest

from rollwise.data.problem import Problem
from rollwise.rewards.verifiers.calculator import calculator, evaluate


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (" 70 - 27\n", "43"),
        (" 70 - 27 =", "43.0"),
        ("answer = 70 - 27 = 44  # shells", "43"),
        ("(2 + 3) * 4\n5 + 5", "20"),
        ("3 x 4", "12"),
        ("3 \N{MULTIPLICATION SIGN} 4 \N{DIVISION SIGN} 2", "6"),
        ("$1,200 / 08", "150"),
        ("0.1 + 0.2", "0.3"),
        ("0.1 + 0.2", "0.30000000000000004"),
        ("1 / 3", "0.33"),
        ("2 / 4", "1/2"),
        ("2 ^ 10", "1,024"),
        ("-3 - -1", "-2"),
        ("First 1 + 1, so \\boxed{\\frac{6}{4} \\cdot 2}", "3"),
        ("<think>5</think><answer>7 % 4</answer>", "3"),
        ("80 * 25% + 10", "30"),
        ("80 * 25 % - 10", "10"),
        ("10 / 50\\%", "20"),
        ("(20 + 5)% * 80", "20"),
        ("25% of 80", "20"),
        ("25%(80)", "20"),
        ("20% + 5%", "25%"),
        ("\\(70 - 27\\)", "43"),
        ("\\[\n70 - 27\n\\]", "43"),
        ("$$\n70 - 27\n$$", "43"),
        ("**70 - 27**", "43"),
        ("**70 - 27 = 44**.", "43"),
        ("**Answer:** 70 - 27", "43"),
        ("Answer: **2**3**", "8"),
        ("2 ** 3 ** 2", "512"),
        ("```python\n70 - 27\n```", "43"),
        ("Like this:\n```\n70 - 27\n```", "43"),
        ("<answer>\n```\n70 - 27\n```\n</answer>", "43"),
        ("2^{3}", "8"),
        ("\\frac{2^{3}}{4}", "2"),
        ("4^{\\frac{1}{2}}", "2"),
        ("2(3+3)", "12"),
        ("(1 + 1)\\left(3 + 3\\right)", "12"),
    ],
)
def test_right_answers(response, gold):
    assert calculator(Problem("", gold), response) == 1


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("70 + 27 = 43", "43"),
        ("", "0"),
        ("70 -", "70"),
        ("4 3", "43"),
        ("43 or 44", "43"),
        ("1, 2", "2"),
        ("80 * 25% + 10", "0"),
        ("2\\frac{1}{2}", "1"),
        ("70 **", "70"),
        ("Either\n```\n1\n```\nor\n```\n2\n```", "1"),
        ("0.014", "0.01"),
        ("2.54", "2.5"),
        ("\\boxed{1} \\boxed{2}", "2"),
        ("1 / 0", "0"),
        ("0 ** -1", "0"),
        ("1 % 0", "0"),
        ("(-8) ** 0.5", "0"),
        ("9 ** 9 ** 9 ** 9", "1"),
        ("(((2 ** 999) ** 999) ** 999) * 0", "0"),
        ("(10 ** 400) ** 0.5 * 0", "0"),
        ("(" * 100_000 + "1" + ")" * 100_000, "1"),
        ("(" * 30 + "1" + ")" * 30, "1"),
        ("1" + " + 0" * 100_000, "1"),
        ("len('ab')", "2"),
        ("True + True", "2"),
        ("1 if 1 else 1", "1"),
        ("1e3", "1000"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_answers(response, gold):
    assert calculator(Problem("", gold), response) == 0


def test_code_is_never_run(tmp_path):
    assert evaluate(f"open('{tmp_path}/x', 'w').write('1')") is None
    assert not list(tmp_path.iterdir())


def test_values_equal_exact_arithmetic_and_no_text_raises():
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return str(number := rng.randint(1, 99)), Fraction(number)
        (left, a), (right, b) = expression(depth - 1), expression(rng.randrange(depth))
        sign = rng.choice("+-*/" if b else "+-*")
        return f"({left} {sign} {right})", {"+": a + b, "-": a - b, "*": a * b, "/": a / (b or 1)}[sign]

    for _ in range(200):
        text, value = expression(3)
        assert evaluate(text) == value
    junk = ["".join(rng.choices("0129.,+-*/%()^ ", k=rng.randint(1, 12))) for _ in range(5000)] + ["-" * 399 + "1"]
    assert {type(evaluate(text)) for text in junk} == {Fraction, type(None)}
