"""Mistakes in a user's own algorithm that would otherwise train something else, or resume to something else."""

import contextlib
import difflib
import inspect
import logging
import numbers
import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.algorithms.batch import Batch
from rollwise.algorithms.checks import checked_state
from rollwise.algorithms.grpo import GRPO
from rollwise.errors import RollwiseError
from rollwise.settings import Settings

log = logging.getLogger(__name__)

HOOKS = [name for name, _ in inspect.getmembers(GRPO, inspect.isfunction) if not name.startswith("_")]
_UNSAVED = "unsaved_state"  # in a checkpoint that lacks what the algorithm had remembered
_DATA = (numbers.Number, str, np.ndarray, np.generic, list, tuple, dict, set, deque)
_FROM_PEERS = {"compute_loss": "loss", "compute_advantage": "advantages", "compute_advantages": "advantages"}


def overridden(method: type[GRPO]) -> list[str]:
    return [hook for hook in HOOKS if getattr(method, hook) is not getattr(GRPO, hook)]


def check_class(method: type[GRPO]) -> None:
    name = method.__name__
    hooks = overridden(method)
    if not (isinstance(method.Settings, type) and issubclass(method.Settings, Settings)):
        raise RollwiseError(f"{name}.Settings must derive from rollwise.GRPO.Settings.")
    if not isinstance(inspect.getattr_static(method, "loss"), staticmethod | classmethod):
        raise RollwiseError(f"{name}.loss must be a @staticmethod that takes (tokens, config).")
    if ("state_dict" in hooks) != ("load_state_dict" in hooks):
        raise RollwiseError(f"{name} needs both state_dict and load_state_dict, and has only one.")


def warn_of_likely_mistakes(method: type[GRPO]) -> None:
    hooks = overridden(method)
    if "remember" in hooks and "state_dict" not in hooks:
        log.warning("%s has `remember` and no `state_dict`, so its run may not resume.", method.__name__)
    for name, _ in inspect.getmembers(method, inspect.isfunction):
        meant = [_FROM_PEERS[name]] if name in _FROM_PEERS else difflib.get_close_matches(name, HOOKS, 1, 0.8)
        if meant and meant[0] not in hooks and name not in HOOKS and not name.startswith("_"):
            log.warning("%s.%s is no hook, so it is not called. Did you mean `%s`?", method.__name__, name, meant[0])


class StateWatch:
    """Checks in each step that the state which a checkpoint would hold is that of whole steps."""

    def __init__(self, algorithm: GRPO) -> None:
        self._algorithm = algorithm
        method = type(algorithm)
        self._saves = "state_dict" in overridden(method)
        self._warned = "remember" in overridden(method)
        if hidden := [hook for hook in HOOKS if hook in vars(algorithm)]:
            raise RollwiseError(f"{method.__name__} sets `self.{hidden[0]}`, which hides a hook. Use another name.")
        self._before = self._snapshot()
        self._has_unsaved_state = False

    def begin_step(self) -> None:
        self._before = self._snapshot()

    def remember(self, batch: Batch) -> None:
        """Call the algorithm's hook, and see whether it changes something that no checkpoint will hold."""
        is_watched = not (self._saves or self._has_unsaved_state)
        before = _pickled_data(self._algorithm) if is_watched else {}
        self._algorithm.remember(batch)
        if is_watched:
            self._has_unsaved_state = _pickled_data(self._algorithm) != before

    def state_dict(self) -> dict[str, Any]:
        return {_UNSAVED: 1} if self._has_unsaved_state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if _UNSAVED in state and not self._saves:
            raise RollwiseError(
                f"{type(self._algorithm).__name__} changes its attributes in `remember` and has no `state_dict`, so "
                "the checkpoint lacks them. Give it `state_dict` and `load_state_dict`. To go on without what it "
                "had remembered, let the latter accept a state that lacks it."
            )

    def check_unchanged(self) -> None:
        """Call it just before `remember`."""
        now = self._snapshot()
        changed = [key for key in now if not np.array_equal(now[key], self._before.get(key, []), equal_nan=True)]
        name = type(self._algorithm).__name__
        if changed and self._saves:
            raise RollwiseError(
                f"{name} changed '{changed[0]}' before `remember`. A step may be abandoned until then, and would count "
                "twice after a resume. Change it in `remember`."
            )
        if changed and not self._warned:
            self._warned = True
            log.warning("%s changes `%s` and has no `state_dict`, so a resumed run would forget.", name, changed[0])

    def _snapshot(self) -> dict[str, NDArray[Any]]:
        if self._saves:
            state = checked_state(self._algorithm.state_dict())
        else:
            state = {name: value for name, value in vars(self._algorithm).items() if _is_numeric(value)}
        return {name: np.array(value) for name, value in state.items()}


def _pickled_data(algorithm: GRPO) -> dict[str, bytes | None]:
    """Its attributes that are numbers, texts, arrays or containers."""
    data: dict[str, bytes | None] = {}
    for name, value in vars(algorithm).items():
        if isinstance(value, _DATA):
            data[name] = None
            with contextlib.suppress(Exception):  # a container may hold anything
                data[name] = pickle.dumps(value)
    return data


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
