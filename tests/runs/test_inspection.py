import html
import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from looping import ROWS, nudge, starts_in_hex, train

from rollwise.cli import main
from rollwise.runs.inspection.answers import read_evaluation
from rollwise.runs.inspection.differences import agrees, differences
from rollwise.runs.inspection.mistakes import find_mistakes
from rollwise.storage.files import Journal

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.rglob("run.json"))
WORDS = ["harbour", "lantern", "meadow", "pebble", "thistle", "walnut", "orchard", "falcon", "copper", "juniper"]
HOSTILE = "\x1b]0;t\x07\x9b2J\u202e[b]<img src=x>"


def row(index, prompt, gold, response, correct, **more):
    stored = {"index": index, "sample": 0, "prompt": prompt, "answer": gold, "response": response, "correct": correct}
    return stored | {"reward": float(correct), "truncated": False, "token_ids": [], "columns": {}} | more


@pytest.fixture
def read(tmp_path):
    def answers(rows):
        (tmp_path / "responses").write_text("".join(json.dumps(each) + "\n" for each in rows))
        return list(read_evaluation(tmp_path / "responses").values())

    return answers


@pytest.fixture
def run(tmp_path):
    """A stored run with a reward of its own, and evaluations at steps 0 and 3."""
    return shutil.copytree(STORED / "format-2/auto", tmp_path / "stored")


def evaluated(run, step, rows):
    Journal(run / f"evaluations/step-{step:06d}.jsonl").replace(rows)


