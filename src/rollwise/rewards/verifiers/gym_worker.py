"""Reasoning Gym's scorers, as a worker process calls them."""

import base64
import pickle
from typing import Any

import reasoning_gym

_datasets: dict[str, Any] = {}


def score(task: str, answer: str | None, pickled_entry: str) -> float:
    if answer is None:
        return 0.0
    entry = pickle.loads(base64.b64decode(pickled_entry))
    if task == "game_of_life_halting":  # its own scorer compares bool() of two texts, and so pays any answer
        return float(answer.lower() == entry["answer"].lower())
    options = entry.get("task_options", {})
    if (key := f"{task}{options}") not in _datasets:
        _datasets[key] = reasoning_gym.create_dataset(task, **options)
    try:
        return float(_datasets[key].score_answer(answer, entry))
    except ValueError:  # as prime_factorization's says that an answer is no number
        return 0.0
