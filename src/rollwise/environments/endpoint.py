"""The server through which programs call the policy. It listens on loopback, and admits only running episodes."""

import asyncio
import logging
import socket
import threading
from collections.abc import Mapping
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rollwise.environments.completions import ApiError, ChatRequest, as_events, read_request, whole
from rollwise.environments.session import PolicyCall, Session, not_admitted

log = logging.getLogger(__name__)

LARGEST_REQUEST = 4 * 2**20  # bytes
_KEEP_ALIVE = 60  # seconds; longer than clients keep a connection, so that none is closed under a new request


class Endpoint:
    def __init__(self, sessions: Mapping[str, Session]) -> None:
        """`sessions` are those that run at any moment, by their keys."""
        self._sessions = sessions
        self._reported: set[str] = set()
        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"]), Route("/v1/models", self._models)]
        handlers = {ApiError: _refused, ClientDisconnect: _gone, 404: _not_served, 405: _not_served}
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=1,
        )
        listener = socket.create_server(("127.0.0.1", 0), backlog=config.backlog)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits 40 ms behind its head
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="rollwise-api", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _models(self, http: Request) -> Response:
        self._session_of(http)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rollwise"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, http: Request) -> Response:
        session = self._session_of(http)
        request, conversation = read_request(await _body(http))
        self._report_overridden(request)
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"  # as the openai package marks one
        call = session.join(request, conversation, is_retry)
        is_connected = await _until_answered(call, http)
        session.leave(call, delivered=is_connected)
        if not is_connected:
            raise ClientDisconnect
        if isinstance(result := call.result.result(), ApiError):
            raise result
        headers = {"x-rollwise-overridden": ", ".join(request.overridden)} if request.overridden else {}
        if request.stream:
            return Response(as_events(result, request), headers=headers, media_type="text/event-stream")
        return JSONResponse(whole(result, request), headers=headers)

    def _session_of(self, http: Request) -> Session:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (session := self._sessions.get(key)) is None:
            raise not_admitted()
        return session

    def _report_overridden(self, request: ChatRequest) -> None:
        if new := [name for name in request.overridden if name not in self._reported]:
            self._reported.update(new)
            log.warning("agent.program sets %s. The run's own settings decide how tokens are drawn.", ", ".join(new))


async def _body(http: Request) -> bytes:
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > LARGEST_REQUEST:
            raise ApiError(f"A request may have {LARGEST_REQUEST:,} bytes at most.", "request_too_large", status=413)
    return bytes(body)


async def _until_answered(call: PolicyCall, http: Request) -> bool:
    """False if the client goes first. Once the body is read, that is all that is left to receive."""
    gone: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
    await asyncio.wait([asyncio.wrap_future(call.result), gone], return_when=asyncio.FIRST_COMPLETED)
    is_connected = not gone.done()
    gone.cancel()
    return is_connected


async def _refused(http: Request, error: Exception) -> Response:
    assert isinstance(error, ApiError)
    return JSONResponse(error.body, error.status)


async def _gone(http: Request, error: Exception) -> Response:
    return Response(status_code=408)


async def _not_served(http: Request, error: Exception) -> Response:
    message = "Only POST /v1/chat/completions and GET /v1/models are served. Have the client use chat completions."
    return await _refused(http, ApiError(message, "unknown_url", status=404))
