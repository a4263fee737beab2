"""The built-in path on one GPU. `make gpu` runs them."""

import looping
import nogpu
import numpy as np
import pytest
import tiny
import torch

from rollwise.inference.request import Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import extend, grow
from rollwise.tree import Segment, Term

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
GPU = {"engine.device": "cuda", "engine.cache_gb": 0.1}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1), ("float16", 0.02)])
@pytest.mark.parametrize(("family", "kernels"), [("qwen2", "triton"), ("mistral", "captured"), ("gemma2", "torch")])
def test_logprobs_and_gradient_equal_the_stock_models(model_folder, caplog, family, dtype, tolerance, kernels):
    if dtype == "bfloat16" and not nogpu.HAS_BFLOAT16:
        pytest.skip("this card has no bfloat16")
    settings = EngineSettings(device="cuda", dtype=dtype, kernels=kernels, cache_gb=0.1)
    policy, stock = load_policy(model_folder(family), settings, LoraSettings()), tiny.stock_model(model_folder(family))
    roots = [Segment(tiny.random_tokens(np.random.default_rng(n), n), key=n) for n in (1, 70, 600)]

    async def answers():
        return await extend([(root, Request(1, 50)) for root in roots for _ in range(4)])

    (segments,) = grow(sampler_for(policy, Truncation(), Ledger()), [answers()])
    expected = torch.cat([tiny.flat_logprobs(stock, segment) for segment in segments])
    assert np.abs(np.concatenate([s.logprobs for s in segments]) - expected.detach().numpy()).mean() < tolerance
    assert policy.backend.name == kernels and not caplog.text
    assert getattr(policy.backend, "flash", False) == (dtype == "bfloat16" and kernels != "torch")

    Learner(policy, LossSettings(), OptimSettings(), Truncation(), Ledger()).accumulate(
        [Term(s, 1, 1) for s in segments]
    )
    (-expected.sum()).backward()
    assert tiny.relative_error(tiny.gradient(policy.model).cpu(), tiny.gradient(stock)) < 2 * tolerance


@pytest.mark.parametrize("settings", [{"method": "repo"}, {"method": "eframe", "lora.rank": 4}, {"loss.kl": 0.01}])
def test_the_loop_learns(model_folder, tmp_path, settings):
    rows = looping.train(model_folder(), tmp_path, steps=30, lr=1e-2, samples=8, **GPU | settings).metrics
    assert np.mean([row["reward"] for row in rows[-5:]]) > rows[0]["reward"] + 0.2
