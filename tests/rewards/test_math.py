"""The `math` reward. All cases here and in reported_faults.jsonl are model-written and model-labelled."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rollwise.data.problem import Problem
from rollwise.rewards.scorer import Response, Scorer
from rollwise.rewards.settings import RewardSettings
from rollwise.rewards.verifiers.extract import final_answers
from rollwise.rewards.verifiers.maths import judge

REPORTED = [json.loads(line) for line in Path(__file__).with_name("reported_faults.jsonl").open()]

# (gold, response), judged without a worker
PLAIN_RIGHT = [
    ("19", "12 + 7 = 19"),
    ("19", "She has 19 apples."),
    ("43.0", "So he is left with 43 marbles, and then he"),
    ("19", r"\( 12 + 7 = 19 \)"),
    ("84", r"\[ 12 \times 7 = 84 \]"),
    ("19", "The answer is 19!"),
    ("19", "The answer is 19,"),
    ("19", "The answer is 19 (12 + 7)."),
    ("19", "Answer: She has 19 apples for 3 days."),
    ("19", "Answer: 12 + 4 = 16\n16 + 3 = 19"),
    ("19", 'The answer is "19".'),
    ("19", "The answer is 19, since 19 - 7 = 12."),
    ("19", "The area is 19 cm²."),
    ("19", "The answer is 19 m^2"),
    ("19", "On day 3, 19 are left"),
    ("19", "The answer is 19 apples for 3 children."),
    ("19", "The answer is 12 + 7 = 19."),
    ("19", "The answer is that she has 12 + 7 = 19 apples"),
    ("19", "**Final Answer:**\n\n19\n\nI checked it 2 times."),
    ("19", "**Answer**: 19 (after 2 checks)"),
    ("19", "#### 1. Add them\n12 and 7 make 19"),
    ("19", "Answer: We add 12 and 7.\nThat makes 12 + 7 = 19."),
    ("19", r"Put it in \boxed{}. It is 19."),
    ("19", r"\boxed{\boxed{19}}"),
    ("19", r"$\boxed 19$"),
    ("19", r"\boxed{\textbf{19}}"),
    ("19", r"\boxed{x = 19}"),
    ("19", r"\boxed{19 \text{ cm}^2}"),
    ("19", r"\boxed{19\,\mathrm{m/s}}"),
    ("19", r"\boxed{19 m}"),
    ("19", r"\boxed{19}. Again: \boxed{1"),
    ("19", r"\boxed{19}. The answer is 2 more than 17."),
    ("19", r"\boxed{18}. Wait, I miscounted: \boxed{19}"),
    ("19", r"\boxed{18}. Actually, the answer is 19."),
    ("19", r"So $a = \boxed{12}$, and the sum is $\boxed{19}$."),
    ("19", r"<think>\boxed{18}</think> It is 19."),
    ("19", "Perhaps 18.</think><answer>19</answer> Step 2"),
    ("7", "It costs $5 and then $7"),
    ("025", r"\boxed{25}"),
    ("1,250", r"\boxed{\$1{,}250.00}"),
    (r"10,\!080", "There are 10,080 ways."),
    (r"90^\circ", "The angle is 90°."),
    ("-5", "It falls to \N{MINUS SIGN}5."),
    ("-5", "The balance is -$5"),
    ("19", "\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT NINE}"),
    ("1.5", "She needs 1½ cups"),
    ("-3.4", r"\boxed{-3\frac{2}{5}}"),
    (r"\frac12", "It is .5"),
    (r"\frac{1}{3}", r"\boxed{0.333333}"),
    (r"\dfrac{3}{4}", r"So we get $\frac{3}{4}$ of it"),
    ("0.5", r"$\boxed{1/2}$ or $\boxed{0.5}$"),
    ("4.5e33", r"\boxed{4.5 \times 10^{33}}"),
    ("3e-8", "It is 3 \N{MULTIPLICATION SIGN} 10⁻⁸"),
    (r"12.5\%", r"\boxed{12.5}"),
    ("0.65", "That is 65%."),
    ("Yes", r"\boxed{\text{yes}}"),
    ("No", "The answer is no, as the series diverges."),
    (r"\text{(C)}", r"\boxed{C}"),
]
PLAIN_WRONG = [
    ("19", ""),
    ("19", "She has some"),
    ("19", "She has 190 apples."),
    ("19", "It is -19"),
    ("19", "0.19"),
    ("19", "19 is close, so 20"),
    ("7", "12 + 7"),
    ("7", "12 + 7 ="),
    ("19", r"\boxed{12 + 7}"),
    ("19", "The answer is 12 + 7"),
    ("30", "at 10:30"),
    ("19", "It is 18 or 19."),
    ("19", "It is 18 apples, or maybe 19 apples."),
    ("19", "17, 18, 19"),
    ("19", "The answer is 19 or 20."),
    ("19", "The answer is either 19 apples or 20 apples."),
    ("19", "The answer is not 19."),
    ("19", "It isn't 19"),
    ("19", r"\boxed{18} or maybe \boxed{19}"),
    ("19", "\\boxed{18}\n\\boxed{19}"),
    ("19", r"\boxed{19} \boxed{18}"),
    ("19", r"\boxed{18, 19}"),
    ("19", r"\boxed{x = 18 or x = 19}"),
    ("19", "<answer>18</answer><answer>19</answer>"),
    ("19", r"\boxed{19}. Wait, that is wrong: \boxed{18}"),
    ("19", r"\boxed{19}. I made a mistake. Final answer: 18"),
    ("19", r"It is 19, so \boxed{18}"),
    ("19", r"So \boxed{19"),
    ("19", r"<think>It is \boxed{19}"),
    ("19", r"<think>\boxed{19}</think>"),
    ("19", r"<think>a</think> \boxed{19} <think>or is it"),
    ("19", r"\boxed{19m}"),
    ("19", r"\boxed{19/0}"),
    ("23", "The answer is 2 3"),
    ("1e-7", r"\boxed{2.0e-7}"),
    ("0", r"\boxed{0.0000001}"),
    (r"\frac{1}{3}", r"\boxed{0.33}"),
    (r"65\%", r"\boxed{0.65\%}"),
    ("12345678901234567890", r"\boxed{12345678901234567891}"),
    ("No", r"\boxed{on}"),
    ("Yes", "The answer is yes or no."),
    ("", r"\boxed{}"),
]
SYMBOLIC = [
    (r"2\sqrt{3}", r"The side is 2\sqrt{3} long", True),
    (r"2\sqrt{3}", "The answer is √12.", True),
    (r"2\sqrt{3}", r"\boxed{\sqrt{12} \text{ cm}}", True),
    (r"2\sqrt{3}", "The answer is sqrt(12)", True),
    (r"\frac{\pi}{2}", r"\boxed{π/2}", True),
    ("8", "The answer is 2³", True),
    ("23", "The answer is 2³", False),
    ("2", "That leaves x^2", False),
    ("3", r"That leaves 2\sqrt{3}", False),
    ("5", r"\boxed{5\pi}", False),
    ("2m", r"\boxed{2}", False),
    ("x^2-1", "The answer is $(x-1)(x+1)$, as shown.", True),
    ("1,-2", r"$x = \boxed{-2}$ and $x = \boxed{1}$", True),
    ("1,-2", r"\boxed{-2 \text{ or } 1}", True),
    ("1,-2", r"\boxed{1}", False),
    ("1,-2", r"\boxed{1}, \boxed{-2}, \boxed{3}", False),
    ("19", r"\boxed{19 \text{ or } 20}", False),
    ("19", r"\boxed{19 \text{ or 20}}", False),
    ("19", r"\boxed{x = 18 \text{ or } x = 19}", False),
    ("19", r"\boxed{\pm 19}", False),
    (r"\sqrt{2}", r"\boxed{\sqrt{3}} or \boxed{\sqrt{2}}", False),
    (r"\sqrt{2}", r"\boxed{1.414214}", True),
    ("(1, 2)", "The answer is (2, 1).", False),
    (r"\frac{1}{3^{70}}", r"\boxed{3^{-70}}", True),
    (r"\frac{x}{3^{70}}", r"\boxed{\frac{x}{3^{71}}}", False),
    (r"(1, 2, \frac{1}{3^{70}})", r"\boxed{(1, 2, \frac{1}{3^{71}})}", False),
    ("0", r"\boxed{2^{-100}}", False),
    ("5x-2y+9=0", r"\boxed{2y = 5x + 9}", True),
    ("5x-2y+9=0", r"\boxed{0}", False),
    (r"x \geq 4", r"\boxed{(4, \infty)}", False),
    (r"[4, \infty)", r"\boxed{x ≥ 4}", True),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", True),
]


@pytest.fixture(scope="module")
def scorer():
    with Scorer(["math"], RewardSettings(worker_seconds=2)) as scorer:
        yield scorer


def score(scorer, gold, text, **problem):
    return scorer.score([Response(Problem("", gold, **problem), text)])[0]


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["kind"])
def test_reported_faults_from_a_thread(scorer, case):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(score, scorer, case["answer"], case["response"]).result()
    assert result.reward == case["correct"]
    assert result.failure is None or case["kind"].startswith("hang")


@pytest.mark.parametrize(("gold", "text"), PLAIN_RIGHT)
def test_right_without_a_worker(gold, text):
    assert judge(gold, final_answers(Response(Problem(""), text).answering)) is True


@pytest.mark.parametrize(("gold", "text"), PLAIN_WRONG)
def test_wrong_without_a_worker(gold, text):
    assert judge(gold, final_answers(Response(Problem(""), text).answering)) is False


@pytest.mark.parametrize(("gold", "text", "correct"), SYMBOLIC)
def test_symbolic(scorer, gold, text, correct):
    result = score(scorer, gold, text)
    assert (result.correct, result.failure) == (correct, None)


@pytest.mark.parametrize(
    ("gold", "plain"),
    [
        ("7 (kites)", "7"),
        ("7(kites)", "7"),
        ("7 [kites]", "7"),
        ("2.5 (litres)", "2.5"),
        ("1,250 (square feet)", "1250"),
        ("3/4 (cup)", r"\frac{3}{4}"),
        ("1 1/2 (hours)", "1.5"),
        ("7 (m)", "7"),
        ("7 (cm)", "7"),
        ("7 (cm²)", "7"),
        ("7 (m^2)", "7"),
        ("7 (km/h)", "7"),
        ("7 (T-shirts)", "7"),
        ("7 (times)", "7"),
        ("7 ($)", "7"),
        ("30 (%)", "30"),
        ("-4 (°C)", "-4"),
        ("7 (个)", "7"),
        (r"7 \text{ (kites)}", "7"),
        (r"\boxed{7 (kites)}", "7"),
        (r"2\sqrt{3} (cm)", r"\sqrt{12}"),
        ("2 (cats); 3 (dogs)", "2, 3"),
        ("3:30 (p.m.)", "3:30"),
    ],
)
def test_a_unit_in_brackets_may_be_left_out(scorer, gold, plain):
    assert score(scorer, gold, rf"\boxed{{{plain}}}").correct
    assert score(scorer, gold, rf"\boxed{{{gold}}}").correct
    assert not score(scorer, gold, r"\boxed{8}").correct


@pytest.mark.parametrize("gold", ["2(x)", "2 (x)", "2(ab)", "2 (x + 1)", "2 (sin x)", "2 (pi)", "2 (x-y)"])
def test_algebra_in_brackets_is_no_unit(scorer, gold):
    assert not score(scorer, gold, r"\boxed{2}").correct


def test_a_response_cut_anywhere_needs_no_worker():
    text = "Wow! Tom has $12, and 3 * 4 = 12. So 12 + 7 = 19. The answer is: he has 19 (nineteen)! Answer: 19!"
    for end in range(len(text) + 1):
        assert judge("43.0", final_answers(text[:end])) is False


def test_the_fast_path_agrees_with_math_verify():
    from math_verify import parse, verify

    rng = random.Random(0)
    forms = [
        lambda n, d: f"{n}",
        lambda n, d: f"{n}.0",
        lambda n, d: f"{n * 1000:,}",
        lambda n, d: f"{n * 1000}",
        lambda n, d: f"{n / d:.6f}",
        lambda n, d: f"{n / d:.2f}",
        lambda n, d: f"{n}/{d}",
        lambda n, d: rf"\frac{{{n * 2}}}{{{d * 2}}}",
        lambda n, d: rf"{n} \text{{ cm}}",
    ]
    verdicts = []
    for _ in range(600):
        n, d = rng.randint(-30, 30), rng.randint(1, 8)
        gold, answer = rng.choice(forms)(n, d), rng.choice(forms)(n + rng.choice([0, 0, 0, 1]), d)
        verdicts.append(judge(gold, [answer]))
        assert verdicts[-1] is verify(parse(f"${gold}$"), parse(rf"\boxed{{{answer}}}")), (gold, answer)
    assert 100 < sum(verdicts) < 500


def test_any_text_gets_a_verdict():
    rng = random.Random(0)
    pieces = [*"019.,-/ $%{}()=\n^½²٣e\ud800", r"\boxed{", r"\frac", r"\text{", "answer is ", "or", "#### "]
    for _ in range(5000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        assert judge("77", final_answers(text)) is not True


@pytest.mark.parametrize("piece", ["9", "9 ", " ", "$", r"\(", r"\boxed{", "<answer>", "answer is ", "a ", "1,"])
def test_degenerate_repetition_is_wrong(scorer, piece):
    assert not score(scorer, "77", "1" + piece * 50_000 + "2").correct


def test_a_response_is_never_executed(scorer, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for text in (rf"\boxed{{{code}}}", f"The answer is {code}", rf"\boxed{{\text{{{code}}}}}"):
        assert not score(scorer, "x + 1", text).correct
    assert not list(tmp_path.iterdir())


def test_alternatives_are_right_too(scorer):
    assert score(scorer, "1", "2", alternatives=("2",)).correct


def test_equal_values_are_one_vote(scorer):
    texts = [r"\boxed{0.50}", "It is 1/2", r"\boxed{\dfrac12}", "It is 2", "Who can say?"]
    assert [score(scorer, "3", text).extracted for text in texts] == ["1/2", "1/2", "1/2", "2", None]


def test_unreadable_golds(scorer):
    bad = ["", "no such triangle exists", r"\frac{1}{", "7 (packs of 12)"]
    problems = [Problem("", gold) for gold in ["19", "Yes", r"\sqrt{2}", *bad]]
    assert [problem.answer for problem in scorer.unreadable(problems)] == bad
