"""The push, through the real client, to a stand-in for the Hub on loopback."""

import base64
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import yaml
from looping import train, weights, write_rows

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.integrations.hub.card import model_card, write_card
from rollwise.runs.controls import HEADLINES
from rollwise.runs.folder import RunFolder

TOKEN = "made-up"


def listed(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | {"lfs": large} if path.endswith(".safetensors") else entry


class Handler(BaseHTTPRequestHandler):
    """Every file is taken as a regular one, within its commit."""

    def do_GET(self):
        is_tree = "/tree/" in self.path
        files = [listed(path, content) for path, content in self.server.files.items()]
        self.reply(200 if is_tree else 404, files if is_tree else {})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or hub.refuses in self.path:
            self.reply(403, {"error": "You may not write here."})
        elif self.path == "/api/repos/create":
            hub.created.append(json.loads(body))
            self.reply(200, {"url": f"{hub.url}/owner/{hub.created[-1]['name']}"})
        elif "/preupload/" in self.path:
            files = [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
            self.reply(200, {"files": files})
        elif self.path == "/api/models/owner/sums/commit/main":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.reply(200, {"commitUrl": f"{hub.url}/owner/sums/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply(200 if self.path == "/api/validate-yaml" else 404, {})

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_): ...


@pytest.fixture
def hub(loopback_only, no_report, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.created, server.files = f"http://127.0.0.1:{server.server_port}", [], {}
        server.refuses = "nothing"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def public_files(model):
    return {path.name: path.read_bytes() for path in model.iterdir() if path.name != "trained-by.json"}


def test_the_model_arrives_with_a_card_whose_recipe_repeats_the_run(hub, model_folder, tmp_path, monkeypatch):
    hub.files = {"notes.txt": b"mine"}
    settings = {"system": "add.\n```\n---\n", "steps": 2, "eval.holdout": 3, "hub.repo": "sums"}
    controls = {"enabled": True, "samples": 0, "max_tokens": 8}
    parts = {"sums": write_rows(tmp_path / "sums.jsonl")}
    reward = "looping:starts_in_hex"
    result = train(model_folder(), tmp_path / "run", reward, None, mixture=parts, controls=controls, **settings)

    (created,) = hub.created
    assert created["visibility"] == "private"
    assert hub.files == public_files(result.model) | {"notes.txt": b"mine"}
    card = huggingface_hub.ModelCard(hub.files["README.md"].decode())
    assert card.data.tags == ["rollwise", "grpo"] and card.data.base_model is None
    assert HEADLINES[result.controls["verdict"]] in card.text and str(tmp_path.parent) not in card.content
    assert f"the gain over that control is {100 * result.controls['gain']['difference']:+.1f} points" in card.text

    (recipe,) = re.findall(r"(?s)\n````yaml\n(.*)\n````\n", card.text)
    assert yaml.safe_load(recipe)["system"] == settings["system"] and "hub" not in yaml.safe_load(recipe)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert main(["train", "recipe.yaml", "--model", model_folder(), "--out", "again", "--controls.enabled=false"]) == 0
    assert weights("again/model").equal(weights(result.model))


def test_a_run_replaces_its_own_weights_and_no_others(hub, model_folder, tmp_path, capsys):
    run, again = tmp_path / "run", str(tmp_path / "again")
    rows = write_rows(tmp_path / "rows.jsonl")
    train(model_folder(), run, "looping:starts_in_hex", rows, steps=1, hub={"repo": "sums"})
    first = dict(hub.files)
    repeat = ["train", str(run / "config.yaml"), "--out", again, "--seed", "1"]
    assert main(repeat) == 2 and "weights that are not this run's" in capsys.readouterr().err
    assert main([*repeat, "--hub.repo", "null"]) == 0
    assert main(["push", again, "--hub.repo", "sums"]) == 2 and hub.files == first

    extend = ["train", str(run / "config.yaml"), "--resume", "--steps"]
    (run / "pushes.jsonl").unlink()  # so that the weights are known by their content
    assert main([*extend, "2"]) == 0 and hub.files["model.safetensors"] != first["model.safetensors"]
    shutil.rmtree(run / "model")  # and these by the note of their push
    assert main([*extend, "3"]) == 0
    assert hub.files["model.safetensors"] == (run / "model/model.safetensors").read_bytes()

    hub.files["model-00001-of-00002.safetensors"] = b"another's"
    assert main(["push", again, "--hub.repo", "sums", "--replace"]) == 0
    assert hub.files == public_files(Path(again, "model"))


def test_a_card_is_written_anew_unless_the_user_has_edited_it(hub, model_folder, tmp_path):
    card = train(model_folder(), tmp_path, steps=1, hub={"repo": "sums"}).model / "README.md"
    write_card(RunFolder(tmp_path), "owner/renamed")
    assert "# renamed" in card.read_text()
    card.write_text(edited := card.read_text().replace("# renamed", "# My sums"))
    assert main(["push", str(tmp_path)]) == 0 and card.read_text() == hub.files["README.md"].decode() == edited


def test_a_refused_repository_stops_the_run_before_it_starts(hub, model_folder, tmp_path):
    hub.refuses = "/create"
    with pytest.raises(RollwiseError, match=r"(?s)Cannot create or use owner/sums.*hf auth login"):
        train(model_folder(), tmp_path / "run", hub={"repo": "owner/sums"})
    assert not (tmp_path / "run").exists()


def test_a_failed_push_loses_nothing_and_is_tried_again(hub, model_folder, tmp_path, capsys):
    hub.refuses = "/commit/"
    model = tiny.stock_model(model_folder())
    model.name_or_path = "owner/base"
    settings = {"tokenizer": tiny.tokenizer(), "eval.holdout": 3, "hub": {"repo": "owner/sums", "private": False}}
    with pytest.raises(RollwiseError, match="To try again: rollwise push"):
        train(model, tmp_path, **settings)
    hub.refuses = "nothing"
    assert main(["push", str(tmp_path)]) == 0 and "/owner/sums/commit/" in capsys.readouterr().out
    assert hub.created[-1]["visibility"] == "public"
    card = huggingface_hub.ModelCard(hub.files["README.md"].decode())
    assert card.data.base_model == "owner/base" and "No controls were run" in card.text
    assert "came from Python: data." in card.text and "Trained for 3 steps" in card.text


def test_a_card_holds_no_servers_address(model_folder, tmp_path):
    folder = RunFolder(train(model_folder(), tmp_path, steps=1).folder)
    record = json.loads((tmp_path / "run.json").read_text())
    record["config"]["sandbox.url"] = "http://127.0.0.1:1/SECRET/run_code"
    record["config"]["agent.openenv"] = "http://127.0.0.1:1?key=SECRET"
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "SECRET" not in model_card(folder, "owner/sums")
