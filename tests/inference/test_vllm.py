"""Sampling on a server, and all that can go wrong with one."""

import itertools
import resource
import sys
import threading
import types
from collections import Counter
from contextlib import ExitStack

import looping
import programs
import psutil
import pytest
import seeing
import standin
import tiny
import torch

from rollwise import RollwiseError, evaluate
from rollwise.inference.startup import load_policy
from rollwise.inference.vllm.connections import within_file_limit
from rollwise.inference.vllm.nccl import _Checkpoint
from rollwise.inference.vllm.server import Server, Unavailable
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.learner.learner import Learner
from rollwise.models.settings import EngineSettings, LoraSettings

GAP = "sampling/sampling_logp_difference/mean"


@pytest.fixture
def serve(model_folder, monkeypatch):
    monkeypatch.setattr("rollwise.inference.vllm.server._PAUSE", 0.01)
    with ExitStack() as stack:

        def start(model=None):
            server = stack.enter_context(standin.StandIn(model or model_folder()))
            threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def train(model_folder, tmp_path):
    def run(*servers, **settings):
        usual = {"vllm.urls": [server.url for server in servers], "steps": 3, "prompts": 2, "max_tokens": 4}
        return looping.train(model_folder(), tmp_path / "run", data=looping.ROWS[:3], **usual | settings)

    return run


def assert_on_policy(result):
    gaps = [row[GAP] for row in result.metrics if GAP in row]
    assert len(gaps) > 1 and max(gaps) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "repo", "sampling.temperature": 0.7, "eval.data": looping.ROWS[3:5], "vllm.sleep": True},
        {"method": "eframe", "samples": 2, "rehearse.every": 1, "lora.rank": 2},
        {"method": "tree", "graph.schedule": [4, 2], "graph.edge_tokens": 1},
        {"agent.environment": looping.nudge, "agent.stop": "a", "max_tokens": 20},
        {"agent.program": programs.rewriting, "max_tokens": 8, "steps": 2},
    ],
)
def test_methods_train_on_the_latest_weights_with_each_tree_on_one_server(serve, train, settings):
    servers = serve(), serve()
    result = train(*servers, **settings)
    assert_on_policy(result)
    asked = [[body["prompt"][:5] for _, body in server.seen if "stop" in body] for server in servers]
    assert all(asked) and not list(result.folder.glob(".vllm-weights-*"))
    if settings.get("method") == "tree":
        for own in asked:  # a step's requests to one server are all of one tree
            assert len(list(itertools.groupby(own))) <= 3
    assert all(
        len(s.models) == 1 + ("lora.rank" in settings) and s.asleep == ("vllm.sleep" in settings) for s in servers
    )


@pytest.mark.parametrize("graph", [{}, {"method": "tree", "graph.schedule": [4, 2, 1, 1], "graph.edge_tokens": 1}])
def test_a_stop_string_ends_an_answer_from_a_server_even_across_edges(serve, train, graph):
    server, seen = serve(), []
    pairs = [first + second for first in tiny.VOCABULARY[6:22] for second in tiny.VOCABULARY[6:22]]

    def reward(completion_ids, completions, **_):
        seen.extend(map(tiny.tokenizer().decode, completion_ids))
        return looping.starts_in_hex(completions)

    train(server, reward=reward, steps=1, samples=8, max_tokens=12, **graph | {"sampling.stop": pairs})
    assert any(text[-2:] in pairs for text in seen) and not any(pair in text[:-1] for text in seen for pair in pairs)
    assert all(body["stop"] == pairs for _, body in server.seen if "stop" in body)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_restarted_server_gets_the_current_weights(serve, train, rank):
    server, count = serve(), itertools.count()

    def crash(route, body):
        if "stop" in body and next(count) == 20:
            server.restart()
            return "drop"
        return None

    server.fault = crash
    assert_on_policy(train(server, steps=5, lr=1e-2, **{"lora.rank": rank, "vllm.concurrency": 1}))
    assert next(count) > 40


