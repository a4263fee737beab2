"""No setting is silently without effect."""

from pathlib import Path

import looping
import pytest

from rollwise import RollwiseError, evaluate
from rollwise.config.config import Config, read_recipe
from rollwise.config.idle import warn_of_idle_settings

RECIPES = sorted(Path(__file__).parents[2].glob("recipes/*.yaml"))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_the_recipes_have_no_idle_setting(recipe, caplog):
    warn_of_idle_settings(Config.build({}, read_recipe(recipe)))
    assert not caplog.text


@pytest.mark.parametrize(
    ("key", "value", "method"),
    [("graph.summary_tokens", 9, "graphpo"), ("graph.pooling", 0.1, "tree"), ("filter.rule", "code", "grpo")],
)
def test_an_idle_setting_is_named_once(key, value, method, caplog):
    warn_of_idle_settings(Config.build({"model": "-", "data": "-", "method": method, key: value}))
    assert [message.split(",")[0] for message in caplog.messages] == [f"{key} will have no effect"]


def test_sources_that_bring_their_own_layout_say_so(model_folder, tmp_path, caplog):
    evaluate(model_folder(), "generated:words,count=2", max_tokens=1, dataset={"split": "train"})
    assert "dataset.split will have no effect on generated:words" in caplog.text
    with pytest.raises(RollwiseError, match="names a benchmark"):
        looping.train(model_folder(), tmp_path, data="gsm8k")


def test_settings_for_work_that_is_not_done_are_refused():
    with pytest.raises(RollwiseError, match="nothing to evaluate on"):
        Config.build({"model": "-", "data": "-", "eval.max_tokens": 9})
    with pytest.raises(RollwiseError, match="only samples"):
        evaluate("-", "-", engine={"shard": True})