def inspect(folder, capsys, *flags):
    capsys.readouterr()
    assert main(["inspect", str(folder), *flags]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if flags else out


def date(rng):
    return f"{rng.randrange(1950, 2030)}-{rng.randrange(1, 6):02}-{rng.randrange(6, 13):02}"


def number(rng):
    return str(rng.randrange(200, 9000))


def series(rng):
    return str(sorted([*rng.sample(range(99), rng.randrange(3, 7)), 50, 50]))


def phrase(rng):
    return " ".join(rng.sample(WORDS, 3)).title()


def word(rng):
    return "".join(rng.sample("bcdfghklmnprst", rng.randrange(4, 8)))


def swapped(gold):
    year, month, day = gold.split("-")
    return f"{year}-{day}-{month}"


@pytest.mark.parametrize(
    ("draw", "err", "description"),
    [
        (date, swapped, "swaps part 2 and the last part"),
        (date, lambda gold: f"<think>{gold}?</think>It is {swapped(gold)}.", "swaps part 2 and the last part"),
        (date, lambda gold: f"{int(gold[:4]) + 100}{gold[4:]}", "has part 1 too high by 100"),
        (date, lambda gold: f"{gold[:8]}{gold[5:7]}", "repeats part 2 as the last part"),
        (date, lambda gold: f"2099-{gold[5:8]}{int(gold[8:]) + int(gold[3]) % 2:02}", 'has "2099" as part 1'),
        (date, lambda gold: gold.replace("-0", "-"), "differs in leading zeros"),
        (date, lambda gold: gold.replace("-", "/"), 'has the form "9999/99/99"'),
        (date, lambda gold: f"Sure! It is {gold}.", "has the gold, with more around it"),
        (number, lambda gold: f"So 3 + 4 gives \\boxed{{{int(gold) - 10}}}", "is too low by 10"),
        (number, lambda gold: f"The answer is -{gold}.", "has the wrong sign"),
        (number, lambda gold: f"{int(gold) / 100}", "is the gold divided by 100"),
        (number, lambda gold: "I do not know", 'is "I do not know"'),
        (series, lambda gold: str(sorted(set(json.loads(gold)))), 'leaves out "50"'),
        (series, lambda gold: str(json.loads(gold)[::-1]), "is the gold backwards"),
        (phrase, str.lower, "differs only in upper and lower case"),
        (phrase, lambda gold: f"<answer>{gold.rpartition(' ')[0]}</answer>", "stops before the gold's end"),
        (word, lambda gold: f"{gold}s", 'adds "s"'),
        (word, lambda gold: gold[1] + gold[0] + gold[2:], "swaps character 1 and character 2"),
    ],
)
def test_a_planted_mistake_comes_first_among_random_ones(draw, err, description, read):
    rng = random.Random(0)
    rows = []
    for index in range(60):
        gold = draw(rng)
        response = gold if index >= 18 else err(gold) if index >= 10 else draw(rng)
        rows.append(row(index, f"problem {word(rng)}", gold, response, response == gold))
    mistakes = find_mistakes(read(rows))
    assert description in (mistakes[0].description, *re.findall("them, it (.*).", " ".join(mistakes[0].remarks)))
    assert set(range(10, 18)) <= set(mistakes[0].places) and len(mistakes[0].places) <= 9
    assert sorted(place for each in mistakes for place in each.places) == list(range(18))


def test_a_wrong_operation_and_a_confused_label_are_found(read):
    pairs = [(17, 5), (40, 9), (23, 11), (31, 2)]
    sums = [row(i, f"Ann has {a} and loses {b}.", str(a - b), "", False) for i, (a, b) in enumerate(pairs)]
    sums = [each | {"response": f"{a}+{b}", "extracted": str(a + b)} for each, (a, b) in zip(sums, pairs, strict=True)]
    assert find_mistakes(read(sums))[0].description == "is the sum of two numbers in the prompt"
    golds = ["negative"] + ["neutral"] * 3
    (mistake,) = find_mistakes(read([row(i, "Rate it.", gold, "positive", False) for i, gold in enumerate(golds)]))
    assert mistake.description == 'is "positive"' and mistake.places == [1, 2, 3, 0]
    assert mistake.remarks == ['In 3 of them, it is "positive" where the gold is "neutral".']


def test_a_value_of_the_gold_that_goes_wrong_in_several_ways_is_named(read):
    rows = [row(day, "?", f"19{day}-05-01", f"19{day}-05-{day}", False) for day in (10, 15, 22)]
    assert find_mistakes(read(rows))[0].description == 'is wrong in the last part, where the gold has "01"'


def test_an_answer_without_a_word_or_a_number_is_no_part_of_the_gold(read):
    (answer,) = read([row(0, "Sort 2 1", "1 2", "--", False)])
    assert differences(answer)[:2] == ['is "--" where the gold is "1 2"', 'is "--"']


def test_what_right_answers_do_too_is_no_mistake(read):
    rows = [row(i, " ".join(WORDS), WORDS[i], WORDS[i if i > 2 else i + 1], i > 2, calls=0) for i in range(9)]
    assert [mistake.description for mistake in find_mistakes(read(rows))] == [None]
    with_calls = [each | {"calls": int(each["correct"])} for each in rows]
    assert find_mistakes(read(with_calls))[0].description == "comes without a tool call"


def dates(rng, wrong, column=True):
    """Every fifth prompt has slashes, and the answers to the `wrong` ones have day and month swapped."""
    rows = []
    for index in range(50):
        gold = date(rng)
        mark = "/."[bool(index % 5)]
        prompt = f"Rewrite {phrase(rng)}: {mark.join(gold.split('-'))}"
        columns = {"mark": mark, "batch": str(rng.randrange(4)), "id": str(index)} if column else {}
        response = swapped(gold) if index in wrong else gold
        rows.append(row(index, prompt, gold, response, index not in wrong, columns=columns))
    return rows


@pytest.mark.parametrize(
    ("column", "trait"), [(True, 'mark is "/"'), (False, 'the prompt has digits in the form "9999/99/99"')]
)
def test_what_the_problems_of_a_mistake_share_is_named(column, trait, read):
    (mistake,) = find_mistakes(read(dates(random.Random(0), range(0, 30, 5), column)))
    assert mistake.remarks == [f"In 6 of them, {trait}, against 4 of the other 44 problems."]


def test_mistakes_at_random_places_are_rarely_blamed_on_a_trait(read):
    rng = random.Random(0)
    found = [find_mistakes(read(dates(rng, rng.sample(range(50), rng.randrange(2, 12))))) for _ in range(60)]
    assert sum(bool(mistake.remarks) for (mistake,) in found) <= 3


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("1/2", "It is 0.5", True),
        ("7", "7, as 3 and 4 add up to it, and not to 8", True),
        ("Paris", "I think that it is paris.", True),
        ("()", "()", True),
        ("7", "17", False),
        ("7", "5 6 7 8 9", False),
        ("Paris", "Rome, Paris or Oslo", False),
    ],
)
def test_an_answer_agrees_with_its_gold_in_any_spelling_and_not_by_listing_it(gold, response, expected, read):
    (answer,) = read([row(0, "?", gold, response, True)])
    assert agrees(answer, gold) == expected


