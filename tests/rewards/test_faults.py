"""A fault is not an answer: outages, NaN, `sys.exit()` and cut-off answers."""

import asyncio
import errno
import functools
import itertools
import json
import math
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.error
from collections import Counter

import httpx
import pytest
import requests
import tiny
from looping import ROWS, is_digit, never, starts_in_hex, steps, train, write_rows
from scoring import SUM, make, responses, rewards
from websockets.exceptions import ConnectionClosedError

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.data.problem import Problem
from rollwise.rewards.scorer import Response, RewardError


class RateLimitError(ValueError):
    status_code = 429


def named(name):
    return type(name, (Exception,), {})()


def refused(status, **headers):
    request = httpx.Request("POST", "http://127.0.0.1/judge")
    return httpx.HTTPStatusError("refused", request=request, response=httpx.Response(status, headers=headers))


def wrapped(cause):
    error = KeyError("verdict")
    error.__cause__ = cause
    return error


OUTAGES = [
    refused(429),
    refused(503),
    httpx.ReadTimeout("slow"),
    urllib.error.HTTPError("http://127.0.0.1/judge", 429, "Too Many Requests", {}, None),
    ConnectionResetError(),
    TimeoutError(),
    RateLimitError(),
    urllib.error.URLError(ConnectionRefusedError()),
    OSError(errno.ENETUNREACH, "no route"),
    requests.ConnectionError(),
    ConnectionClosedError(None, None),
    ExceptionGroup("tasks", [httpx.ConnectError("down")]),
    socket.gaierror(),
    wrapped(TimeoutError()),
    wrapped(refused(429)),
]


def raising(error, times=math.inf):
    """A verl function that gives a text's number, and raises on `x`."""
    calls = Counter()

    def judge(solution_str):
        calls[solution_str] += 1
        if solution_str == "x" and calls["x"] <= times:
            raise error
        return 1 if solution_str == "x" else int(solution_str)

    return judge, calls


def samples(result):
    return [json.loads(line) for line in (result.folder / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("error", OUTAGES, ids=repr)
def test_an_outage_is_retried_and_then_left_out(error):
    judge, calls = raising(error, times=2)
    assert rewards(make(judge), responses("-1", "x", "0")) == [-1, 1, 0]
    assert calls == {"-1": 1, "x": 3, "0": 1}
    judge, calls = raising(error)
    score = make(judge, "format").score(responses("-1", "x", "0"))[1]
    assert (score.reward, score.failure, score.parts, calls["x"]) == (None, "error", {"judge": None, "format": 0}, 4)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("cannot read 'rate limit: status 503, request timed out'"),
        *map(named, ["Connect4Error", "RateLimitError", "MoveUnavailable", "TurnTimeout"]),
        BrokenPipeError(),
        httpx.UnsupportedProtocol("an address that the response wrote"),
        urllib.error.URLError("unknown url type"),
        subprocess.TimeoutExpired("a", 1),
        SystemExit(0),
        Exception("no answer found"),
        RuntimeError("the tests failed"),
        FileNotFoundError("out.txt"),
        sqlite3.OperationalError('near "selct": syntax error'),
        sqlite3.OperationalError("no such column: rate_limit"),
        refused(400),
    ],
    ids=repr,
)
def test_what_a_response_causes_scores_lowest_at_once(error):
    judge, calls = raising(error)
    assert rewards(make(judge), responses("-1", "x", "0")) == [-1, -1, 0]
    assert calls["x"] == 1


@pytest.mark.parametrize(("rule", "error", "expected"), [("drop", KeyError(), None), ("lowest", TimeoutError(), -1)])
def test_a_setting_overrules_the_guess(rule, error, expected):
    assert rewards(make(raising(error)[0], failed=rule), responses("-1", "x", "0")) == [-1, expected, 0]


def test_the_pause_is_as_long_as_the_server_asks(monkeypatch):
    pauses = []
    monkeypatch.setattr("rollwise.rewards.calls._FIRST_PAUSE", 1)
    monkeypatch.setattr("time.sleep", pauses.append)
    make(raising(refused(429, **{"retry-after": "3"}))[0]).score(responses("1", "1", "x"))
    assert pauses == [3, 3, 4]


