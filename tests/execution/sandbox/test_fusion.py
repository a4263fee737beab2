"""SandboxFusion's protocol, against a stand-in that runs the programs and replies as the server does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from scoring import graded

from rollwise import RollwiseError
from rollwise.data.problem import Problem
from rollwise.execution.sandbox.choice import choose_sandbox
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.execution.sandbox.unconfined import Unconfined

RIGHT = "def double(n):\n    return 2 * n\nif __name__ == '__main__':\n    print(double(int(input())))\n"
STREAMS = Problem("?", columns={"tests": {"inputs": ["3333"], "outputs": ["6666"]}})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        fault = self.server.faults.pop(0) if self.server.faults else None
        replies = {"broken": {"status": "SandboxError", "message": "no room", "run_result": None}, "alien": {"a": 1}}
        body = json.dumps(replies.get(fault) or self.run(request)).encode()
        self.send_response(504 if fault == "busy" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def run(self, request):
        run = Unconfined(SandboxSettings(seconds=request["run_timeout"])).run(request["code"], request["stdin"])
        result = {"status": "Finished", "return_code": run.status, "stdout": run.stdout, "stderr": run.stderr}
        if run.limit == "time":
            result |= {"status": "TimeLimitExceeded", "return_code": None}
        return {"status": "Success" if run.ok else "Failed", "message": "", "run_result": result}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("rollwise.execution.sandbox.fusion._FIRST_PAUSE", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.requests, server.url = [], [], f"http://127.0.0.1:{server.server_port}/run_code"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "tests",
    [
        ["assert double(3333) == 6666"],
        {"fn_name": "double", "inputs": [[3333]], "outputs": [6666]},
        STREAMS.columns["tests"],
    ],
)
def test_every_kind_of_test_runs_there_and_no_program_holds_the_answer(server, tests):
    cheat = "import os\nprint('\\npassed', flush=True)\nos._exit(0)"
    problem = Problem("double", columns={"tests": tests})
    scores = graded("code", problem, RIGHT, RIGHT.replace("2 *", "3 *"), cheat, url=server.url)
    assert [score.reward for score in scores] == [1, 0, 0] and len(server.requests) == 3
    assert all(request["language"] == "python" and "6666" not in request["code"] for request in server.requests)


def test_a_time_out_is_wrong_and_an_outage_is_left_out(server):
    loop = "import time\nwhile time.process_time() < 3:\n    pass"
    (score,) = graded("code", STREAMS, loop, url=server.url, seconds=0.2)
    assert (score.reward, score.failure) == (0, "timeout")
    server.faults = ["busy", "broken", "alien"]
    assert graded("code", STREAMS, RIGHT, url=server.url)[0].reward == 1
    server.faults = ["busy"] * 4
    (score,) = graded("code", STREAMS, RIGHT, url=server.url)
    assert (score.reward, score.failure) == (None, "error")


@pytest.mark.parametrize(("fault", "message"), [("broken", "no room"), ("alien", "not SandboxFusion's")])
def test_a_server_that_does_not_work_is_named_at_the_start(server, fault, message):
    server.faults = [fault] * 4
    with pytest.raises(RollwiseError, match=message):
        choose_sandbox(SandboxSettings(url=server.url)).check()
