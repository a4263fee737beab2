"""The learning rate of a run that is given none."""

import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import looping
import pytest
import tiny
import torch
from torch import nn
from transformers import AutoTokenizer

from rollwise.backends.tolerances import BFLOAT16, FLOAT32
from rollwise.config.config import Config
from rollwise.learner.optimizer import Optimizer
from rollwise.learner.rate import AutoRate, Movement, RateControl, token_kl

pytestmark = pytest.mark.usefixtures("no_report")

SHORT = AutoRate(factor=1.0, updates=50, prompts=8)
SFT = {"method": "sft", "samples": 1, "dataset.completion": "answer", "chat.template": "none"}


def train(model, out, **settings):
    return looping.train(model, out, **{"lr": None, "samples": 8} | settings)


def rates(lr, moved, weights=135e6, surprise=0.5, tolerance=FLOAT32, count=60):
    """Of a policy that an update moves by `moved(rate, number of the update)`."""
    model = nn.Linear(int(weights), 1, bias=False, device="meta")
    backend = SimpleNamespace(tolerance=lambda policy: tolerance)
    control = RateControl(SimpleNamespace(model=model, adapter=None, backend=backend))
    found = []
    for update in range(count):
        found.append(control.of(lr))
        control.observe(lr, Movement(moved(found[-1], update), surprise) if control.is_due(lr) else None)
    return found


def test_a_policy_that_moves_tenfold_as_easily_gets_a_tenth_of_the_rate_from_its_second_update():
    usual = rates(SHORT, lambda rate, _: (rate / 1e-4) ** 2)
    touchy = rates(SHORT, lambda rate, _: (rate / 1e-5) ** 2)
    assert touchy[1:] == pytest.approx([rate / 10 for rate in usual[1:]])
    assert 0.005 < (usual[-1] / 1e-4) ** 2 < 0.03


def test_long_runs_few_prompts_and_sure_policies_get_lower_rates():
    def settled(lr, surprise=0.5):
        return rates(lr, lambda rate, _: (rate / 1e-4) ** 2, surprise=surprise)[-1]

    quartered = [settled(replace(SHORT, updates=200)), settled(replace(SHORT, prompts=2)), settled(SHORT, 0.125)]
    assert quartered == pytest.approx([settled(SHORT) / 2] * 3, rel=1e-3)


def test_a_policy_that_no_longer_moves_does_not_drive_the_rate_up():
    assert max(rates(SHORT, lambda *_: 0.0, count=500)) < 5e-5


def test_the_rate_recovers_from_one_wild_measurement():
    calm = rates(SHORT, lambda rate, _: (rate / 1e-4) ** 2)
    shaken = rates(SHORT, lambda rate, update: 1 if update == 8 else (rate / 1e-4) ** 2)
    assert calm[-1] / 4 < min(shaken) < calm[-1] / 2
    assert shaken[-1] == pytest.approx(calm[-1], rel=0.01)


@pytest.mark.parametrize(("weights", "updates"), [(1.5e9, 4000), (7e9, 1000), (7e10, 1000), (7e9, 100_000)])
@pytest.mark.parametrize("measured", [0, 5e-4])  # nothing, or only rounding
def test_long_runs_of_large_models_end_near_the_published_rate(weights, updates, measured):
    lr = AutoRate(factor=1.0, updates=updates, prompts=64)
    assert 1e-6 <= rates(lr, lambda *_: measured, weights, tolerance=BFLOAT16)[-1] < 2e-6


def test_the_divergence_is_exact_between_two_tokens_and_a_lower_bound_among_more():
    generator = torch.Generator().manual_seed(0)
    for size in (2, 9):
        before, after = torch.randn(2, 50, size, generator=generator).log_softmax(-1)
        whole = (before.exp() * (before - after)).sum(-1, keepdim=True)
        found = token_kl(before, after)
        assert (found > -1e-6).all()
        assert torch.allclose(found, whole, atol=1e-5) if size == 2 else (found < whole).all()
    assert token_kl(torch.tensor([0.0, -90, 0]), torch.tensor([0.0, -1, -90])).isfinite().all()


def test_the_movement_is_that_of_the_stock_model_and_is_on_the_ledger(model_folder, tmp_path):
    rows = [{"prompt": "12+", "answer": "345"}, {"prompt": "7+", "answer": "98"}]
    result = train(model_folder(), tmp_path, data=rows, steps=1, **SFT, **{"engine.batch_tokens": 7})
    models = [tiny.stock_model(folder) for folder in (model_folder(), result.model)]
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    moved = []
    for row in rows:
        prompt = tokenizer.encode(row["prompt"])
        answer = torch.tensor([*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id])
        inputs = torch.tensor([prompt + answer.tolist()[:-1]])
        logprobs = [model(inputs).logits[0, -len(answer) :].log_softmax(-1).detach() for model in models]
        moved.append(token_kl(*(own.gather(1, answer[:, None]) for own in logprobs)))
    (line,) = result.metrics
    assert line["updates/kl"] == pytest.approx(float(torch.cat(moved).mean()), rel=0.01)
    assert line["tokens/learner"] == 2 * line["tokens/backward"]


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 2, "optim.mini_batches": 2}, SFT], ids=["all", "lora", "sft"])
def test_a_run_steps_at_the_rate_that_it_logs_and_resumes_exactly(model_folder, tmp_path, monkeypatch, settings):
    settings = settings | {"steps": 6, "checkpoint_every": 2, "checkpoint.keep": None, "resume": True}
    unbroken = train(model_folder(), tmp_path / "unbroken", **settings)
    shutil.copytree(unbroken.folder, tmp_path / "broken", ignore=shutil.ignore_patterns("model", "step-00000[46]"))
    taken, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, lr: (taken.append(lr), step(self, lr)))
    resumed = train(model_folder(), tmp_path / "broken", **settings)
    assert looping.timeless(resumed.metrics) == looping.timeless(unbroken.metrics)
    assert looping.weights(resumed.model).equal(looping.weights(unbroken.model))
    assert {row["learning_rate"] for row in resumed.metrics[2:]} <= set(taken)
    assert "updates/kl" not in resumed.metrics[-1]


def test_a_given_rate_is_constant_and_measures_nothing(model_folder, tmp_path):
    for row in train(model_folder(), tmp_path, lr=1e-3, steps=2).metrics:
        assert row["learning_rate"] == 1e-3
        assert row["tokens/learner"] == row["tokens/backward"] > 0
        assert "updates/kl" not in row


@pytest.mark.parametrize("settings", [{"stop.tokens": 700}, SFT | {"stop.compute": 400}], ids=["tokens", "compute"])
def test_the_length_may_be_a_budget(model_folder, tmp_path, settings):
    by_budget = [row["learning_rate"] for row in train(model_folder(), tmp_path / "budget", **settings).metrics]
    in_steps = {key: value for key, value in settings.items() if "stop." not in key} | {"steps": len(by_budget)}
    by_steps = [row["learning_rate"] for row in train(model_folder(), tmp_path / "steps", **in_steps).metrics]
    assert abs(math.log(sum(by_budget) / sum(by_steps))) < math.log(2)


def test_the_schedule_falls_unless_a_rate_or_a_schedule_is_given():
    def schedule(**given):
        return Config.build({"model": "m", "data": "d", **given}).optim.schedule

    assert [schedule(), schedule(lr=1e-5), schedule(optim={"schedule": "cosine"})] == ["linear", "constant", "cosine"]