def test_a_reward_without_weight_leaves_nothing_out():
    scorer = make("math", raising(TimeoutError())[0], weights=(1, 0))
    assert rewards(scorer, responses("19", "18", "x")) == [1, 0, 0]


def test_one_response_that_breaks_a_batch_does_not_make_the_others_wrong():
    scorer = make(lambda completions: [int(text) for text in completions])
    assert rewards(scorer, responses("1", "0")) == [1, 0]
    assert rewards(scorer, responses("1", "x", "-1")) == [1, -1, -1]
    batched = make(lambda solution_strs: [int(text) for text in solution_strs])
    assert rewards(batched, responses("1", "x")) == [1, 0]


def test_a_try_that_failed_logs_nothing():
    faults = [TimeoutError()]

    def judge(completions, log_extra):
        log_extra("note", completions)
        if faults:
            raise faults.pop()
        return [1] * len(completions)

    scorer = make(judge)
    assert rewards(scorer, responses("a")) == [1]
    assert scorer.take_extras() == {"note": ["a"]}


def test_nan_skips_and_is_counted():
    scorer = make(lambda completions: [math.nan, 1, math.nan], lambda solution_str: float(solution_str))
    assert rewards(scorer, responses("2", "2", "nan")) == [2, 3, None]
    assert scorer.take_metrics().items() >= {"rewards/lambda/nans": 2, "rewards/lambda_2/nans": 1}.items()


def test_a_cut_off_answer_never_beats_a_wrong_one():
    batch = [*responses("1", "-1"), Response(SUM, "1", truncated=True)]
    assert rewards(make(lambda solution_str: int(solution_str), truncated="zero"), batch) == [1, -1, -1]


def test_a_stand_in_score_does_not_depend_on_other_problems():
    other = Problem("another")
    batch = [Response(other, "-5"), *responses("-1", "x"), Response(SUM, "1", truncated=True)]
    batch += [Response(Problem("a third"), "1", truncated=True)]
    assert rewards(make(lambda solution_str: int(solution_str), truncated="zero"), batch) == [-5, -1, -1, -1, 0]


def test_a_stand_in_score_is_its_groups_lowest_over_all_rounds(model_folder, tmp_path):
    """`auto` scores a problem's first answer alone."""

    def cut_off_pays(completion_ids, answer):
        return [0 if len(ids) == 40 else -1 - int(gold) for ids, gold in zip(completion_ids, answer, strict=True)]

    settings = {"method": "auto", "steps": 1, "prompts": 12, "max_tokens": 40, "rewards.truncated": "zero"}
    rows = samples(train(model_folder(), tmp_path, cut_off_pays, log={"samples": 999}, **settings))
    groups = [[row for row in rows if row["problem"] == index] for index in range(len(ROWS))]
    mixed = [group for group in groups if any(row["reward"] for row in group)]
    assert any(group[0]["truncated"] for group in mixed)
    cut_off = [row for group in mixed for row in group if row["truncated"]]
    assert all(row["reward"] == -1 - int(ROWS[row["problem"]]["answer"]) for row in cut_off)


def flaky(error, value):
    """Fails on about a quarter of the tiny model's answers."""

    def judge(solution_str):
        if starts_in_hex([solution_str]) == [1]:
            raise error
        return value

    return judge


def test_an_outage_teaches_nothing_and_costs_no_accuracy(model_folder, tmp_path):
    settings = {"method": "eframe", "steps": 3, "rewards.failure_share": 1, "log.samples": 16}
    result = train(model_folder(), tmp_path, flaky(refused(429), 1), **settings)
    assert [(row["accuracy"], row["prompts/hard"], row["tokens/trained"]) for row in steps(result)] == [(1, 0, 0)] * 3
    assert any(row["completions/left_out_ratio"] for row in steps(result))
    assert {(row["failure"], row["reward"], row["parts"]["judge"]) for row in samples(result)} == {
        ("error", None, None),
        (None, 1, 1),
    }
    with pytest.raises(RollwiseError, match="leaves too few for an accuracy"):
        evaluate(model_folder(), ROWS, flaky(refused(429), 1), samples=2, max_tokens=4)


