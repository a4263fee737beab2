"""Tools and environments that loop, hang or are down, through the real loop."""

import itertools
import json
import socket
import threading

import httpx
import looping
import pytest
from websockets.sync.server import serve

from rollwise import RollwiseError, evaluate
from rollwise.environments.settings import AgentSettings
from rollwise.evaluation.evaluator import UnjudgedError


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    """A random model then ends a turn within a few tokens."""
    monkeypatch.setattr(AgentSettings, "stops", list("abcdefghij"))


def run(model_folder, out, agent, reward=looping.starts_in_hex, **settings):
    return looping.train(model_folder(), out, reward, agent={"turns": 2} | agent, max_tokens=24, **settings)


def test_calls_that_loop_are_over_before_the_next_step(model_folder, tmp_path):
    count = itertools.count()
    ended = threading.Semaphore(0)

    def environment(problem, turns):
        if next(count) < 4:
            try:
                while True:
                    pass
            finally:
                ended.release()
        return "go on"

    def reward(completions, trainer_state):
        return [all(ended.acquire(timeout=30) for _ in range(4))] * len(completions)

    [row] = run(model_folder, tmp_path, {"environment": environment, "timeout": 0.5}, reward, steps=1).metrics
    assert row["calls/tool_failed"] >= 4 and row["reward"] == 1


def test_calls_behind_a_slow_one_earn_what_the_model_was_told(model_folder, tmp_path):
    """The first call of each instance is in native code until the second has been reported."""
    released = threading.Event()

    class Game:
        def reset(self):
            self.moves = []
            self.count = itertools.count()

        def step(self, turn):
            if next(self.count) == 0:
                released.wait()
            self.moves.append(turn)
            return "moved"

    def moves(environments):
        released.set()
        played.extend(environments)
        return [0] * len(environments)

    played = []
    try:
        [row] = run(model_folder, tmp_path, {"dialogue": Game, "timeout": 0.5}, moves, steps=1).metrics
    finally:
        released.set()
    for thread in threading.enumerate():
        if thread.name == "rollwise-worker":
            thread.join(0.1)
    assert row["calls/tool_failed"] == row["calls/tool"] > 16 and not any(game.moves for game in played)


@pytest.mark.parametrize("kind", ["environment", "dialogue"])
def test_a_dead_server_stops_the_run_with_a_checkpoint(model_folder, tmp_path, kind):
    down = {1, 2, 4, 5, 6}  # the first outage passes
    scored = []

    def ask(*_):
        return client.get(url).text if len(scored) in down else "go on"

    def reward(completions):
        scored.append(completions)
        return [1] * len(completions)

    agent = {kind: ask if kind == "environment" else type("Game", (), {"reset": lambda self: None, "step": ask})}
    with socket.socket() as dead, httpx.Client(trust_env=False) as client:
        dead.bind(("127.0.0.1", 0))  # and it does not listen
        url = f"http://127.0.0.1:{dead.getsockname()[1]}"
        with pytest.raises(RollwiseError, match=rf"agent.{kind} has given no result .* over 3 steps \(ConnectError"):
            run(model_folder, tmp_path, agent, reward, steps=8)
    assert [path.name for path in (tmp_path / "checkpoints").glob("step-*")] == ["step-000006"]
    down.clear()
    rows = run(model_folder, tmp_path, agent, reward, steps=8, resume=True).metrics
    assert [row["completions/left_out_ratio"] > 0 for row in rows] == [step in (1, 2, 4, 5) for step in range(8)]


def test_a_result_that_cannot_be_shown_is_a_failed_call(model_folder, tmp_path):
    [row] = run(model_folder, tmp_path, {"environment": lambda problem, turns: 10**5000}, steps=1).metrics
    assert row["calls/tool_failed"] == row["calls/tool"] > 0


@pytest.mark.parametrize("fault", ["hangs up", "stays silent"])
def test_an_openenv_session_that_is_lost_is_left_out_and_its_key_not_shown(model_folder, tmp_path, caplog, fault):
    steps = itertools.count()

    def schema(connection, request):
        assert request.path.endswith("?key=hunter22")
        if request.path.startswith("/schema"):
            return connection.respond(200, json.dumps({"action": {"properties": {"text": {"type": "string"}}}}))
        return None

    def session(connection):
        for kind in (json.loads(message)["type"] for message in connection):
            if kind == "close":
                return
            if kind == "reset" or next(steps):
                connection.send(json.dumps({"type": "observation", "data": {"observation": {"a": "b"}, "reward": 1}}))
            elif fault == "hangs up":
                connection.close(reason="bad key hunter22")

    with serve(session, "127.0.0.1", 0, process_request=schema) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        agent = {"openenv": f"http://127.0.0.1:{server.socket.getsockname()[1]}/?key=hunter22", "timeout": 1}
        [row] = run(model_folder, tmp_path, agent, None, steps=1, prompts=2, log={"samples": 8}).metrics
    assert row["completions/left_out_ratio"] == 1 / 8 and row["reward"] >= 1
    assert "agent.openenv failed" in caplog.text and "hunter22" not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()]


def test_an_environment_that_only_raises_stops_the_run(model_folder, tmp_path):
    agent = {"environment": lambda problem, turns: json.loads("Service Unavailable")}
    with pytest.raises(RollwiseError, match=r"has given no result .* over 3 steps \(JSONDecodeError"):
        run(model_folder, tmp_path, agent, steps=8)


def test_an_evaluation_whose_environment_never_answers_has_no_result(model_folder):
    def environment(problem, turns):
        raise TimeoutError

    agent = {"environment": environment, "turns": 2}
    with pytest.raises(UnjudgedError, match=r"agent\.environment gave no result in any"):
        evaluate(model_folder(), looping.ROWS, looping.never, max_tokens=24, temperature=1, samples=2, agent=agent)
