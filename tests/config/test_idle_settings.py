"""No setting is silently without effect."""

from pathlib import Path

import looping
import pytest

from rollwise import RollwiseError, evaluate
from rollwise.config.config import Config, read_recipe
from rollwise.config.idle import warn_of_idle_settings
from rollwise.migrations import migrate_recipe

RECIPES = sorted(Path(__file__).parents[2].glob("recipes/*.yaml"))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_the_recipes_have_no_idle_setting(recipe, caplog):
    warn_of_idle_settings(Config.build({}, read_recipe(recipe)))
    assert not caplog.text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"graph.summary_tokens": 9}, "graph.enabled is false"),
        ({"graph.summary_tokens": 9, "method": "graphpo"}, "graph.state is not summary"),
        ({"graph.pooling": 0.1, "method": "tree"}, "graph.state is none"),
        ({"loss.clip_low": 0.1, "method": "sft"}, "method is sft"),
        ({"lora.alpha": 8}, "lora.rank is not set"),
        ({"engine.max_rows": 8, "vllm.urls": ["http://127.0.0.1/?key=secret"]}, "vllm.urls is set"),
        ({"filter.rule": "code"}, "filter.enabled is false"),
        ({"filter.rule": "code", "rehearse.enabled": True}, None),
        ({"replay.max_gb": 1}, "replay.enabled is false"),
        ({"replay.max_gb": 1, "method": "auto"}, None),
    ],
)
def test_an_idle_setting_is_named_once_with_its_reason(settings, warning, caplog):
    warn_of_idle_settings(Config.build({"model": "-", "data": "-"} | settings))
    assert caplog.messages == ([f"{next(iter(settings))} will have no effect, since {warning}."] if warning else [])


@pytest.mark.parametrize("method", ["repo", "eframe", "auto"])
def test_a_stored_run_keeps_the_bound_on_its_buffer(method):
    stored = Config.build({"model": "-", "data": "-", "method": method}).plain()
    stored |= {"replay.max_gb": 3, "rehearse.max_gb": 0.5, "imitate.max_gb": 9, "review.max_gb": 1}
    bound = Config.build({}, migrate_recipe(stored, 1)).replay.max_gb
    assert bound == {"repo": 3, "eframe": 0.5, "auto": 1}[method]


def test_sources_that_bring_their_own_layout_say_so(model_folder, tmp_path, caplog):
    evaluate(model_folder(), "generated:words,count=2", max_tokens=1, dataset={"split": "train"})
    assert "dataset.split will have no effect on generated:words" in caplog.text
    with pytest.raises(RollwiseError, match="names a benchmark"):
        looping.train(model_folder(), tmp_path, data="gsm8k")


def test_settings_for_work_that_is_not_done_are_refused():
    with pytest.raises(RollwiseError, match="nothing to evaluate on"):
        Config.build({"model": "-", "data": "-", "eval.max_tokens": 9, "eval.holdout": None})
    with pytest.raises(RollwiseError, match="only samples"):
        evaluate("-", "-", engine={"shard": True})