def test_the_terminal_and_the_page_open_with_the_commonest_mistake(run, capsys):
    before = dates(random.Random(0), range(1, 50))
    after = dates(random.Random(0), range(0, 20, 5))
    after[1] |= {"response": "1900-01-01", "correct": False, "reward": 0.25}
    after[2] |= {"response": "whatever"}
    after[3] |= {"correct": False, "reward": None, "failed": True}
    evaluated(run, 0, before)
    evaluated(run, 3, after)
    evaluated(run, 4, before)  # of a step that was undone
    found = inspect(run, capsys, "--json")
    sizes = {name: len(group["cases"]) for name, group in found["changes"].items()}
    assert sizes == {"broken": 1, "still_wrong": 4, "fixed": 44}
    (broken,) = found["changes"]["broken"]["cases"]
    assert (broken["before"], broken["response"]) == (before[0]["answer"], swapped(before[0]["answer"]))
    assert [column["name"] for column in found["columns"]] == ["mark", "batch"]
    assert found["columns"][0]["values"][0] == {"value": "/", "problems": 10, "before": 0.1, "after": 0.6}
    assert found["paid"]["as_right"]["cases"][0]["response"] == "whatever"
    assert [case["reward"] for case in found["paid"]["in_part"]["cases"]] == [0.25]

    top = [line.strip() for line in inspect(run, capsys).splitlines()[:4] if line]
    assert top == [
        "At step 3, 5 of 49 held-out problems are answered wrongly.",
        "4  The answer swaps part 2 and the last part.",
        'In 4 of them, mark is "/", against 6 of the other 45 problems.',
    ]
    assert main(["report", str(run)]) == 0
    page = re.sub("<[^>]*>", "", html.unescape((run / "report.html").read_text("utf-8")))
    assert all(" ".join(line.split()) in page for line in top)


def test_answers_that_are_alike_by_chance_are_not_called_a_common_mistake(run, capsys):
    rng = random.Random(0)
    evaluated(run, 3, [row(index, "?", number(rng), f"-{number(rng)[:2]}.5", False) for index in range(200)])
    assert inspect(run, capsys).splitlines()[0].endswith("No mistake is common among them.")


def test_of_several_samples_most_decide_and_all_count_for_a_column(run, capsys):
    verdicts = {0: [0, 1, 1], 1: [1, 0, 0], 2: [0, 0, 0], 3: [1, 1, 1]}
    rows = [
        row(index, "?", "1", str(right), bool(right), sample=sample, columns={"odd": index % 2})
        for index, own in verdicts.items()
        for sample, right in enumerate(own)
    ]
    evaluated(run, 3, rows)
    found = inspect(run, capsys, "--json")
    assert [case["response"] for case in found["mistakes"][0]["cases"]] == ["0", "0"]
    assert [each["after"] for each in found["columns"][0]["values"]] == pytest.approx([1 / 3, 2 / 3])


def test_users_text_stays_text(run, capsys):
    rows = [
        row(i, f"{HOSTILE}\r{i}", f"{HOSTILE}{i}", HOSTILE, i < 20, reward=0.5, columns={HOSTILE: f"{HOSTILE}{i < 20}"})
        for i in range(40)
    ]
    evaluated(run, 0, rows)
    evaluated(run, 3, rows)
    Journal(run / "attempts.jsonl").append([rows[0] | {"step": 1, "problem": "a", "answers": 1, "right": 0}])
    shown = inspect(run, capsys)
    assert shown.replace("\n", "").isprintable() and r"\x1b]0;t\x07\x9b2J\u202e[b]<img src=x>False" in shown
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text("utf-8")
    assert "<img" not in page and HOSTILE in html.unescape(page)


