"""Each family, stored as its makers store it, through the real loop: against the stock model on flat sequences."""

import json

import families
import looping
import pytest
import tiny
import torch
from families import BY_TYPE

from rollwise.backends.kv_cache import PAGE
from rollwise.inference.startup import load_policy
from rollwise.models.memory import GIB
from rollwise.models.settings import EngineSettings

pytestmark = pytest.mark.usefixtures("no_report")

RECENT = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "granitemoehybrid", "gemma4", "gpt_oss"]
ROWS = [{"prompt": f"what is the sum of the numbers {a} and {b}?"} for a in range(2) for b in range(2)]


def assert_alike(found, expected, gradients):
    """The first half of the gradients are of the run that was `found`."""
    for row, other in zip(found.metrics, expected.metrics, strict=True):
        assert (row["reward"], row["tokens/generated"]) == (other["reward"], other["tokens/generated"])
        assert row["entropy"] == pytest.approx(other["entropy"], abs=1e-3)
    assert len(gradients) == 2 * len(found.metrics)
    assert tiny.relative_error(*torch.stack(gradients).chunk(2)) < 1e-3


@pytest.mark.parametrize("model_type", BY_TYPE)
def test_it_takes_its_path_and_a_step_with_lora_is_the_stock_models(tmp_path, monkeypatch, caplog, model_type):
    model = BY_TYPE[model_type].save(tmp_path / "model")
    gradients = looping.watch_gradients(monkeypatch)
    settings = {"steps": 1, "prompts": 2, "max_tokens": 4, "lora.rank": 2}
    found = looping.train(model, tmp_path / "own", **settings)
    kernels = json.loads((found.folder / "run.json").read_text())["kernels"]
    path = "flat" if "flat path" in caplog.text else "fused" if "fused" in kernels else "tree"
    assert path == BY_TYPE[model_type].path and "start-up check" not in caplog.text
    assert_alike(found, looping.train(model, tmp_path / "flat", **settings, **{"engine.flat": True}), gradients)


@pytest.mark.parametrize("model_type", RECENT)
def test_forks_merges_evictions_and_a_resume_change_nothing(tmp_path, monkeypatch, model_type):
    model = BY_TYPE[model_type].save(tmp_path / "model")
    layers = load_policy(model, EngineSettings(device="cpu", kernels="torch")).backend.layers
    cache = 4 * PAGE * layers.bytes_per_token(torch.float32) * (2 if layers.states else 1)
    gradients = looping.watch_gradients(monkeypatch)
    settings = {"data": ROWS, "prompts": 2, "method": "tree", "graph.schedule": [3, 2], "graph.edge_tokens": 3}
    settings |= {"max_tokens": 6, "sampling.temperature": 0.3, "lr": 1e-4, "reward": by_last_token}
    tight = settings | {"engine.cache_gb": cache / GIB}
    looping.train(model, tmp_path / "own", **tight, steps=1)
    found = looping.train(model, tmp_path / "own", **tight, steps=2, resume=True)
    expected = looping.train(model, tmp_path / "flat", **settings, steps=2, **{"engine.flat": True})
    assert_alike(found, expected, gradients)
    last = found.metrics[-1]
    assert last["evictions"] and last["tokens/decoded"] < last["tokens/generated"]
    assert last["tokens/learner"] < expected.metrics[-1]["tokens/learner"] / 2


def by_last_token(completion_ids, **_):
    return [float(ids[-1] % 2) for ids in completion_ids]


def test_the_table_is_what_these_tests_cover():
    assert families.PAGE.read_text("utf-8") == families.page(), "run: make docs"
