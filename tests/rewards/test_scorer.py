"""Combining rewards, and users' functions in TRL's and verl's style."""

import asyncio
import functools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scoring import CHAT, SUM, make, responses, rewards

from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.rewards.scorer import Response, RewardError, TrainerState


def test_weights_change_the_reward_but_not_correctness():
    scorer = make("format", "math", weights=(0.25, 0.5), correct_by="math")
    scores = scorer.score(responses(r"\boxed{19}", r"\boxed{18}", "19"))
    assert [(score.reward, score.correct) for score in scores] == [(0.75, True), (0.25, False), (0.5, True)]
    assert scores[1].parts == {"format": 1, "math": 0}


def test_none_skips_a_function_and_none_from_all_is_no_reward():
    scorer = make(lambda completions: [None, None, 0.5], lambda completions: [None, 2, 1], threshold=0.5)
    scores = scorer.score(responses("a", "b", "c"))
    assert [(score.reward, score.correct) for score in scores] == [(None, False), (2, True), (1.5, True)]
    metrics = scorer.take_metrics()
    assert (metrics["rewards/lambda/mean"], metrics["rewards/lambda_2/mean"]) == (0.5, 1.5)
    assert scorer.take_metrics() == {}


@pytest.mark.parametrize(("rule", "expected"), [("score", (1, True)), ("zero", (0, False)), ("drop", (None, False))])
def test_truncated(rule, expected):
    cut, whole = make("math", truncated=rule).score([Response(SUM, r"\boxed{19}", truncated=True), Response(SUM, "19")])
    assert (cut.reward, cut.correct) == expected
    assert (whole.reward, whole.correct) == (1, True)


def test_length_penalties():
    batch = [Response(SUM, "19", [0] * length) for length in (10, 80, 90, 100)]
    scores = make("math", overlong=0.2, max_tokens=100).score(batch)
    assert [(score.reward, score.correct) for score in scores] == [
        (1, True),
        (1, True),
        (0.5, True),
        (0, True),
    ]
    assert rewards(make("length", max_tokens=100), batch) == [-0.1, -0.8, -0.9, -1]


@pytest.mark.parametrize(
    ("specs", "settings", "message"),
    [
        ([], {}, "no reward"),
        (["maths"], {}, "Did you mean 'math'"),
        (["math"], {"weights": (1, 2)}, "one for each reward"),
        (["math"], {"correct_by": "f1"}, "the rewards are: math"),
        (["length"], {}, "length limit"),
        (["math"], {"overlong": 0.2}, "length limit"),
        (["absent.py"], {}, "no file"),
    ],
)
def test_refused_settings(specs, settings, message):
    with pytest.raises(RollwiseError, match=message):
        make(*specs, **settings)


def test_check_names_what_is_missing():
    problems = [Problem("?", columns={"tests": []}, where="a.csv, line 2")]
    for name in ("math", "choice", "exact", "f1"):
        with pytest.raises(RollwiseError, match=rf"'{name}' needs a gold.*a\.csv, line 2"):
            make(name).check(problems)
    with pytest.raises(RollwiseError, match=r"argument 'test'.*Did you mean 'tests'"):
        make(lambda completions, test, **kwargs: []).check(problems)
    make(lambda completions, tests, scale=1: [], "format").check(problems)


def test_what_a_trl_function_is_given():
    seen = {}

    def spy(log_metric, log_extra, **kwargs):
        seen.update(kwargs)
        log_metric("rounds", 3)
        log_extra("note", ["x", "y"])
        return np.array([1, 0])

    chat = Problem(CHAT, "19", {"answer": "So #### 19", "level": 2})
    scorer, state = make(functools.partial(spy)), TrainerState(3, 10, 0.5)
    scorer.score([Response(SUM, "a", (1, 2)), Response(chat, "b", (3,))], state)
    assert seen == {
        "prompts": ["12 + 7?", CHAT],
        "completions": ["a", [{"role": "assistant", "content": "b"}]],
        "completion_ids": [[1, 2], [3]],
        "trainer_state": state,
        "answer": ["19", "So #### 19"],
        "solution": ["19", "19"],
        "level": [None, 2],
    }
    assert scorer.take_metrics().items() >= {"rounds": 3, "rewards/spy/mean": 0.5}.items()
    assert (scorer.take_extras(), scorer.take_extras()) == ({"note": ["x", "y"]}, {})


def test_a_column_that_only_some_rows_have_is_none_in_the_others():
    scorer = make(lambda completions, bonus: bonus)
    scorer.check([SUM, Problem("?", columns={"bonus": 1})])
    assert rewards(scorer, responses("a")) == [None]


def test_trls_own_rewards_run_unchanged():
    trl = pytest.importorskip("trl.rewards")
    texts = [r"<think>Add.</think> \boxed{19}", r"\boxed{19}", r"<think>Hm.</think> \boxed{18}"]
    batch = responses(*texts, problem=Problem(CHAT, columns={"solution": "$19$"})) + responses(*texts)
    scorer = make("trl.rewards:accuracy_reward", trl.think_format_reward, weights=(1, 0.5))
    assert rewards(scorer, batch) == [1.5, 1, 0.5] * 2


def test_a_verl_file_runs_unchanged(tmp_path):
    (tmp_path / "math.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    hit = solution_str in ground_truth['target'] and data_source == 'nq'\n"
        "    return {'score': hit * extra_info['worth'], 'acc': hit, 'pred': solution_str}\n"
    )
    columns = {"data_source": "nq", "reward_model": {"ground_truth": {"target": ["Rome"]}}}
    problem = Problem(CHAT, columns=columns | {"extra_info": {"worth": 2}})
    scorer = make(str(tmp_path / "math.py"))
    assert rewards(scorer, responses("Rome", "Oslo", problem=problem)) == [2, 0]
    assert scorer.take_metrics()["rewards/compute_score/acc"] == 0.5


