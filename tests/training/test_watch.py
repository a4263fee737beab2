"""The watch on review, through the real loop. The verdicts on the problems that are kept aside follow a script."""

import shutil

import looping
import pytest
import torch

from rollwise.config.config import Config
from rollwise.data.problem import Problem
from rollwise.runs.folder import RunFolder
from rollwise.training import watch
from rollwise.training.aside import stand_ins

ROWS = [{"prompt": f"{a}+{b}"} for a in range(8) for b in range(4)]
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    """`right` says how many of the 8 problems aside are right at each step with a check. Checks begin at step 2."""
    monkeypatch.setattr(watch, "_FIRST_STEPS", 2)
    measure = watch.measure
    aside = []
    script = {}

    def measuring(samplers, task, *args, state, **kwargs):
        aside[:] = [problem.prompt for problem in task.problems]
        script["now"] = aside[: script[state.global_step]]
        outcomes = measure(samplers, task, *args, state=state, **kwargs)
        del script["now"]
        return outcomes

    def reward(prompts, completions, **_):
        return [float(p in script["now"]) for p in prompts] if "now" in script else looping.starts_in_hex(completions)

    def run(right, name="run", **settings):
        script.update(right)
        return looping.train(model_folder(), tmp_path / name, reward, ROWS, **{"method": "auto"} | settings)

    monkeypatch.setattr(watch, "measure", measuring)
    run.aside = aside
    return run


def drawn(result, steps):
    problems = {row["problem"] for row in RunFolder(result.folder).samples if row["step"] in steps}
    return {ROWS[index]["prompt"] for index in problems}


def test_review_that_gains_goes_on_and_never_sees_the_problems_aside(train):
    result = train({0: 1, 2: 6, 4: 7, 5: 8}, steps=5, **{"log.samples": 99})
    checks = {row["step"]: (row["watch/gained"], row["watch/lost"]) for row in result.metrics if "watch/lost" in row}
    assert checks == {2: (5, 0), 4: (1, 0), 5: (1, 0)} and result.metrics[-1]["updates/taken"] > 1
    assert drawn(result, range(6)) == {row["prompt"] for row in ROWS} - set(train.aside)

    sampled = sum(round(8 * row["adaptive/answers"]) for row in result.metrics)
    last = result.metrics[-1]
    assert last["calls/verifier"] == sampled + 4 * 8 and last["tokens/generated"] > last["tokens/discarded"] >= 4 * 8
    assert sum(row["step_time"] for row in result.metrics) > sum(last[key] for key in last if "seconds/" in key)


def test_without_a_clear_gain_the_run_starts_over_as_grpo_on_all_problems(train, model_folder, caplog):
    settings = {"steps": 14, "checkpoint_every": 2, "checkpoint.keep": None, "log.samples": 99}
    result = train({0: 3, 2: 4}, **settings)
    start, undone = (RunFolder(result.folder).checkpoints.path(step) for step in (0, 2))
    for name in ("weights.safetensors", "optimizer.safetensors"):
        assert (start / name).read_bytes() == (undone / name).read_bytes()
    assert "1 were gained and 0 lost" in caplog.text and result.metrics[1]["tokens/replayed"] > 0

    before, *after = result.metrics[1:]
    assert after[-1]["tokens/replayed"] == before["tokens/replayed"]
    assert after[-1]["calls/verifier"] - before["calls/verifier"] == 12 * 4 * 4
    assert drawn(result, range(7, 15)) == {row["prompt"] for row in ROWS}
    assert not torch.equal(looping.weights(result.model), looping.weights(model_folder()))


@pytest.mark.parametrize(("at_four", "checks"), [(6, [2, 4, 6, 7]), (5, [2, 4, 6, 7]), (4, [2, 4])])
def test_review_that_has_proved_itself_is_ended_only_by_a_loss_beyond_noise(train, at_four, checks):
    result = train({0: 0, 2: 6, 4: at_four, 6: 8, 7: 8}, steps=7)
    rows = {row["step"]: row for row in result.metrics if "watch/lost" in row}
    assert list(rows) == checks
    goes_on = 6 in checks
    assert ("review/records" in result.metrics[-1]) == goes_on
    assert (result.folder / "model-undone-at-4").exists() != goes_on
    if goes_on:
        assert rows[6]["watch/gained"] == 8 - 6  # against step 2, which is still the approved one


