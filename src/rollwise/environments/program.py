"""An agent that is a program of the user's: it has its own loop, and calls the policy through OpenAI's protocol."""

import functools
import inspect
import logging
import math
import numbers
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from rollwise.data.problem import Problem
from rollwise.environments.base import Environment, columns_for
from rollwise.environments.session import Session
from rollwise.environments.settings import AgentSettings
from rollwise.errors import RollwiseError, import_extra
from rollwise.execution.faults import Failure
from rollwise.plugins import resolve

log = logging.getLogger(__name__)

_NAME = "agent.program"


class NeverCalled(Exception):
    """A program has ended without a reply of the policy's, so that there is nothing to train."""


class Program(Environment):
    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        self.calls.remedies["error"] = "Mend it, or have it catch the error and return a reward"
        self._function = resolve(settings.program or "", {})
        self._signature = inspect.signature(self._function)
        self._sessions: dict[str, Session] = {}
        self._reported: set[type] = set()
        import_extra("starlette", "program")
        import_extra("uvicorn", "program")
        from rollwise.environments.endpoint import Endpoint

        self._endpoint = Endpoint(self._sessions)

    def introduce(self, problem: Problem) -> Problem:
        place = problem.where or "a row"
        if problem.pictures:
            raise RollwiseError(f"{place} has a picture, and {_NAME} can show only text. Give --dataset.pictures none.")
        try:
            self._signature.bind(**self._arguments(problem, ""))
        except TypeError as error:
            raise RollwiseError(
                f"{_NAME} must take base_url and api_key, and besides only prompt and columns of {place}: {error}."
            ) from error
        return problem

    @contextmanager
    def running(self, problem: Problem) -> Iterator[tuple[Session, Future[Any]]]:
        """One episode's calls, which end when its program does, and what that will return."""
        session = Session(self.settings.turns)
        self._sessions[session.key] = session
        call = functools.partial(self._function, **self._arguments(problem, session.key))
        ended = self.calls.submit(call, restarted=session.last_waited)
        ended.add_done_callback(lambda _: self._end(session))
        try:
            yield session, ended
        finally:
            ended.cancel()
            self._end(session)

    def checked(self, result: Any, session: Session, *, has_replies: bool) -> float | Failure | None:
        """What a program gave, as a reward, a failure, or None to have its last reply judged."""
        if not isinstance(result, Failure):
            result = _as_reward(result) if has_replies else Failure.of(NeverCalled("it had no reply from the policy"))
        if isinstance(result, Failure):
            result = self._reported_once(result, session.key)
        self.calls.count(_NAME, result, expects_errors=False)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        for session in list(self._sessions.values()):
            self._end(session)
        super().close()
        self._endpoint.close()

    def _arguments(self, problem: Problem, key: str) -> dict[str, Any]:
        return columns_for(self._function, problem) | {"base_url": self._endpoint.base_url, "api_key": key}

    def _end(self, session: Session) -> None:
        self._sessions.pop(session.key, None)
        session.close()

    def _reported_once(self, failure: Failure, key: str) -> Failure:
        """Returns it without the key, which an error may quote."""
        error = failure.error
        told = "".join(traceback.format_exception(error)).rstrip()
        if type(error) not in self._reported:
            self._reported.add(type(error))
            log.warning("%s failed in an episode. agent/failed counts them.\n%s", _NAME, told.replace(key, "KEY"))
        return Failure(failure.kind, RuntimeError(str(failure).replace(key, "KEY"))) if key in told else failure


def _as_reward(result: Any) -> float | None:
    value = result.item() if getattr(result, "ndim", None) == 0 else result  # NumPy's and PyTorch's scalars
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or math.isinf(value):
        raise RollwiseError(
            f"{_NAME} returned {'infinity' if isinstance(value, float) else f'a {type(value).__name__}'}. It must "
            "return a finite number, or None to let the run's rewards judge its last reply."
        )
    return float(value)
