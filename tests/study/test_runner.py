import time

import forks
import psutil
import yaml
from looping import write_rows

from rollwise.cli import main

REWARD = """
import os, pathlib, time
def reward(completions, trainer_state):
    if trainer_state.global_step == 1 and len(completions) == 4:
        pathlib.Path({pid!r} + ".new").write_text(str(os.getpid()))
        os.rename({pid!r} + ".new", {pid!r})
        time.sleep(600)
    return [len(text) for text in completions]
"""


def test_a_killed_study_leaves_no_run_training(model_folder, tmp_path):
    pid = tmp_path / "pid"
    (tmp_path / "own.py").write_text(REWARD.format(pid=str(pid)))
    base = {"model": model_folder(), "data": write_rows(tmp_path / "d.jsonl"), "reward": f"{tmp_path}/own.py:reward"}
    base |= {"max_tokens": 2, "prompts": 2, "samples": 2, "eval": {"holdout": 3}, "engine.device": "cpu"}
    study = {"base": base, "arms": {"grpo": {"lr": 1e-3}}, "budget": {"tokens": 9000}, "seeds": [0]}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    arguments = ["compare", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out")]
    process = forks.start(main, arguments, log=tmp_path / "log.txt")  # the study starts its own fork server there
    try:
        while not pid.exists():
            assert process.is_alive(), (tmp_path / "log.txt").read_text()
            time.sleep(0.1)
        run = psutil.Process(int(pid.read_text()))
    finally:
        process.kill()
        process.join()
    _, alive = psutil.wait_procs([run], 120)
    for each in alive:
        each.kill()
    assert not alive
    assert [path.name for path in tmp_path.glob("out/runs/grpo/seed-0/checkpoints/step-*")] == ["step-000001"]
