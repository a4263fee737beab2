import numpy as np
import pytest
import scipy.stats
from looping import ROWS, train

from rollwise.study.statistics import Curves, beyond_noise, cost_to_target, estimate


def test_the_interval_is_students_and_one_seed_has_none():
    values = [0.3, 0.5, 0.4, 0.7]
    assert estimate(values)[1:] == pytest.approx(tuple(scipy.stats.ttest_1samp(values, 0).confidence_interval()))
    assert estimate([0.3]) == (0.3, None, None) and beyond_noise({"a": np.array([0.9])}) == set()


@pytest.mark.parametrize("arms", [1, 18])
def test_equal_arms_are_called_different_within_the_level_however_many_there_are(arms):
    rng, trials = np.random.default_rng(0), 3000 // arms + 200
    alarms = 0
    for _ in range(trials):
        baseline, *others = rng.binomial(256, rng.normal(0.5, 0.02, (1 + arms, 5))) / 256
        alarms += bool(beyond_noise({str(i): other - baseline for i, other in enumerate(others)}))
    assert 0 < alarms <= scipy.stats.binom.ppf(0.99, trials, 0.05)


def test_real_runs_of_one_method_are_called_different_within_the_level(model_folder, tmp_path):
    held_out = {"data": ROWS[:4], "samples": 32, "temperature": 1}
    runs = [
        train(model_folder(), tmp_path / str(seed), data=ROWS[4:], steps=4, max_tokens=1, seed=seed, eval=held_out)
        for seed in range(16)
    ]
    finals, rng = [run.metrics[-1]["eval/accuracy"] for run in runs], np.random.default_rng(0)
    differences = [np.subtract(*rng.permutation(finals)[:10].reshape(2, 5)) for _ in range(1000)]
    assert len(set(finals)) > 5
    assert sum(bool(beyond_noise({"twin": each})) for each in differences) <= scipy.stats.binom.ppf(0.99, 1000, 0.05)
    assert sum(bool(beyond_noise({"twin": each + 4 * np.std(finals)})) for each in differences) > 900


def curves(rng, speed, noise=0.01):
    costs = np.linspace(0, 100, 11)
    runs = [0.2 + 0.5 * (1 - np.exp(-costs * speed * rng.lognormal(0, 10 * noise) / 80)) for _ in range(5)]
    return Curves.of([(costs, run + rng.normal(0, noise, 11) * (costs > 0)) for run in runs])


def test_a_savings_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    savings = [cost_to_target(curves(rng, 2), curves(rng, 1), 0.8, as_saving=True) for _ in range(300)]
    assert np.median([saving for saving, _, _ in savings]) == pytest.approx(2, rel=0.03)
    assert 270 <= sum(low <= 2 <= high for _, low, high in savings) < 300


def test_there_is_no_saving_without_reaching_a_target_or_without_one():
    rng = np.random.default_rng(0)
    baseline = curves(rng, 1)
    assert cost_to_target(baseline, baseline, 1, as_saving=True) == (1, 1, 1)
    assert cost_to_target(curves(rng, 0.2), baseline, 0.8, as_saving=True) is None
    assert cost_to_target(baseline, curves(rng, 0, noise=0), 0.8, as_saving=True) is None