def test_async_functions_keep_their_loop_and_run_inside_another():
    loops = set()

    async def remote(completions):
        loops.add(asyncio.get_running_loop())
        return [1.0] * len(completions)

    async def notebook():
        with make(remote) as scorer:
            return [scorer.score(responses("a"))[0].reward for _ in range(2)]

    assert asyncio.run(notebook()) == [1, 1]
    assert len(loops) == 1


@pytest.mark.parametrize("style", ["plain", "async"])
def test_concurrency_is_reached_and_not_exceeded(style):
    active, peaks = [], []
    threads, tasks = threading.Barrier(3), asyncio.Barrier(3)

    def plain(solution_str):
        active.append(1)
        threads.wait(30)
        peaks.append(len(active))
        active.pop()
        return int(solution_str)

    async def awaited(solution_str):
        active.append(1)
        await tasks.wait()
        peaks.append(len(active))
        active.pop()
        return int(solution_str)

    scorer = make(plain if style == "plain" else awaited, concurrency=3, timeout=60)
    assert rewards(scorer, responses(*"012345678")) == list(range(9))
    assert max(peaks) == 3


def spins(solution_str):
    try:
        while solution_str == "hang":
            pass
    except Exception:
        return 0.5
    return 1


def sleeps(solution_str):
    time.sleep(3600 * (solution_str == "hang"))
    return 1


async def awaits(solution_str):
    await asyncio.sleep(3600 * (solution_str == "hang"))
    return 1


@pytest.mark.parametrize("function", [spins, sleeps, awaits])
@pytest.mark.parametrize("where", ["main", "thread"])
def test_a_time_out_costs_only_its_own_response(function, where):
    batch = responses("a", "hang", "b")
    with make(function, timeout=0.5, retries=0) as scorer, ThreadPoolExecutor(1) as thread:
        scores = scorer.score(batch) if where == "main" else thread.submit(scorer.score, batch).result()
    stand_in = 0 if function is spins and sys.platform == "linux" else None
    assert [(score.reward, score.failure) for score in scores] == [(1, None), (stand_in, "timeout"), (1, None)]


def test_an_async_function_that_blocks_times_out():
    release = threading.Event()

    async def blocks(completions):
        release.wait()

    with make(blocks, timeout=0.1, retries=0) as scorer:
        assert scorer.score(responses("a"))[0].failure == "timeout"
    assert rewards(make(awaits, timeout=60), responses("a")) == [1]
    release.set()


def test_a_function_may_set_alarms_under_a_time_out():
    from math_verify import parse, verify

    def compute_score(solution_str, ground_truth):
        return verify(parse(ground_truth), parse(solution_str))

    assert rewards(make(compute_score, timeout=60), responses("19", "18")) == [1, 0]


@pytest.mark.parametrize(("function", "settings"), [(sleeps, {}), (sleeps, {"concurrency": 2}), (awaits, {})])
def test_an_interrupt_passes_through(function, settings):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with make(function, timeout=3000, **settings) as scorer:
        with pytest.raises(KeyboardInterrupt):
            scorer.score(responses("hang", "hang"))
        assert scorer.score(responses("a"))[0].reward == 1


def parses(solution_str):
    return int(solution_str)


def test_errors_are_counted_until_they_persist(caplog):
    scorer = make(parses, patience=2, threshold=0)
    for batch in (["1", "x", "1"], ["x"], ["1"], ["x"]):
        scores = scorer.score(responses(*batch))
    assert (scores[0].reward, scores[0].correct, scores[0].failure) == (0, False, "error")
    assert scorer.take_metrics()["rewards/parses/errors"] == 3
    assert caplog.text.count("ValueError") == 1
    with pytest.raises(RewardError, match=r"(?s)2 batches in a row.*return int\(solution_str\).*ValueError"):
        scorer.score(responses("x"))


def test_a_function_that_never_worked_stops_at_once():
    with pytest.raises(RewardError, match=r"(?s)first batch.*test_scorer\.py.*ValueError"):
        make(parses).score(responses("x", "y"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1, float("inf")], "inf for the response 'b' to sums.jsonl, line 1"),
        (lambda completions: [1, "1"], "'1'"),
        (lambda completions: [1], "a list of length 1 for 2 completions"),
        (lambda completions: 1.0, "1.0, not a list"),
        (lambda solution_str: {"acc": 1}, "a dict without the key 'score'"),
        (lambda solution_str: {"score": float("-inf")}, "-inf"),
    ],
)
def test_a_malformed_result_stops_at_once(function, message):
    with pytest.raises(RewardError, match=rf"test_scorer\.py, line \d+\) returned {message}"):
        make(function).score(responses("a", "b"))


@pytest.mark.parametrize(("weight", "expected"), [(1, [3, -1, -1]), (-1, [-3, 1, -3])])
def test_breaking_the_checker_never_beats_a_wrong_answer(weight, expected):
    assert rewards(make(parses, weights=(weight,)), responses("3", "-1", "x")) == expected


def test_a_reward_that_fails_on_and_off_is_reported_each_time_and_then_stops(caplog):
    scorer = make(parses)
    with pytest.raises(RewardError, match="failed 6 of 9 batches"):
        for text in "1xx" * 3:
            scorer.score(responses(text))
    assert caplog.text.count("failed on 1 of 1 responses") == 5