def test_a_restart_that_no_request_notices_is_found_before_the_next_batch(serve, train):
    server = serve()

    def reward(completions, trainer_state, **_):
        if trainer_state.global_step != 1:
            return looping.starts_in_hex(completions)
        server.restart()
        return looping.never(completions)  # so there are no new weights to send

    assert_on_policy(train(server, reward=reward, steps=4, samples=12, lr=1e-3))


def test_nccl_joins_once_and_again_after_a_restart(serve, train, monkeypatch):
    """vLLM's sender is a mock that hands the weights over in this process. NCCL itself does not run."""
    server, joins = serve(), []

    def trainer_init(info, client, source):
        client.init_weight_transfer_engine(info)
        joins.append(served := server.models["base"])

        def send_weights():
            client.start_weight_update()
            client.update_weights({})
            served.load_state_dict(dict(source.named_parameters()))
            client.finish_weight_update()

        return types.SimpleNamespace(send_weights=send_weights)

    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 2:
            server.restart()
        return looping.starts_in_hex(completions)

    with pytest.raises(RollwiseError, match="needs the learner on CUDA"):
        train(server, **{"vllm.nccl": True})
    mock = types.SimpleNamespace(ModuleSource=lambda model: model, NCCLTrainerInitInfo=lambda *given, rank: given)
    mock.NCCLTrainerWeightTransferEngine = types.SimpleNamespace(trainer_init=trainer_init)
    monkeypatch.setattr("rollwise.inference.vllm.nccl._vllm", lambda _: mock)
    monkeypatch.setattr("rollwise.inference.vllm.server_pool.check_nccl", lambda _: None)
    assert_on_policy(train(server, reward=reward, steps=5, samples=12, **{"vllm.nccl": True}))
    meetings = [body["init_info"] for route, body in server.seen if route == "/init_weight_transfer_engine"]
    assert [(host, size) for host, _, size in meetings] == [("127.0.0.1", 2)] * len(joins) and len(joins) == 2


def test_eval_on_a_server_scores_the_given_model_and_not_the_served_one(serve, model_folder, tmp_path):
    trained = looping.train(model_folder(), tmp_path / "run", steps=3, lr=1e-2).model
    server, given = serve(), {"reward": looping.starts_in_hex, "max_tokens": 6, "against": model_folder()}
    expected = evaluate(trained, looping.ROWS, **given)
    assert evaluate(trained, looping.ROWS, vllm={"urls": [server.url]}, **given) == expected
    assert expected["accuracy"] != expected["against"]["accuracy"]
    assert sum("stop" in body for _, body in server.seen) == 2 * len(looping.ROWS)


@pytest.mark.parametrize("rank", [0, 2])
def test_stale_weights_stop_the_run_and_it_resumes(serve, train, rank):
    server, settings = serve(), {"lr": 1e-4, "lora.rank": rank, "samples": 8, "resume": True}
    server.deaf = True
    with pytest.raises(RollwiseError, match="has stale weights"):
        train(server, **settings)
    server.deaf = False
    assert [row["step"] for row in train(server, **settings).metrics] == [1, 2, 3]


def test_a_server_that_reloads_all_but_its_head_is_found_out(serve, train, monkeypatch):
    server, load = serve(), standin.load
    head = server.models["base"].lm_head
    monkeypatch.setattr(standin, "load", lambda path: (model := load(path)).set_output_embeddings(head) or model)
    with pytest.raises(RollwiseError, match="stale weights, in whole or in part"):
        train(server, samples=8, lr=1e-4)


def test_another_model_and_raw_logprobs_are_named(serve, train, tmp_path):
    other = serve(tiny.save_model("llama", tmp_path / "other", initializer_range=0.3))
    other.deaf = True
    with pytest.raises(RollwiseError, match="serves another model"):
        train(other, resume=True)
    (server := serve()).raw = True
    with pytest.raises(RollwiseError, match="--logprobs-mode processed_logprobs"):
        train(server, resume=True)


