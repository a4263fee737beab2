"""`examples/trl_project.py`, and the TRL script that it was."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from looping import weights

from rollwise.storage.files import Journal

EXAMPLE = (Path(__file__).parents[2] / "examples/trl_project.py").read_text("utf-8")


@pytest.fixture(autouse=True)
def _where_the_models_name_is_a_folder(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder(), "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_it_was_a_trl_script_five_lines_ago():
    original, changes = re.subn(r"(?m)^.*  # was: ?", "", EXAMPLE)
    assert changes <= 5 and "rollwise" not in original
    exec(original, names := {})
    assert 0 < names["trainer"].state.global_step < 40 and Path("trained/adapter_model.safetensors").exists()


def test_it_trains_the_adapter_with_both_rewards_and_stops_early(model_folder):
    exec(EXAMPLE, {})
    rows = Journal(Path("runs/project/metrics.jsonl")).read()
    assert {"rewards/sum_reward/mean", "rewards/spelling_reward/mean"} <= {key for row in rows for key in row}
    rewards = [row["eval/reward"] for row in rows if row["step"] and "eval/reward" in row]
    assert rows[-1]["step"] < 40 and rewards.index(max(rewards)) == len(rewards) - 3  # two more than the best
    assert weights("trained").equal(weights("runs/project/model"))
    before, after = (tiny.stock_model(folder).state_dict() for folder in (model_folder(), "trained"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "v_proj"}