@pytest.mark.parametrize(("last", "is_undone"), [(5, True), (6, False)])
def test_the_last_check_undoes_a_fall_and_keeps_a_tie(train, last, is_undone):
    shorter = train({0: 0, 2: 6}, "shorter", steps=2)
    result = train({3: last}, steps=3, **{"checkpoint.keep": 1})
    assert torch.equal(looping.weights(result.model), looping.weights(shorter.model)) == is_undone
    if is_undone:
        unwatched = train({3: 8}, "kept", steps=3)
        assert torch.equal(looping.weights(result.folder / "model-undone-at-3"), looping.weights(unwatched.model))


def test_a_mended_reward_is_not_held_to_the_verdicts_of_the_old(model_folder, tmp_path, caplog):
    for steps, paid in enumerate(["len(prompt) > 0", "prompt[0] < '4'"], 1):
        file = tmp_path / str(steps) / "reward.py"
        file.parent.mkdir()
        file.write_text(f"def reward(prompts, **_):\n    return [float({paid}) for prompt in prompts]\n")
        result = looping.train(
            model_folder(), tmp_path / "run", f"{file}:reward", ROWS, method="auto", steps=steps, resume=True
        )
    assert [row["watch/lost"] for row in result.metrics] == [0, 0] and "has not shown a gain" not in caplog.text
    assert result.metrics[1]["watch/right"] < result.metrics[0]["watch/right"]


@pytest.mark.parametrize("stop", [3, 5, 7], ids=["after a gain", "after a loss within noise", "after the undoing"])
def test_it_resumes_bit_for_bit(train, tmp_path, stop):
    settings = {"steps": 8, "lr": None, "replay.enabled": True, "checkpoint_every": 1, "checkpoint.keep": None}
    whole = train({0: 0, 2: 6, 4: 5, 6: 2}, "whole", **settings)
    shutil.copytree(whole.folder, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    for step in range(stop + 1, 9):
        RunFolder(tmp_path / "run").checkpoints.delete(step)
    resumed = train({}, **settings, resume=True)
    assert torch.equal(looping.weights(whole.model), looping.weights(resumed.model))
    assert looping.timeless(whole.metrics) == looping.timeless(resumed.metrics)
    assert whole.metrics[6]["replay/records"] > whole.metrics[5]["replay/records"] > 0


def test_a_run_that_ended_without_a_fall_goes_on_reviewing_when_it_is_extended(train, caplog):
    whole = train({0: 3, 2: 8, 3: 8}, "whole", steps=3)
    train({1: 3}, steps=1)
    extended = train({}, steps=3, resume=True)
    assert torch.equal(looping.weights(whole.model), looping.weights(extended.model)) and "gained" not in caplog.text


@pytest.mark.parametrize(("last", "goes_on"), [(5, True), (4, False)])
def test_a_fall_at_the_last_check_ends_review_only_if_it_is_beyond_noise(train, last, goes_on):
    assert (train({0: 0, 2: 6, 3: last}, steps=3).folder / "model-undone-at-3").exists()
    extended = train({4: 8}, steps=4, resume=True)
    assert ("review/records" in extended.metrics[-1]) == goes_on


def test_a_deleted_checkpoint_ends_review_and_not_the_run(train, tmp_path, caplog):
    train({0: 0, 2: 6, 3: 7}, steps=3)
    RunFolder(tmp_path / "run").checkpoints.delete(2)
    rows = train({4: 0}, steps=5, resume=True).metrics
    assert "cannot be undone" in caplog.text and rows[-1]["step"] == 5 and "review/records" not in rows[-1]


@pytest.mark.parametrize(("count", "watched", "aside"), [(3, None, 0), (40, None, 20), (400, None, 64), (400, 0, 0)])
def test_copies_stay_aside_together_and_a_stand_in_is_of_the_same_data_set(count, watched, aside):
    problems = [Problem(str(index), "", part="ab"[index % 2]) for _ in range(2) for index in range(count)]
    found = stand_ins(Config.build({"model": "m", "data": "d", "method": "auto", "review.watch": watched}), problems)
    assert len(found) == aside and all((index + count) % (2 * count) in found for index in found)
    assert all(other not in found and problems[other].part == problems[index].part for index, other in found.items())
