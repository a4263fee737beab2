"""How many of an evaluation's problems a run had for training."""

import os
from collections.abc import Sequence
from typing import Any

from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.sets import overlap, split_problems
from rollwise.data.settings import DataSettings
from rollwise.evaluation.origin import Origin, is_same_source


def count_trained_on(origin: Origin, data: Any, problems: Sequence[Problem]) -> int:
    """Only the same file or a generated task is looked into, since other data may be large or gone."""
    run = origin.config
    are_generated = all(isinstance(source, str) and source.startswith("generated:") for source in (run["data"], data))
    if not (are_generated or (is_same_source(run["data"], data) and os.path.isfile(data))):  # noqa: PTH113
        return 0
    layout = DataSettings.read({key: run[f"dataset.{key}"] for key in DataSettings.model_fields})
    read = load_problems(run["data"], layout)
    training, _ = split_problems(read, run["eval.holdout"] or 0, run["eval.seed"], run["eval.by_wording"])
    taken_out = set(origin.record["taken_out"])
    return overlap([problem for place, problem in enumerate(training) if place not in taken_out], problems)
