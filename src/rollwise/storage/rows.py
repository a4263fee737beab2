"""What readers rely on in each kind of stored row. A row without it is damaged. Any row may hold more."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
Rows = Sequence[Row]

_NUMBER = (int, float)
_TOKENS = ("generated", "discarded", "summary", "prefilled", "trained", "replayed", "learner", "backward")
_STEP = ("step_time", *(f"tokens/{kind}" for kind in _TOKENS))
_EVALUATION = ("eval/accuracy", "eval/low", "eval/high", "eval/problems", "eval/mean_length")
_EDGE = {"parent": int, "state": int | None, "text": str, "advantage": _NUMBER, "correct": object}
_RESPONSE = {"index": int, "sample": int, "prompt": (str, list), "answer": object, "response": str}
_RESPONSE |= {"truncated": bool, "token_ids": list}


def is_training(row: Row) -> bool:
    return "step_time" in row


def is_evaluation(row: Row) -> bool:
    return "eval/accuracy" in row and not is_training(row)


def is_metrics(row: Row) -> bool:
    seconds = [key for key in row if key.startswith("seconds/")]
    sampled = ["entropy"] if row.get("tokens/generated") else []
    needed = dict.fromkeys(_EVALUATION if is_evaluation(row) else (*_STEP, *seconds, *sampled), _NUMBER)
    return _has(row, {"step": int, **needed}) and all(value is None or _is_finite(value) for value in row.values())


def is_sample(row: Row) -> bool:
    kinds = {"step": int, "prompt": (str, list), "response": str, "reward": int | float | None, "correct": object}
    return _has(row, kinds) and (isinstance(row["prompt"], str) or all(map(_is_message, row["prompt"])))


def is_graph(row: Row) -> bool:
    if not _has(row, {"step": int, "prompt": str, "edges": list}) or not row["edges"]:
        return False
    return all(_has(edge, _EDGE) and -1 <= edge["parent"] < place for place, edge in enumerate(row["edges"]))


def is_response(row: Row) -> bool:
    return _has(row, _RESPONSE)


def _is_finite(value: object) -> bool:
    return isinstance(value, _NUMBER) and abs(value) <= sys.float_info.max


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content", ""), str | list)


def _has(row: object, kinds: Mapping[str, Any]) -> bool:
    return isinstance(row, dict) and all(key in row and isinstance(row[key], kind) for key, kind in kinds.items())
