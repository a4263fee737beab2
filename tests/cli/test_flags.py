import argparse

import pytest

from rollwise.cli import normalise
from rollwise.cli.flags import add_flags, given
from rollwise.config.config import Config


@pytest.mark.parametrize(
    ("typed", "settings"),
    [
        ("recipe.yaml", {}),
        ("--seed 0", {"seed": "0"}),
        ("--system null --log.to null --reward null", {"system": None, "log.to": None, "reward": None}),
        ("--replay.enabled --explore.enabled false", {"replay.enabled": True, "explore.enabled": "false"}),
        ("--resume recipe.yaml", {"resume": True}),
        ("--graph.schedule 5,2 --graph.schedule [3]", {"graph.schedule": ["5", "2", "3"]}),
        ("--reward a,b.py:f --reward math", {"reward": ["a,b.py:f", "math"]}),
        ("--chat.args a=x,y --chat.args b=false", {"chat.args": {"a": "x,y", "b": False}}),
        ("--max_tokens 3 --out=my_run", {"max_tokens": "3", "out": "my_run"}),
        (
            "--algorithm.per-token -2 --algorithm.on --algorithm.b=x",
            {"algorithm": {"per_token": -2, "on": True, "b": "x"}},
        ),
    ],
)
def test_only_the_flags_that_were_typed_become_settings(typed, settings):
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe", nargs="?")
    add_flags(parser, Config)
    assert given(parser.parse_args(list(normalise(typed.split())))) == settings