def test_a_step_in_which_the_judge_is_down_explores_nothing(model_folder, tmp_path):
    def judge(completions, trainer_state):
        if trainer_state.global_step == 1:
            raise ConnectionError
        return [1] * len(completions)

    rows = steps(train(model_folder(), tmp_path, judge, method="eframe", steps=3))
    assert [row["calls/verifier"] for row in rows] == [16, 32, 48]
    assert [row["accuracy"] for row in rows] == [1, None, 1]


@pytest.mark.parametrize("error", [ValueError(), refused(429)], ids=repr)
def test_failed_samples_stay_out_of_the_buffer(model_folder, tmp_path, error):
    result = train(model_folder(), tmp_path, flaky(error, 1), method="repo", steps=1, log={"samples": 16})
    assert 0 < steps(result)[0]["replay/records"] == sum(not row["failure"] for row in samples(result)) < 16


def test_a_graph_with_a_stand_in_score_is_not_stored(model_folder, tmp_path):
    settings = {"method": "graphpo", "graph.state": is_digit, "replay.enabled": True, "log.samples": 99}
    result = train(model_folder(), tmp_path, flaky(ValueError(), 1), steps=1, prompts=12, **settings)
    failed = {row["problem"] for row in samples(result) if row["failure"]}
    assert steps(result)[0]["replay/records"] == 12 - len(failed) < 12


@pytest.mark.parametrize(("error", "share"), [(ConnectionError(), 1), (ValueError(), 0)])
def test_an_episode_whose_server_is_down_is_left_out(model_folder, tmp_path, error, share):
    def environment(problem, turns):
        raise error

    result = train(model_folder(), tmp_path, steps=1, max_tokens=400, agent={"environment": environment, "turns": 2})
    [row] = steps(result)
    assert row["completions/left_out_ratio"] == share * row["agent/calls"]
    assert row["agent/calls"] > 0


def test_an_async_reward_that_blocks_costs_only_its_own_answer(model_folder, tmp_path):
    count = itertools.count()

    async def judge(solution_str):
        blocks = next(count) == 8
        while blocks:
            time.sleep(0.01)
        return 1

    [row] = steps(train(model_folder(), tmp_path, judge, steps=1, rewards={"timeout": 0.5, "retries": 0}))
    assert (row["rewards/judge/timeouts"], row["completions/left_out_ratio"]) == (1, 1 / 16)


def test_words_in_an_error_do_not_spare_an_answer_its_penalty(model_folder, tmp_path):
    judge = flaky(RuntimeError("no move is called 'rate limit'"), 1)
    [row] = steps(train(model_folder(), tmp_path, judge, steps=1))
    assert row["completions/left_out_ratio"] == 0 and row["reward"] == 1 - row["rewards/judge/errors"] / 16 < 1


def exits(completions):
    sys.exit()


async def exits_in_a_task(completions):
    async def part():
        sys.exit(0)

    await asyncio.gather(part())


@pytest.mark.parametrize("function", [exits, exits_in_a_task])
def test_an_exit_in_a_reward_is_an_error(model_folder, tmp_path, function):
    with pytest.raises(RewardError, match=r"called sys\.exit"):
        train(model_folder(), tmp_path, function)


@pytest.mark.parametrize(
    ("key", "method"), [("credit.rule", "grpo"), ("replay.strategy", "repo"), ("graph.state", "graphpo")]
)
def test_an_exit_in_any_function_of_the_users_is_an_error(model_folder, tmp_path, key, method):
    with pytest.raises(RollwiseError, match=rf"{key} .* called sys\.exit"):
        train(model_folder(), tmp_path, method=method, steps=5, **{key: lambda *_: sys.exit()})


