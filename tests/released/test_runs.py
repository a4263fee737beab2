"""Each method still does to a tiny model what the release did. `pinning.py` wrote the figures."""

import json
from fnmatch import fnmatch

import pinning
import pytest
import tiny
import torch
from unmerged import unmerged

from rollwise.training.metrics import METRICS

PINNED = json.loads(pinning.FILE.read_bytes())
DESCRIBED = [key for group in METRICS.values() for key in group]
WORK = ("tokens/learner", "tokens/backward", "tokens/prefilled")  # which merging lessens


def assert_close(now, then):
    assert now["losses"] == pytest.approx(then["losses"], rel=1e-2, abs=1e-4)
    assert {key: now["last_step"][key] for key in then["last_step"]} == pytest.approx(
        then["last_step"], rel=1e-2, abs=1e-4
    )
    assert tiny.relative_error(torch.tensor(now["movement"]), torch.tensor(then["movement"])) < 1e-2


@pytest.mark.chart_layout
@pytest.mark.parametrize("name", pinning.RUNS)
def test_a_method_gives_the_pinned_losses_metrics_and_weights(name, model_folder, tmp_path):
    then = PINNED["runs"][name]
    with unmerged():
        now = pinning.pin(name, model_folder(), tmp_path)
    metrics = {key: now["last_step"][key] for key in then["last_step"]}
    assert [key for key in now["last_step"] if not any(fnmatch(key, known) for known in DESCRIBED)] == []
    assert set(then["stored"]) - {"controller"} <= set(now["stored"])  # only EFRame has one
    assert_close(now, then)
    rounds_alike = pinning.machine() == PINNED["machine"] and "agent" not in name  # agents' batches follow the clock
    if rounds_alike:
        assert (now["losses"], metrics, now["weights"]) == (then["losses"], then["last_step"], then["weights"])


@pytest.mark.parametrize("name", pinning.RUNS)
def test_merging_changes_only_its_rounding_and_its_work(name, model_folder, tmp_path):
    then = PINNED["runs"][name]
    now = pinning.pin(name, model_folder(), tmp_path)
    assert all(now["last_step"][key] <= then["last_step"][key] for key in WORK)
    assert_close(now, then | {"last_step": {k: v for k, v in then["last_step"].items() if k not in WORK}})
