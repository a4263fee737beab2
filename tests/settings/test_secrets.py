"""A made-up key is planted in each setting that may hold one. It must reach its server, and nothing else."""

import json
import shutil
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import looping
import pydantic
import pytest
import standin
import yaml

from rollwise import GRPO, RollwiseError, Trainer
from rollwise.cli import main
from rollwise.config.config import Config, to_yaml
from rollwise.integrations.hub.card import model_card
from rollwise.runs.folder import RunFolder
from rollwise.settings.secrets import Secret, secret_flags, with_route

KEY = "sk-9Zq7madeUp41"
STORED = Path(__file__).parents[1] / "stored"
PLAIN = ["--model", "m", "--data", "d"]


class Handler(BaseHTTPRequestHandler):
    """A retriever and a sandbox that demand the key, and whose errors quote the request as real servers' do."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        reply = {
            "result": [[] for _ in body.get("queries", ())],
            "status": "Success",
            "run_result": {"status": "Finished", "return_code": 0, "stdout": ""},
        }
        if self.server.is_broken:
            reply = {"status": "SandboxError", "message": f"no route {self.path}"}
        self.send_response(403 if KEY not in self.path or self.command == "GET" else 200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Judged(GRPO):
    class Settings(GRPO.Settings):
        judge_key: pydantic.SecretStr

    def advantages(self, tree, answers):
        assert self.settings.judge_key.get_secret_value() == KEY
        return super().advantages(tree, answers)


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("rollwise.environments.remote._FIRST_PAUSE", 0.001)
    monkeypatch.setattr("rollwise.execution.sandbox.fusion._FIRST_PAUSE", 0.001)
    monkeypatch.setattr("rollwise.inference.vllm.server._PAUSE", 0.001)
    servers = []

    def start(server=None):
        server = server or ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.is_broken = False
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def leaks(caplog, capfd):
    """Where the key shows: in what was printed or logged, in an error's traceback, or in a folder's files."""
    caplog.set_level("DEBUG")

    def find(folder=None, error=None):
        texts = {"printed": str(capfd.readouterr()), "logged": caplog.text}
        texts["error"] = "".join(traceback.format_exception(error)) if error else ""
        files = [path for path in folder.rglob("*") if path.is_file()] if folder else []
        texts |= {str(path): path.read_bytes().decode("latin-1") for path in files}
        return [place for place, text in texts.items() if KEY[3:] in text]

    return find


@pytest.mark.usefixtures("loopback_only")
def test_a_run_stores_no_key_and_a_resume_asks_for_each(model_folder, tmp_path, serve, leaks, capfd, monkeypatch):
    server = serve()
    vllm = serve(standin.StandIn(model_folder()))
    secrets = {
        "search.url": f"{server.url}/retrieve?index=wiki&key={KEY}",
        "sandbox.url": f"{server.url}/{KEY}/run_code",
        "vllm.urls": f"http://me:{KEY}@127.0.0.1:{vllm.server_port}/v1?key={KEY}",
        "algorithm.judge-key": KEY,
    }
    again = [f"--{key}={value}" for key, value in secrets.items()]
    run = tmp_path / "run"
    flags = ["--model", model_folder(), "--data", looping.write_rows(tmp_path / "rows.jsonl"), "--out", str(run)]
    flags += ["--method", f"{__file__}:Judged", "--reward", "looping:starts_in_hex", "--eval.holdout", "2"]
    flags += ["--prompts", "2", "--samples", "2", "--max-tokens", "2", "--steps", "1", "--log.to", "wandb"]
    flags += ["--search.instruction", "{question}", "--agent.observation-tokens", "4", "--engine.device", "cpu"]
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("sys.argv", ["rollwise", "train", *flags, *again])
    assert main(["train", *flags, *again]) == 0
    assert (run / "report.html").exists() and list(run.glob("wandb/*/*.wandb")) and not leaks(run)
    assert yaml.safe_load((run / "config.yaml").read_text())["search"]["url"] == f"{server.url}/retrieve?<hidden>"

    resume = ["train", str(run / "config.yaml"), "--resume", "--steps", "2", "--log.to", "tensorboard"]
    assert main(resume) == 2
    refusal = capfd.readouterr().err
    assert all(f"--{key}" in refusal for key in secrets)
    assert main([*resume, *again]) == 0
    assert RunFolder(run).metrics.read()[-1]["step"] == 2
    assert not leaks(run)


@pytest.mark.parametrize(
    ("setting", "address", "message"),
    [
        ("search.url", "{}/retrieve?key={}", r"retrieve\?<hidden> does not answer a first query"),
        ("sandbox.url", "{}/{}/run_code", "no route /<hidden>/run_code"),
        ("agent.openenv", "{}/?key={}", "No OpenEnv server answers at http://127.0.0.1"),
        ("vllm.urls", "{}/{}", "<hidden>/v1/models answered 403.*no route /<hidden>/v1"),
    ],
)
def test_a_failing_server_is_named_without_its_key(model_folder, tmp_path, serve, leaks, setting, address, message):
    server = serve()
    server.is_broken = True
    address = address.format(server.url, KEY)
    settings = {setting: [address] if setting == "vllm.urls" else address}
    reward = "code" if setting == "sandbox.url" else looping.never
    rows = [{"prompt": "1+1", "tests": ["assert f()"]}]
    with pytest.raises(RollwiseError, match=message) as failure:
        looping.train(model_folder(), tmp_path, reward, rows, **settings)
    assert not leaks(tmp_path, failure.value)


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", *PLAIN, "--search.url", f"host/retrieve?key={KEY}"],
        ["train", *PLAIN, "--sandbox.url", f"http://me:{KEY}/x@host/run_code"],
        ["train", *PLAIN, "--vllm.urls", f"http://a,ftp://b/{KEY}"],
        ["train", *PLAIN, "--vllm.command", f"vllm serve --api-key '{KEY}"],
        ["train", *PLAIN, "--hub.repo", f"https://me:{KEY}@host/name"],
        ["train", *PLAIN, "--search.corpus", f"https://host/passages.jsonl?key={KEY}"],
        ["train", *PLAIN, "--eval.data", f"s3://me:{KEY}@bucket/test.jsonl"],
        ["train", *PLAIN, "--algorithm", f"{{judge_key: '{KEY}"],
        ["train", "--model", "m", "--mixture", f"a=https://host/a.jsonl?key={KEY}"],
        ["train", f"https://host/recipe.yaml?key={KEY}"],
        ["eval", "--model", "m", "--data", f"https://host/rows.jsonl?key={KEY}"],
        ["data", f"https://host/rows.jsonl?key={KEY}"],
        ["grade", f"https://host/rows.jsonl?key={KEY}"],
    ],
    ids=lambda arguments: arguments[-2],
)
def test_a_refused_flag_is_not_repeated(arguments, leaks):
    assert main(arguments) == 2
    assert not leaks()


@pytest.mark.parametrize(
    "text",
    [
        "search:\n  url: http://h/?key={}: x",
        "vllm:\n  urls: http://h/{}",
        "vllm:\n  command: [vllm, serve, --api-key, {}]",
        "sandbox: {{url: 'http://h/{}}}",
    ],
)
def test_a_refused_recipe_is_not_repeated(text, tmp_path, leaks):
    (tmp_path / "recipe.yaml").write_text(text.format(KEY))
    with pytest.raises(RollwiseError) as refusal:
        Trainer("m", "d", recipe=tmp_path / "recipe.yaml")
    assert not leaks(error=refusal.value)


def test_a_report_and_a_card_do_not_repeat_the_keys_that_format_1_stored(tmp_path, leaks):
    run = Path(shutil.copytree(STORED / "format-1-ee1cb20" / "auto", tmp_path / "run"))
    record = json.loads((run / "run.json").read_text())
    record["config"] |= {"search.url": f"http://h/retrieve?key={KEY}", "vllm.command": f"vllm serve --api-key {KEY}"}
    (run / "run.json").write_text(json.dumps(record))
    assert main(["report", str(run)]) == 0
    assert "http://h/retrieve?" in (run / "report.html").read_text()
    assert leaks(run) == [str(run / "run.json")] and KEY not in model_card(RunFolder(run), "name")


def test_the_flags_of_secrets_complete_a_stored_configuration(tmp_path, monkeypatch):
    settings = {"model": "m", "data": "d", "method": f"{__file__}:Judged", "algorithm.judge_key": "0'1 #"}
    config = Config.build(settings | {"vllm.urls": ["http://a", f"http://b?k={KEY}"], "sandbox.url": "http://c"})
    (tmp_path / "recipe.yaml").write_text(to_yaml(config.plain()))
    started = []
    monkeypatch.setattr("rollwise.trainer.train", started.append)
    assert main(["train", str(tmp_path / "recipe.yaml"), *secret_flags(config)]) == 0
    assert (started[0].vllm, started[0].algorithm) == (config.vllm, config.algorithm)
    assert KEY not in repr(config) + str(config)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://10.0.0.1:8000/retrieve", None),
        ("http://[::1]:8000/v1/", None),
        ("https://me:hunter2@host/run_code", "https://<hidden>@host/run_code"),
        ("https://host/a/hunter2/retrieve#hunter2", "https://host/<hidden>/retrieve?<hidden>"),
        ("https://host?hunter2", "https://host?<hidden>"),
        ("vllm serve --max-model-len 4096 --dtype=bfloat16 --max-num-batched-tokens 8k -tp 2", None),
        ("env CUDA_VISIBLE_DEVICES=0,1 /opt/env/bin/python -m vllm.entrypoints.openai.api_server", None),
        ("vllm serve --api-key hunter2 12345 --dtype auto", "vllm serve --api-key <hidden> <hidden> --dtype auto"),
        ("env HF_TOKEN=hunter2 vllm --hf_token=hunter2", "env HF_TOKEN=<hidden> vllm --hf_token=<hidden>"),
        ("vllm serve --api-key A=hunter2 --new Xq7hunter2", "vllm serve --api-key <hidden> --new <hidden>"),
        ("sh -c 'vllm serve --api-key hunter2'", "sh -c <hidden>"),
        ("sshpass -p hunter22 ssh box vllm serve -tp 2", "sshpass -p <hidden> <hidden> <hidden> vllm serve -tp 2"),
        ("sshpass -p 20240304 vllm serve", "sshpass -p <hidden> vllm serve"),
        ("env OPENAI=hunter22 OTHER=/hunter2 vllm serve", "env OPENAI=<hidden> OTHER=<hidden> vllm serve"),
        ("login hunter22 /bin/vllm serve --pw hunter22", "login <hidden> /bin/vllm serve --pw <hidden>"),
        ("uv run vllm serve --chat-template ./a.jinja --reasoning-parser qwen3", None),
    ],
)
def test_only_what_may_be_a_key_is_hidden(text, shown):
    find = Secret.of_address if text.startswith("http") else Secret.of_command
    assert find(text).shown == (shown or text) == find(shown or text).shown
    assert "hunter2" not in find(text).scrub(text)


def test_a_route_goes_before_the_query():
    assert with_route("http://h/a/?key=1", "/sleep?level=1") == "http://h/a/sleep?level=1&key=1"
