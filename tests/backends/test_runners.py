"""A runner's twin of the model."""

import pytest
import torch
from looping import train

from rollwise.backends.cpu import runners
from rollwise.backends.stock.runner import StockRunner


@pytest.mark.parametrize("engine", [{"dtype": "bfloat16"}, {"kernels": "onednn"}])
def test_one_twin_serves_every_rollout_with_the_latest_weights(model_folder, tmp_path, monkeypatch, engine):
    if engine.get("kernels") and not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch has no oneDNN here")
    twins, prefill = [], StockRunner.prefill

    def watched(self, spans):
        if self.policy.version:  # past the start-up check
            twin, own = self._twin.lm_head, self.policy.model.lm_head
            x = torch.ones(1, own.in_features)
            assert type(own) is torch.nn.Linear and "forward" not in vars(own) and twin is not own
            assert twin(x).float().allclose(own(x), atol=0.05)
            twins.append(twin)
        prefill(self, spans)

    monkeypatch.setattr(runners, "SMALLEST", 0)
    monkeypatch.setattr(StockRunner, "prefill", watched)
    train(model_folder(), tmp_path, steps=3, lr=2e-2, engine=engine, eval={"holdout": 2})
    assert len(twins) >= 3 and len(set(twins)) == 1