@pytest.mark.parametrize(
    ("route", "fault", "message"),
    [
        ("/v1/completions", 500, "failed 3 times .* answered 500"),
        ("/v1/completions", {"choices": []}, "not a completion"),
        ("/v1/completions", "slow", "ReadTimeout"),
        ("/collective_rpc", 404, "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/models", "drop", "No answer within vllm.timeout"),
        ("/v1/models", {"hello": 1}, "does not list its models"),
    ],
)
def test_a_failing_server_stops_the_run_with_the_cause(serve, train, route, fault, message):
    server = serve()
    server.fault = lambda own, _: own == route and (threading.Event().wait(1.5) or "drop" if fault == "slow" else fault)
    with pytest.raises(RollwiseError, match=message):
        train(server, **{"vllm.retries": 2, "vllm.timeout": 1})


def test_the_key_reaches_the_server_and_nothing_else(serve, train, monkeypatch, caplog, capsys):
    (server := serve()).key = "right-secret"
    monkeypatch.setenv("VLLM_API_KEY", "wrong-secret")
    with pytest.raises(RollwiseError, match="Check VLLM_API_KEY") as refused:
        train(server)
    monkeypatch.setenv("VLLM_API_KEY", "right-secret")
    caplog.set_level("DEBUG")
    written = b"".join(path.read_bytes() for path in train(server).folder.rglob("*") if path.is_file())
    assert b"-secret" not in written and "-secret" not in f"{refused.value}{caplog.text}{capsys.readouterr()}"


def test_its_own_server_is_started_and_stopped(train, tmp_path):
    assert_on_policy(train(**{"vllm.command": f"{sys.executable} {standin.__file__} --api-key made-up-K3y"}))
    assert not [child for child in psutil.Process().children() if standin.__file__ in child.cmdline()]
    failing = f"{sys.executable} -c 'import sys; print(sys.argv); exit(\"out of GPUs\")' --api-key made-up-K3y"
    with pytest.raises(RollwiseError, match=r"(?s)vLLM ended with status 1.*out of GPUs") as failure:
        train(resume=True, steps=4, **{"vllm.command": failing})
    assert "'--api-key', '<hidden>'" in str(failure.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"K3y" in path.read_bytes()]


def test_sampling_ahead_is_one_step_stale_and_loses_no_batch(serve, train, monkeypatch):
    ages, accumulate = [], Learner.accumulate

    def watched(self, terms):
        ages.append({self.policy.version - term.segment.version for term in terms})
        return accumulate(self, terms)

    monkeypatch.setattr(Learner, "accumulate", watched)
    server, settings = serve(), {"vllm.ahead": True, "samples": 12, "resume": True}
    train(server, steps=4, **settings)
    train(server, steps=6, **settings)
    assert ages == [{0}, {1}, {1}, {1}, {0}, {1}]


@pytest.mark.parametrize(("settings", "row"), [({"vllm.ahead": True, "lr": 3e-5}, 4), ({"lora.rank": 2}, 3)])
def test_servers_follow_when_review_is_undone(serve, model_folder, tmp_path, monkeypatch, caplog, settings, row):
    """That row has the first answers after the undoing."""
    monkeypatch.setattr("rollwise.training.watch._FIRST_STEPS", 3)
    settings = settings | {"vllm.urls": [serve().url], "method": "auto", "steps": 5, "samples": 8, "max_tokens": 2}
    rows = looping.train(model_folder(), tmp_path, looping.lost_aside, looping.ROWS[:6], **settings).metrics
    assert "go back to those of step 0" in caplog.text
    assert rows[row][GAP] < 1e-4


def test_weights_are_handed_over_in_the_precision_of_arithmetic(serve, train, model_folder):
    server = serve()
    result = train(server, lr=1e-2, samples=8, **{"engine.dtype": "bfloat16"})
    assert {weight.dtype for weight in server.models["base"].parameters()} == {torch.bfloat16}
    assert sum(route == "/collective_rpc" for route, _ in server.seen) == 3
    assert looping.weights(result.model).dtype == torch.float32
    policy = load_policy(model_folder(), EngineSettings(device="cpu", dtype="bfloat16"), LoraSettings())
    assert {weight.dtype for _, weight in _Checkpoint(policy).named_parameters()} == {torch.bfloat16}


