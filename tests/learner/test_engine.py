"""A frozen model's log-probs from the engines of one process. Those from ranks are in tests/distributed."""

import pytest
import tiny

from rollwise.config.config import Config
from rollwise.distributed.async_engine import AsyncEngine
from rollwise.learner.engine import LocalEngine
from rollwise.learner.settings import WorkerSettings
from rollwise.ledger import Ledger


@pytest.fixture(scope="module")
def engine(model_folder):
    settings = {"device": "cpu", "kernels": "fused", "batch_tokens": 60}
    config = Config.build({"model": model_folder(), "data": "d", "engine": settings, "sampling.top_k": 3})
    return LocalEngine(WorkerSettings.part_of(config), config.objective, "none", Ledger())


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "mamba"])
def test_a_frozen_models_logprobs_equal_the_stock_models(engine, model_folder, family):
    tiny.assert_scores_as_stock(engine, model_folder(family))
    assert not engine.load_frozen(model_folder(family)).policy.trainable()


def test_one_step_ahead_their_cost_is_on_the_runs_ledger(engine, model_folder):
    ahead = AsyncEngine(engine, Ledger())
    engine.ledger.take_counts()
    tiny.assert_scores_as_stock(ahead, model_folder("qwen3"))
    assert ahead.ledger["tokens/teacher"] > 0 == engine.ledger["tokens/teacher"]
