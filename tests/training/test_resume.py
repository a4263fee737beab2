"""No run is ever lost."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import forks
import pytest
import tiny
import torch
import victim
from looping import ROWS, starts_in_hex, timeless, train, weights, write_rows

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.learner import checkpoints
from rollwise.learner.optimizer import Optimizer
from rollwise.storage.files import Journal, locked

OWN = """
import random
def reward(completions, **_): return [float(text[:1] in "1234" or random.random() < 0.05) for text in completions]
def state(problem, text): return len(set(text)) % 2
"""
VARIANTS = {
    "grpo": "--loss.kl 0.1 --optim.schedule cosine --optim.warmup 0.2 --optim.mini-batches 2",
    "dr-grpo": "--lora.rank 2",
    "dapo": "--stop.tokens 2500",
    "repo": "--replay.strategy random --order.revisit 2",
    "eframe": "--rehearse.every 2 --entropy.target 3",
    "graphpo": "--graph.state {own}:state --replay.enabled",
    "tree": "",
}


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


def assert_same_run(found, expected):
    assert (found / "model/model.safetensors").read_bytes() == (expected / "model/model.safetensors").read_bytes()
    for name in ("metrics.jsonl", "samples.jsonl", "attempts.jsonl"):
        assert timeless(Journal(found / name).read()) == timeless(Journal(expected / name).read())


@pytest.fixture
def unbroken(model_folder, tmp_path):
    return train(model_folder(), tmp_path / "unbroken", steps=6, method="repo").folder


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_every_method_killed_at_random_ends_bit_for_bit_like_an_unbroken_run(model_folder, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    common = f"""train --model {model_folder()} --data {write_rows(tmp_path / "d.jsonl")}
    --reward {tmp_path}/own.py:reward
    --steps 10 --prompts 4 --samples 4 --max-tokens 8 --lr 1e-3 --eval.holdout 3 --eval.every 3 --resume
    --engine.device cpu --engine.threads 1 --log.quiet --checkpoint-every 2"""

    def command(method, kind):
        own = VARIANTS[method].format(own=tmp_path / "own.py")
        return f"{common} --method {method} {own} --out {tmp_path}/{kind}/{method}".split()

    log, report = tmp_path / "log.txt", tmp_path / "fates.json"
    killer = forks.start(victim.survive_all, [command(m, "killed") for m in VARIANTS], 0, report, log=log)
    assert forks.status(killer, 900) == 0, log.read_text()
    fates = json.loads(report.read_text())
    for method, fate in zip(VARIANTS, fates, strict=True):
        assert fate["code"] == 0 and fate["kills"], log.read_text()
        assert main(command(method, "unbroken")) == 0
        assert_same_run(tmp_path / "killed" / method, tmp_path / "unbroken" / method)
        assert not list((tmp_path / "killed" / method).glob("checkpoints/.*.partial"))
    assert {kill for fate in fates for kill in fate["kills"]} == {"save", "other"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_abandons_the_step_saves_and_exits(model_folder, tmp_path, unbroken, number, request):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, earlier))

    def slow(completions, trainer_state, **_):
        if trainer_state.global_step == 4 and not saved_steps(tmp_path / "run"):
            os.kill(os.getpid(), number)
            time.sleep(3600)
        return starts_in_hex(completions)

    slow.__name__ = "starts_in_hex"
    with pytest.raises(KeyboardInterrupt) as stop:
        train(model_folder(), tmp_path / "run", slow, steps=6, method="repo")
    assert stop.value.exit_code == 128 + number and saved_steps(tmp_path / "run") == [4]
    assert_same_run(train(model_folder(), tmp_path / "run", slow, steps=6, method="repo", resume=True).folder, unbroken)


def test_a_signal_between_two_updates_waits_for_the_whole_step(model_folder, tmp_path, monkeypatch):
    settings = {"steps": 3, "samples": 8, "optim.passes": 2}
    expected, step = train(model_folder(), tmp_path / "unbroken", **settings).folder, Optimizer.step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Optimizer, "step", lambda self, lr: (step(self, lr), os.kill(os.getpid(), signal.SIGTERM)))
        train(model_folder(), tmp_path / "run", **settings)
    assert saved_steps(tmp_path / "run") == [1]
    assert_same_run(train(model_folder(), tmp_path / "run", **settings, resume=True).folder, expected)


@pytest.mark.parametrize("fault", ["1 / 0", "[float('inf')] * 16", "[1.0]"])
def test_a_broken_reward_stops_the_run_with_a_checkpoint(model_folder, tmp_path, fault):
    def breaks(completions, trainer_state, **_):
        return eval(fault) if trainer_state.global_step >= 2 else starts_in_hex(completions)

    with pytest.raises(RollwiseError, match="breaks") as error:
        train(model_folder(), tmp_path, breaks, steps=20)
    assert ("ZeroDivisionError" in str(error.value) and "Traceback" in str(error.value)) == (fault == "1 / 0")
    assert saved_steps(tmp_path) == [len(Journal(tmp_path / "metrics.jsonl").read())] and saved_steps(tmp_path)[0] >= 2


def test_a_run_resumes_after_it_its_model_and_its_data_have_moved(model_folder, tmp_path, unbroken):
    here, there = tmp_path / "here", tmp_path / "there"
    shutil.copytree(model_folder(), here / "base")
    train(here / "base", here / "run", data=write_rows(here / "d.jsonl"), steps=4, method="repo")
    here.rename(there)
    result = train(there / "base", there / "run", data=there / "d.jsonl", steps=6, method="repo", resume=True)
    assert_same_run(result.folder, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "grpo"}, "method was 'repo' and is now 'grpo'"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"eval.holdout": 2}, "eval.holdout was None and is now 2"),
        ({"data": ROWS[1:]}, "the problems differ"),
        ({"chat.template": "none"}, "the prompts' tokens differ"),
        ({"model": "other"}, "the model's weights differ"),
        ({"resume": False}, "holds a run. Continue it with --resume"),
    ],
)
def test_another_run_is_refused_by_name_and_nothing_is_touched(model_folder, tmp_path, unbroken, change, message):
    before = {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}
    settings = {"model": model_folder(), "method": "repo", "steps": 9, "resume": True} | change
    if settings["model"] == "other":
        settings["model"] = tiny.save_model("llama", tmp_path / "other", initializer_range=0.1)
    with pytest.raises(RollwiseError, match=message):
        train(out=unbroken, **settings)
    assert before == {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}


def test_a_run_resumes_with_a_reading_of_its_golds_that_leaves_them_the_same(model_folder, tmp_path):
    rows = [{"question": f"Q{gold}", "choices": ["x", "y"], "answer": gold} for gold in (0, 1)]
    run = {"model": model_folder(), "out": tmp_path / "run", "data": rows, "resume": True}
    train(**run, steps=1)
    assert train(**run, steps=2, dataset={"gold_is": "from-0"}).metrics[-1]["step"] == 2


def test_a_new_learning_rate_is_taken_up_with_a_word(model_folder, unbroken, caplog):
    result = train(model_folder(), unbroken, steps=7, method="repo", resume=True, lr=5e-4)
    assert result.metrics[-1]["learning_rate"] == 5e-4 and "lr was 0.001 and is now 0.0005" in caplog.text


def test_a_folder_in_use_or_with_other_content_is_refused(model_folder, tmp_path):
    with locked(tmp_path), pytest.raises(RollwiseError, match="Another process is using"):
        train(model_folder(), tmp_path, resume=True)
    (tmp_path / "model").mkdir()
    with pytest.raises(RollwiseError, match="has model, which a run would overwrite"):
        train(model_folder(), tmp_path, resume=True)


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "method.safetensors", "state.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(model_folder, tmp_path, unbroken, caplog, name, harm):
    run = train(model_folder(), tmp_path / "run", steps=4, method="repo", checkpoint_every=2).folder
    path = run / "checkpoints/step-000004" / name
    content = path.read_bytes()
    flipped = content.replace(b'"drawn": 16', b'"drawn": 17') if name == "state.json" else content[:-1] + b"\x55"
    path.unlink() if harm == "delete" else path.write_bytes(flipped if harm == "flip" else content[:100])
    assert_same_run(train(model_folder(), run, steps=6, method="repo", resume=True).folder, unbroken)
    assert "step-000004 is damaged" in caplog.text


def test_no_whole_checkpoint_or_a_newer_format_is_an_error_not_a_fresh_start(model_folder, unbroken):
    path = unbroken / "checkpoints/step-000006/state.json"
    for text, message in (('{"format": 2}', "Upgrade"), ("", "No checkpoint .* is whole")):
        path.write_text(text)
        with pytest.raises(RollwiseError, match=message):
            train(model_folder(), unbroken, steps=9, method="repo", resume=True)


def test_a_full_disk_leaves_the_last_checkpoint_usable(model_folder, tmp_path, unbroken, monkeypatch):
    save = checkpoints.save_file

    def filling(tensors, path):
        save(tensors, path)
        if "000004" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = {"steps": 6, "method": "repo", "checkpoint_every": 2, "checkpoint.keep": 1, "resume": True}
    with monkeypatch.context() as patch, pytest.raises(RollwiseError, match="No space left"):
        patch.setattr(checkpoints, "save_file", filling)
        train(model_folder(), tmp_path / "run", **settings)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert_same_run(train(model_folder(), tmp_path / "run", **settings).folder, unbroken)


def test_the_last_few_and_the_best_are_kept_without_pickle(model_folder, tmp_path):
    def peaks_at_two(completions, trainer_state, **_):
        return starts_in_hex(completions) if len(completions) > 1 else [float(trainer_state.global_step == 2)]

    train(
        model_folder(),
        tmp_path,
        peaks_at_two,
        steps=6,
        checkpoint={"minutes": 1e-9},
        eval={"holdout": 1, "every": 1},
    )
    assert saved_steps(tmp_path) == [2, 5, 6]
    assert {path.suffix for path in tmp_path.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert main(["export", str(tmp_path), "--best", "--out", str(tmp_path / "best")]) == 0
    assert torch.equal(
        weights(tmp_path / "best"),
        weights(train(model_folder(), tmp_path / "two", peaks_at_two, steps=2, eval={"holdout": 1}).model),
    )


def test_a_closed_pipe_does_not_end_the_run(model_folder, tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert len(train(model_folder(), tmp_path, steps=2, **{"log.quiet": False}).metrics) == 2


def test_a_step_that_fails_half_done_is_not_saved_and_says_so(model_folder, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Optimizer, "step", lambda self, lr: 1 / 0)
        train(model_folder(), tmp_path, steps=2)
    assert saved_steps(tmp_path) == [] and "Step 1 was left half done" in caplog.text
    train(model_folder(), tmp_path, steps=2, resume=True)
    assert "starts again from its first step" in caplog.text


def test_a_moved_run_continues_from_its_own_config(model_folder, tmp_path, caplog):
    data = write_rows(tmp_path / "d.jsonl")
    train(model_folder(), tmp_path / "here", data=data, steps=1, optim={"schedule": "cosine"}).folder.rename(
        tmp_path / "there"
    )
    assert main(["train", str(tmp_path / "there/config.yaml"), "--resume", "--steps", "2"]) == 0
    assert saved_steps(tmp_path / "there") == [1, 2] and not (tmp_path / "here").exists()
    assert "the learning rate's schedule follows" in caplog.text


def test_an_extended_run_does_not_offer_its_old_model_or_its_old_best(model_folder, tmp_path):
    def fades(completions, trainer_state, **_):
        if trainer_state.global_step == 3:
            raise KeyboardInterrupt
        return [float(trainer_state.global_step < 2)] * len(completions)

    train(model_folder(), tmp_path, fades, steps=1, eval={"data": ROWS[:4], "every": 1})
    with pytest.raises(KeyboardInterrupt):
        train(model_folder(), tmp_path, fades, steps=5, eval={"data": ROWS[:4], "every": 1, "limit": 3}, resume=True)
    assert checkpoints.Checkpoints(tmp_path / "checkpoints").latest().state["progress"]["best_step"] == 2
    assert (tmp_path / "earlier-model/model.safetensors").exists()
    with pytest.raises(RollwiseError, match="holds no finished model"):
        evaluate(tmp_path, ROWS, fades)
