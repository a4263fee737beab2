"""Why a call gave no result: a server's fault, the clock, or the response. Types and status codes tell which."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

Kind = Literal["outage", "timeout", "error"]


class Outage(Exception):
    """A service is out of reach, through no fault of the response."""


# Clients share no base class. Most others, such as OpenAI's and Anthropic's, raise from one of these.
_UNREACHABLE = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "anthropic": ("APIConnectionError",),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError"),
    "http.client": ("IncompleteRead",),
    "httpx": ("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"),
    "openai": ("APIConnectionError",),
    "redis.exceptions": ("ConnectionError", "TimeoutError"),
    "requests.exceptions": ("ChunkedEncodingError", "ConnectionError", "RetryError", "Timeout"),
    "socket": ("gaierror",),
    "ssl": ("SSLError",),
    "urllib3.exceptions": ("MaxRetryError", "ProtocolError", "TimeoutError"),
    "websockets.exceptions": ("ConnectionClosed",),
}
_NO_ROUTE = (errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ETIMEDOUT)
_GRPC_OUTAGES = ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")
_LONGEST_CHAIN = 10


class Overrun(TimeoutError):
    """The executor's own error, for a call that it has ended or withdrawn."""

    def __init__(self, message: str, *, was_computing: bool = False) -> None:
        super().__init__(message)
        self.was_computing = was_computing
        """Whether the call was using the processor, as a loop does, and not waiting, as for a server."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands for the result of a call that gave none."""

    kind: Kind
    """What is neither an outage nor a time-out is the response's doing, so that breaking a function never pays."""
    error: BaseException

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if is_outage(error):
            return cls("outage", error)
        timed_out = any(isinstance(cause, TimeoutError) for cause in _chain(error))
        return cls("timeout" if timed_out else "error", error)

    def __str__(self) -> str:
        name = "TimeoutError" if isinstance(self.error, Overrun) else type(self.error).__name__
        return f"{name}: {self.error}"

    @property
    def retry_after(self) -> float:
        """The seconds that the server asked to be left alone for, or 0."""
        for cause in _chain(self.error):
            headers = getattr(cause, "headers", None) or getattr(getattr(cause, "response", None), "headers", None)
            with contextlib.suppress(LookupError, TypeError, ValueError):
                return float((headers or {})["Retry-After"])
        return 0


def is_outage(error: BaseException) -> bool:
    """Whether a server was out of reach, overloaded or broken. Messages may quote the response, and prove nothing."""
    for cause in _chain(error):
        if (status := _status(cause)) is not None:
            return status in (408, 429) or status >= 500
        if _is_unreachable(cause):
            return True
    return False


def _is_unreachable(error: Any) -> bool:
    if isinstance(error, BrokenPipeError):  # as when a response's program ends before it has read its input
        return False
    if isinstance(error, ConnectionError | Outage) or (isinstance(error, OSError) and error.errno in _NO_ROUTE):
        return True
    if _is_instance(error, "urllib.error", "URLError"):  # for a malformed address its reason is a text
        return isinstance(error.reason, ConnectionError | TimeoutError)
    if _is_instance(error, "grpc", "RpcError"):
        return hasattr(error, "code") and error.code().name in _GRPC_OUTAGES
    return any(_is_instance(error, module, name) for module, names in _UNREACHABLE.items() for name in names)


def _is_instance(error: BaseException, module: str, name: str) -> bool:
    """A library that nobody has imported has raised nothing."""
    return isinstance(error, getattr(sys.modules.get(module), name, ()))


def _status(error: Any) -> int | None:
    holders = (error, getattr(error, "response", None))
    found = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    if _is_instance(error, "botocore.exceptions", "ClientError"):
        found.append(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
