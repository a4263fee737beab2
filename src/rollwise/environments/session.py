"""One episode's calls of the policy, on their way between the server's thread and the one that samples."""

import secrets
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from rollwise.data.problem import Conversation
from rollwise.environments.base import waited
from rollwise.environments.completions import ApiError, ChatRequest, Completion


def not_admitted() -> ApiError:
    return ApiError("The API key is not that of a running episode.", "invalid_api_key", status=401)


@dataclass(eq=False, slots=True)
class PolicyCall:
    request: ChatRequest
    conversation: Conversation
    round: int
    """One more than that of any reply which the program had when it called. Calls side by side have the same."""
    result: Future[Completion | ApiError] = field(default_factory=Future)
    listeners: int = 0
    """The connections that wait for its result."""
    is_delivered: bool = False
    """Whether one was still there when it came."""


class Session:
    def __init__(self, most_calls: int) -> None:
        self.key = f"rw-{secrets.token_urlsafe(32)}"
        self.calls: list[PolicyCall] = []
        self._most_calls = most_calls
        self._arrivals: list[Future[PolicyCall | None]] = [Future()]
        self._last_waited = 0.0
        self._lock = threading.Lock()

    @property
    def next_call(self) -> Future[PolicyCall | None]:
        return self._arrivals[-1]

    def last_waited(self) -> float:
        """When the program last had to wait for the policy, which may be now."""
        is_waiting = any(call.listeners for call in self.calls)
        return time.monotonic() if is_waiting else self._last_waited

    def join(self, request: ChatRequest, conversation: Conversation, is_retry: bool) -> PolicyCall:
        """A connection waits for a call until it `leave`s. One that repeats a lost call takes that over."""
        with self._lock:
            if self._arrivals[-1].done():
                raise not_admitted()
            equal = [call for call in self.calls if call.request == request]
            lost = [call for call in equal if not (call.listeners or call.is_delivered)]
            if lost:
                call = lost[0]
            elif equal and is_retry:  # its reply was sent just as the client gave up
                call = equal[-1]
            else:
                call = self._add(request, conversation)
            call.listeners += 1
            return call

    def leave(self, call: PolicyCall, *, delivered: bool) -> None:
        with self._lock:
            if not call.is_delivered:  # or asking for one reply again and again would stop the clock for good
                self._last_waited = time.monotonic()
            call.is_delivered |= delivered and not self._arrivals[-1].done()
            call.listeners -= 1

    async def arrival(self, index: int) -> PolicyCall | None:
        """The program's call of this index, or None if it ends first."""
        return await waited(self._arrivals[index])

    def settle(self, call: PolicyCall, result: Completion | ApiError) -> None:
        with self._lock:
            if not call.result.done():
                call.result.set_result(result)

    def close(self) -> None:
        with self._lock:
            if not self._arrivals[-1].done():
                self._arrivals[-1].set_result(None)
        for call in self.calls:
            self.settle(call, not_admitted())

    def _add(self, request: ChatRequest, conversation: Conversation) -> PolicyCall:
        if len(self.calls) >= self._most_calls:
            raise ApiError(f"The episode has had its {self._most_calls} calls (--agent.turns).", "too_many_calls")
        latest = max((call.round for call in self.calls if call.is_delivered), default=0)
        call = PolicyCall(request, conversation, latest + 1)
        self.calls.append(call)
        self._arrivals.append(Future())
        self._arrivals[-2].set_result(call)
        return call