def test_a_prefix_cache_that_is_not_emptied_is_never_sampled_from(serve, train):
    (server := serve()).stuck = 99
    with pytest.raises(RollwiseError, match="could not empty its prefix cache"):
        train(server, samples=6)
    assert "/v1/completions" not in dict(server.seen)
    server.stuck = 2
    assert_on_policy(train(server, resume=True, samples=6))


def test_an_aborted_answer_is_asked_for_again(serve, train):
    server, count = serve(), itertools.count()
    aborted = {"choices": [{"token_ids": [], "logprobs": None, "finish_reason": "abort"}]}
    server.fault = lambda route, body: "stop" in body and next(count) == 3 and aborted
    assert_on_policy(train(server, samples=8))


def test_a_shared_server_sleeps_but_for_sampling_and_a_later_run_wakes_it(serve, train, model_folder, monkeypatch):
    server, asleep = serve(), []
    for name in ("__init__", "accumulate"):
        method = getattr(Learner, name)
        monkeypatch.setattr(Learner, name, lambda *given, own=method: asleep.append(server.asleep) or own(*given))
    train(server, **{"vllm.sleep": True})
    assert asleep == [True] * 4 and server.asleep
    given = {"reward": looping.starts_in_hex, "max_tokens": 2, "vllm": {"urls": [server.url]}}
    assert evaluate(model_folder(), looping.ROWS[:2], **given)["problems"] == 2


def test_connections_stay_within_the_limit_of_open_files(serve, train, monkeypatch, caplog):
    limits, most, flying, complete = [1024, 4096], Counter(), Counter(), Server.complete_once
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.__setitem__(slice(None), new))
    five = VllmSettings(urls=[f"http://127.0.0.1:{port}" for port in range(1, 6)])
    assert within_file_limit(five).concurrency == 256 and 5 * 256 < limits[0] < 2000

    def counted(self, **request):
        flying[self] += 1
        most[self] = max(most[self], flying[self])
        try:
            return complete(self, **request)
        finally:
            flying[self] -= 1

    limits[:] = 266, 266
    monkeypatch.setattr(Server, "complete_once", counted)
    train(serve(), serve(), steps=1, samples=16)
    assert 1 < max(most.values()) <= 3 and "vllm.concurrency is lowered to 3" in caplog.text


def test_running_out_of_files_is_not_taken_for_a_restart(serve):
    server = Server(serve().url, VllmSettings())
    server.await_start()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(RollwiseError, match="Too many files are open") as refused:
            server.send("GET", "/v1/models")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not isinstance(refused.value, Unavailable)


def test_pictures_are_refused(serve, tmp_path):
    model, rows = seeing.save_model("idefics3", tmp_path / "seer"), [{"prompt": "?", "image": seeing.noise(0)}]
    with pytest.raises(RollwiseError, match="does not send pictures"):
        looping.train(model, tmp_path / "run", data=rows, vllm={"urls": [serve().url]})


@pytest.mark.parametrize("ahead", [False, True])
def test_a_server_that_goes_wrong_later_is_caught_also_when_it_samples_ahead(serve, train, ahead):
    server = serve()
    complete = server.complete

    def drifting(**body):
        choice = complete(**body)
        if "stop" in body and sum("stop" in seen for _, seen in server.seen) > 48:
            choice["logprobs"]["token_logprobs"] = [value - 0.7 for value in choice["logprobs"]["token_logprobs"]]
        return choice

    server.complete = drifting
    with pytest.raises(RollwiseError, match=r"differ from the learner's by 0\.[67]"):
        train(server, steps=4, samples=12, lr=1e-4, **{"vllm.ahead": ahead})
