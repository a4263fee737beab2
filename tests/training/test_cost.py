"""The time and the disk that a dry run states."""

import looping
import pytest

from rollwise.config.config import Config
from rollwise.training.cost import Cost, Speed
from rollwise.training.job import prepare

SPEED = Speed(flops=1e6, bandwidth=1e12, itemsize=4)  # so slow that arithmetic is all that counts


def cost_of(model, **settings):
    given = looping.SMALL | {"model": model, "data": looping.ROWS, "reward": looping.starts_in_hex} | settings
    with prepare(Config.build(given)) as job:
        return Cost(job)


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 8, "checkpoint.keep": None}], ids=["full", "lora"])
def test_the_disk_is_what_a_run_takes(model_folder, tmp_path, settings):
    settings = settings | {"steps": 3, "checkpoint_every": 1}
    looping.train(model_folder(), tmp_path, **settings)
    taken = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert cost_of(model_folder(), **settings).disk(at_end=True) == pytest.approx(taken, rel=0.15)


def test_the_time_follows_the_work_and_the_stopping_rule(model_folder):
    def seconds(length=8, **settings):
        return cost_of(model_folder(), **settings).seconds(SPEED, length)

    weights = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64) + 32 * 54
    tokens = 10 * (2 + 4 * (4 + 4 * 8))  # prompts of six tokens share the first two
    assert seconds(steps=10) == pytest.approx(4 * 2 * weights * tokens / SPEED.flops, rel=0.1)
    assert seconds(**{"stop.tokens": 10 * 16 * 8}) == pytest.approx(seconds(steps=10))
    assert seconds(**{"stop.minutes": 3}) == pytest.approx(180)
    assert seconds(2, steps=10) < seconds(steps=10) < seconds(steps=10, eval={"holdout": 4})
