"""What is said before a run about its replay, against what the run then does."""

import looping
import pytest
import yaml

from rollwise.cli import main

ROWS = [{"prompt": f"{a}+{b}"} for a in range(6) for b in range(6)]
IN_SWEEPS = {"method": "repo", "order.revisit": None}


@pytest.fixture
def compare(model_folder, tmp_path):
    def run(arm, budget, *flags):
        base = {"model": model_folder(), "data": looping.write_rows(tmp_path / "rows.jsonl", ROWS), "prompts": 4}
        base |= {"reward": "looping:starts_in_hex", "samples": 4, "max_tokens": 8, "eval": {"holdout": 4}}
        study = {"base": base, "arms": {"grpo": None, "other": arm}, "budget": budget, "seeds": [0]}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
        return main(["compare", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"), *flags])

    return run


@pytest.mark.parametrize(
    ("arm", "budget", "refusal"),
    [
        (IN_SWEEPS, {"tokens": 100}, "0% of this run will replay: it ends before step 9"),
        (IN_SWEEPS, {"compute": 384}, "only if answers have at most 3 tokens"),
        ({"method": "repo"}, {"tokens": 384}, None),
        ({"method": "repo"}, {"tokens": 2000}, None),
        ({"method": "eframe", "rehearse.every": 50}, {"tokens": 384}, "0% of this run will rehearse"),
    ],
)
def test_a_dry_run_refuses_an_arm_that_ends_before_its_stage_begins(compare, capsys, arm, budget, refusal):
    assert compare(arm, budget, "--dry-run") == (2 if refusal else 0)
    errors = capsys.readouterr().err
    assert "error: Arm 'other': " in errors and refusal in errors if refusal else "replay" not in errors


def test_no_run_starts_where_an_arm_cannot_replay(compare, tmp_path):
    assert compare(IN_SWEEPS, {"tokens": 100}) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "settings",
    [
        {"data": ROWS[:9]},
        {"data": ROWS, "order.revisit": 2, "replay.start_epoch": 3},
        {"data": None, "mixture": {"few": ROWS[:4], "many": ROWS[4:]}},
    ],
    ids=["sweeps", "revisits", "mixture"],
)
def test_replay_starts_at_the_step_that_was_said(model_folder, tmp_path, capsys, batches, settings):
    shape = {"method": "repo", "max_tokens": 1, "stop.tokens": 80, "log.quiet": False}
    looping.train(model_folder(), tmp_path, **shape | settings)
    first = next(step for step, batch in enumerate(batches, 1) if any(group.replayed for group in batch.groups))
    assert f"Replay starts at step {first}," in capsys.readouterr().out
