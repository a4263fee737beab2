"""Calling users' reward functions, and calling them again after an outage or a time-out."""

import traceback
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import tenacity

from rollwise.execution import jobs
from rollwise.execution.executor import Call, Executor
from rollwise.execution.faults import Failure, Overrun
from rollwise.rewards.base import Failed
from rollwise.rewards.settings import RewardSettings

_ASYNC_CONCURRENCY = 32
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


class Caller:
    def __init__(self, settings: RewardSettings) -> None:
        self._seconds = settings.timeout
        self._concurrency = settings.concurrency
        self._retries = settings.retries
        self._executor: Executor | None = None

    def close(self) -> None:
        """End the calls that another thread is waiting for."""
        if self._executor:
            self._executor.close()

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Each call's result, or `Failed`. Those that are worth another try are repeated together."""
        results: dict[int, Any] = {}

        def attempt() -> list[Failure]:
            due = [index for index in range(len(calls)) if index not in results or _worth_retrying(results[index])]
            results.update(zip(due, self._run_once([calls[index] for index in due]), strict=True))
            return list(filter(_worth_retrying, results.values()))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=_pause,
            retry_error_callback=lambda state: None,
        )
        retrying(attempt)
        return [_as_reward(result) for result in results.values()]

    def _run_once(self, calls: Sequence[Call]) -> list[Any]:
        self._executor = executor = Executor(self._seconds, self._concurrency or _ASYNC_CONCURRENCY)
        with closing(executor):
            if len(calls) == 1 or self._concurrency in (None, 1):
                return executor.run_in_turn(calls)
            futures = [executor.submit(call) for call in calls]
            return [future.result() for future in futures]


def _as_reward(result: Any) -> Any:
    if not isinstance(result, Failure):
        return result
    if isinstance(result.error, Overrun):
        return Failed("timeout", f"{result} (--rewards.timeout).", by_response=_is_by_response(result))
    return as_failed(result)


def as_failed(failure: Failure) -> Failed:
    return Failed("error", _users_traceback(failure.error), by_response=_is_by_response(failure))


def _users_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == jobs.__file__:
        frames = frames.tb_next
    detail = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        detail += "\nThe reward, or code that it ran, called sys.exit()."
    return detail


def _is_by_response(failure: Failure) -> bool:
    """A response that makes its reward loop must not escape its penalty. A judge that is slow is not its fault."""
    return failure.kind == "error" or (isinstance(failure.error, Overrun) and failure.error.was_computing)


def _worth_retrying(result: Any) -> bool:
    return isinstance(result, Failure) and not _is_by_response(result)


def _pause(state: tenacity.RetryCallState) -> float:
    assert state.outcome is not None
    asked: float = max(failure.retry_after for failure in state.outcome.result())
    return min(max(tenacity.wait_exponential(_FIRST_PAUSE)(state), asked), _LONGEST_PAUSE)
