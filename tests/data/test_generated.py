import importlib
from typing import get_args

import pytest

from rollwise.data.generated import TASKS, FunctionName, checksums, countdown, generate, maze, routes, stories
from rollwise.data.generated.wordings import WORDINGS
from rollwise.data.load import split_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError
from rollwise.rewards.builtin import NAMES
from rollwise.rewards.verifiers.calculator import calculator
from rollwise.rollout.curriculum import Order

PUZZLE = Problem("", columns={"numbers": [2, 3, 3, 8], "target": 24})
ROUTE = Problem("", columns={"start": 3, "target": 7})


@pytest.mark.parametrize("name", TASKS)
def test_the_table_lists_what_a_task_brings(name):
    module = importlib.import_module(f"rollwise.data.generated.{name}")
    assert TASKS[name] == tuple(function for function in get_args(FunctionName) if hasattr(module, function))
    assert NAMES.count(name) == ("reward" in TASKS[name])


@pytest.mark.parametrize(("name", "task"), [("countdown", countdown), ("routes", routes), ("checksums", checksums)])
def test_generated_problems_are_distinct_seeded_and_solvable(name, task):
    problems = generate(f"{name},count=150")
    assert len({problem.prompt for problem in problems}) == 150
    assert problems == generate(f"{name},count=150") != generate(f"{name},count=150,seed=1")
    assert all(task.reward(problem, problem.columns["example"]) for problem in problems)


def test_a_checksum_is_the_last_digit_of_the_sum_and_wrong_steps_may_reach_it():
    problem = checksums.of_row("5293")
    assert (problem.answer, problem.columns["example"]) == ("9", "5+2=7,7+9=6,6+3=9")
    assert [checksums.reward(problem, text) for text in ("5+2=8,8+1=9\n", "5+2=9,9+9=8", "9")] == [1, 0, 0]


def test_word_problems_have_the_answer_that_their_numbers_give():
    for problem in generate("words,count=300"):
        a, b = (int(word.strip(".")) for word in problem.prompt.split() if word.strip(".").isdigit())
        assert int(problem.answer) in (a + b, a - b, a * b, a / b)


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("", (2, 3, 3, 8)),
        ("3 x 8 = 24\n", (2, 3, 24)),
        ("3*8=24\n3-2=1\n24*1=24", (24,)),
        ("3*8=25", None),
        ("8*8=64", None),
        ("8/3=2", None),
        ("3*8=24\nso", None),
    ],
)
def test_countdowns_state_is_the_numbers_left(text, state):
    assert countdown.state(PUZZLE, text) == state
    assert countdown.reward(PUZZLE, text) == (state == (24,))


@pytest.mark.parametrize(
    ("text", "state"),
    [("3*2=6\n6+1=7", 7), ("3+1=4\n4*2=8\n8-1=7", 7), ("3*2=6", 6), ("3+4=7", None), ("6+1=7", None)],
)
def test_a_routes_state_is_the_number_reached(text, state):
    assert routes.state(ROUTE, text) == state


@pytest.mark.parametrize("spec", ["word", "words,count=0", "words,size=3", "routes,largest=1"])
def test_a_bad_name_or_option_is_refused(spec):
    with pytest.raises(RollwiseError, match="generated"):
        generate(spec)


def test_every_epoch_is_a_new_permutation():
    order = Order(10, seed=0)
    first, second = ([order[epoch * 10 + i] for i in range(10)] for epoch in (0, 1))
    assert sorted(first) == [(i, 1) for i in range(10)] and sorted(second) == [(i, 2) for i in range(10)]
    assert [i for i, _ in first] != [i for i, _ in second]


def test_revisits_come_within_the_block_and_cover_all_problems():
    order, last = Order(23, seed=0, block=5, visits=3), {}
    for drawn in range(order.sweep):
        index, visit = order[drawn]
        at, earlier = last.get(index, (drawn, 0))
        assert visit == earlier + 1 and drawn - at <= 5
        last[index] = drawn, visit
    assert {index: visit for index, (_, visit) in last.items()} == dict.fromkeys(range(23), 3)


def test_the_splits_of_the_stories_share_no_wording_and_each_example_is_right():
    splits = {split: generate("stories,count=600", DataSettings(split=split)) for split in set(stories.SPLITS)}
    questions = [{wording for _, wording in stories.wordings(split)} for split in splits]
    assert sum(map(len, questions)) == len(set.union(*questions)) == 133
    for split, problems in splits.items():
        assert all(calculator(problem, problem.columns["example"]) for problem in problems)
        assert {expression for expression, _ in stories.wordings(split)} == set(WORDINGS)
    assert generate("stories,count=600", default_split="test") == splits["test"] != splits["train"]
    with pytest.raises(RollwiseError, match="no split 'dev'"):
        generate("stories", DataSettings(split="dev"))


def test_a_split_by_wording_keeps_problems_that_differ_only_in_numbers_together():
    problems = [Problem(f"{name} has {n} pens and 1.{n} dollars.", "0") for name in "ABCDEFGH" for n in range(5)]
    for by_wording in (False, True):
        kept, held = split_problems(problems, 10, 0, by_wording)
        shared = {problem.prompt[0] for problem in kept} & {problem.prompt[0] for problem in held}
        assert len(held) == 10 and len(kept) == 30 and bool(shared) != by_wording


@pytest.mark.parametrize("option", ["", ",width=8"])
def test_sums_are_written_last_digit_first(option):
    problems = generate(f"sums,count=300{option}")
    for problem in problems:
        assert sum(int(operand[::-1]) for operand in problem.prompt.split("+")) == int(problem.answer[::-1])
    assert {len(problem.prompt) for problem in problems} == ({17} if option else set(range(3, 18, 2)))


def test_sorting_keeps_every_letter():
    problems = generate("sorting,count=300,longest=5")
    assert all(list(problem.answer) == sorted(problem.prompt) for problem in problems)
    assert {len(problem.prompt) for problem in problems} == {2, 3, 4, 5}


@pytest.mark.parametrize(
    ("text", "state"),
    [("", "c1"), ("d0\ne1", "e1"), ("c0\nd0\ne0\ne1\n", "e1"), ("d1\ne1", None), ("e1", None), ("d0 so", None)],
)
def test_a_king_steps_around_the_walls(text, state):
    assert maze.state(maze.between("c1", "e1"), text) == state
    assert maze.reward(maze.between("c1", "e1"), text) == (state == "e1")
