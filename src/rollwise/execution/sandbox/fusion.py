"""A client of SandboxFusion's `POST /run_code`."""

import threading
from typing import Any

import httpx
from tenacity import stop_after_attempt, wait_exponential

from rollwise.execution.retries import retrying
from rollwise.execution.sandbox.base import Limit, Run, Sandbox, SandboxUnavailable, as_one_program
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.settings.secrets import Secret

_TRIES = 4
_FIRST_PAUSE = 1.0
_QUEUE_SECONDS = 60  # a busy server lets a request wait


class SandboxFusion(Sandbox):
    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        self._secret = Secret.of_address(str(settings.url))
        self._secret.keep_from_logs()
        self._client = httpx.Client(
            timeout=settings.seconds + _QUEUE_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),  # so there is nothing to close
        )

    def _run(self, code: str, stdin: str, peer: str | None) -> Run:
        request = {
            "language": "python",
            "code": _encodable(as_one_program(code, peer)),
            "stdin": _encodable(stdin),
            "run_timeout": self.settings.seconds,
            "memory_limit_MB": self.settings.memory_bytes >> 20,
        }
        tries = retrying(
            SandboxUnavailable, stop_after_attempt(_TRIES), wait_exponential(_FIRST_PAUSE), threading.Event()
        )
        return tries(self._post, request)

    def _post(self, request: dict[str, Any]) -> Run:
        try:
            reply = self._client.post(self.settings.url or "", json=request)
            if not reply.is_success:
                raise self._unavailable(f"status {reply.status_code}")
            return self._read(reply.json())
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._unavailable(str(error) or type(error).__name__) from None
        except (ValueError, LookupError, TypeError) as error:
            raise self._unavailable(f"its reply is not SandboxFusion's ({type(error).__name__}: {error})") from None

    def _read(self, reply: dict[str, Any]) -> Run:
        if reply["status"] == "SandboxError":
            raise self._unavailable(str(reply.get("message")))
        result = reply["run_result"]
        ending = result["status"]
        stdout = result.get("stdout") or ""
        stderr = result.get("stderr") or ""
        if ending == "Error":
            raise self._unavailable(stderr)
        most = self.settings.output_bytes
        limit: Limit | None = "output" if max(len(stdout), len(stderr)) >= most else None
        if ending == "TimeLimitExceeded":
            return Run(stdout[:most], stderr[:most], -1, limit or "time")
        return Run(stdout[:most], stderr[:most], result["return_code"], limit)

    def _unavailable(self, why: str) -> SandboxUnavailable:
        return SandboxUnavailable(f"SandboxFusion at {self._secret.shown} failed: {self._secret.scrub(why):.300}.")


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