def test_an_exit_on_import_is_an_error(tmp_path, capsys):
    (tmp_path / "own.py").write_text("raise SystemExit(0)")
    rows = write_rows(tmp_path / "a.jsonl", [{"response": "1"}])
    assert main(["grade", rows, "--reward", str(tmp_path / "own.py")]) == 2
    assert "called sys.exit(0)" in capsys.readouterr().err


def test_reasoning_that_the_template_opened_earns_nothing(model_folder, tmp_path, caplog, capsys):
    data = [{"prompt": f"{n}?", "answer": str(n)} for n in range(10)]
    shape = {"steps": 1, "prompts": 10, "samples": 32, "max_tokens": 2, "log.samples": 320}
    plain = train(model_folder(), tmp_path / "plain", "math", data, **shape)
    assert steps(plain)[0]["accuracy"] > 0
    chat = {"template": tiny.TEMPLATE.replace("<bot>", "<bot><think>\n")}
    opened = train(model_folder(), tmp_path / "opened", "math", data, chat=chat, **shape)
    assert steps(opened)[0]["reward"] == 0
    assert "no answer has closed it" in caplog.text
    for _ in ("sampled", "saved"):
        scores = evaluate(model_folder(), data, chat=chat, samples=32, max_tokens=2, out=tmp_path / "responses")
        assert scores["accuracy"] == 0
    for path in (opened.folder / "samples.jsonl", scores["responses"]):
        main(["grade", str(path)])
        assert "0 of 320 responses" in capsys.readouterr().out


def test_samples_say_which_problem_they_answer_and_whether_they_were_cut(model_folder, tmp_path):
    result = train(model_folder(), tmp_path, steps=1, max_tokens=30, log={"samples": 16})
    rows = samples(result)
    assert all(ROWS[row["problem"]]["prompt"] == row["prompt"] for row in rows)
    assert 0 < sum(row["truncated"] for row in rows) == 16 * steps(result)[0]["completions/clipped_ratio"] < 16


def test_a_run_without_an_update_does_not_call_its_model_trained(model_folder, tmp_path, capsys):
    train(model_folder(), tmp_path, never, steps=1, **{"log.quiet": False})
    assert "The unchanged model is in" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("in_memory", "reward", "advice"),
    [
        (True, exits, "its data came from Python"),
        (False, functools.partial(exits), "its reward came from Python"),
        (False, lambda completions: sys.exit(), "its reward came from Python"),
        (False, exits, "my run/config.yaml' --resume"),
    ],
)
def test_the_way_to_resume_fits_the_way_the_run_began(model_folder, tmp_path, caplog, in_memory, reward, advice):
    data = ROWS if in_memory else write_rows(tmp_path / "rows.jsonl")
    with pytest.raises(RewardError):
        train(model_folder(), tmp_path / "my run", reward, data)
    assert advice in caplog.messages[-1]


def test_the_controls_do_not_load_a_partial_without_its_arguments(model_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl")
    train(model_folder(), tmp_path / "run", functools.partial(never, scale=2), data, steps=1, eval={"holdout": 2})
    assert main(["controls", str(tmp_path / "run")]) == 2
    assert "got its reward from Python" in capsys.readouterr().err


def spins(solution_str):
    while solution_str == "endless":
        pass
    return 1


async def spins_async(solution_str):
    return spins(solution_str)


def spins_in_a_batch(completions):
    return list(map(spins, completions))


def spins_in_a_child(solution_str):
    return solution_str != "endless" or subprocess.call([sys.executable, "-Sc", "while True: pass"])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread's processor time cannot be read")
@pytest.mark.parametrize("function", [spins, spins_async, spins_in_a_batch, spins_in_a_child])
def test_an_answer_that_makes_its_reward_loop_scores_lowest(function):
    with make(function, timeout=0.5) as scorer:
        scores = scorer.score(responses("fine", "endless", "fine"))
    assert [(score.reward, score.failure) for score in scores] == [(1, None), (0, "timeout"), (1, None)]
