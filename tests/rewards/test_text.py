"""The rewards on words. The cases are model-written and model-labelled."""

import pytest

from rollwise.rewards.scorer import Response, Scorer
from rollwise.rewards.settings import RewardSettings
from rollwise.tasks.problem import Problem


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
    ],
)
def test_choice(gold, text, expected):
    assert reward("choice", gold, text) == expected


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