def test_an_unfinished_or_damaged_evaluation_gives_way_to_the_one_before(run, capsys, caplog):
    unscored = {key: value for key, value in row(0, "?", "1", "2", False).items() if key not in ("reward", "correct")}
    evaluated(run, 3, [unscored, row(1, [1], "1", "2", False), row(1, "?", "1", "2", False, reward="high")])
    found = inspect(run, capsys, "--json")
    assert found["summary"].startswith("At step 0, ") and found["changes"] == {}
    assert "both before and after" in found["missing"][0] and "damaged in line 2, and 1 more" in caplog.text
    assert main(["inspect", str(STORED / "format-1/study")]) == 2 and "one of the runs" in capsys.readouterr().err


@pytest.mark.parametrize("name", RUNS)
def test_every_stored_run_is_inspected_and_says_what_it_lacks(name, capsys):
    found = inspect(STORED / name, capsys, "--json")
    last = Journal(STORED / name / "metrics.jsonl").read()[-1]
    wrong = sum(len(group["cases"]) for group in found["mistakes"])
    assert wrong == round((1 - last["eval/accuracy"]) * last["eval/problems"])
    assert sum(len(group["cases"]) for group in found["changes"].values()) >= wrong
    shown = inspect(STORED / name, capsys)
    assert "stored no columns" in shown and ("Supervised" if name.endswith("sft") else "no attempts.jsonl") in shown


def test_an_agent_on_a_mixture_without_held_out_problems(model_folder, tmp_path, capsys):
    answers, solved = Counter(), set()

    def noted(prompts, completions, kind, **_):
        rewards = [float(each == "easy") for each in kind]
        answers.update(prompts)
        solved.update(prompt for prompt, reward in zip(prompts, rewards, strict=True) if reward)
        return rewards

    rows = [each | {"kind": "hard" if index % 3 else "easy"} for index, each in enumerate(ROWS)]
    mixture = {"first": {"data": rows[:4]}, "second": {"data": rows[4:8]}}
    settings = {"mixture": mixture, "agent.environment": nudge, "agent.turns": 2, "eval.holdout": None, "steps": 3}
    train(model_folder(), tmp_path, noted, None, **settings)
    samples = Journal(tmp_path / "samples.jsonl").read()
    assert len({(sample["step"], sample["prompt"]) for sample in samples}) == len(samples) == 3 * 4

    found = inspect(tmp_path, capsys, "--json")
    unsolved = {each["prompt"]: each["answers"] for each in found["training"]["unsolved"]}
    assert unsolved == {prompt: count for prompt, count in answers.items() if prompt not in solved}
    assert found["training"]["drawn"] == len(answers) and next(iter(unsolved.values())) == max(unsolved.values()) > 4
    assert found["source"] == "training" and "no held-out responses" in found["missing"][0]
    accuracies = {each["name"]: {v["value"]: v["after"] for v in each["values"]} for each in found["columns"]}
    assert accuracies["kind"] == {"hard": 0, "easy": 1} and accuracies["data set"].keys() == {"first", "second"}


def test_a_problem_that_was_solved_once_is_not_unsolved(run, capsys):
    failed = {"answers": 4, "right": 0, "prompt": "?", "answer": None, "response": ""}
    lines = [("a", 0), ("b", 1), ("c", 0), ("a", 2), ("b", 0), ("c", 0)]
    rows = [failed | {"step": step, "problem": name, "right": right} for step, (name, right) in enumerate(lines, 2)]
    Journal(run / "attempts.jsonl").append(rows)
    found = inspect(run, capsys, "--json")
    assert [(each["answers"], each["step"]) for each in found["training"]["unsolved"]] == [(8, 7)]
    assert found["training"]["drawn"] == 3 and "starts at step 2" in found["missing"][-1]


def test_held_out_responses_keep_their_columns(model_folder, tmp_path, capsys):
    rows = [each | {"extra_info": {"level": index % 2, "tests": [1]}} for index, each in enumerate(ROWS)]
    result = train(model_folder(), tmp_path, starts_in_hex, rows, steps=1, eval={"holdout": 8})
    found = inspect(tmp_path, capsys, "--json")
    levels = next(column["values"] for column in found["columns"] if column["name"] == "extra_info.level")
    assert sum(each["problems"] for each in levels) == 8 and found["missing"] == []
    assert sum(each["problems"] * each["after"] for each in levels) == 8 * result.metrics[-1]["eval/accuracy"]
