"""An OpenEnv server's environment as a dialogue. Each episode is a session on its WebSocket."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import httpx

from rollwise.data.toolcalls import json_objects
from rollwise.errors import RollwiseError, import_extra
from rollwise.settings.secrets import Secret, with_route

_LARGEST_MESSAGE = 100 * 2**20


def session_factory(url: str, seconds: float) -> Callable[[], "Session"]:
    client = import_extra("websockets.sync.client", "openenv")
    secret = Secret.of_address(url)
    secret.keep_from_logs()
    try:
        action = httpx.get(with_route(url, "/schema"), timeout=seconds).raise_for_status().json()["action"]
        fields = {name: field for name, field in action["properties"].items() if name != "metadata"}
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        cause = secret.scrub(str(error))
        raise RollwiseError(f"No OpenEnv server answers at {secret.shown}, under /schema: {cause:.200}") from None
    address = with_route(f"ws{url.removeprefix('http')}", "/ws")
    connect = functools.partial(client.connect, address, open_timeout=seconds, max_size=_LARGEST_MESSAGE)
    return functools.partial(Session, connect, action | {"properties": fields}, secret)


class Session:
    """Where an action is one text, a turn is that text. Otherwise the model is shown the schema, and writes JSON."""

    def __init__(self, connect: Callable[[], Any], action: Mapping[str, Any], secret: Secret) -> None:
        self._connect = connect
        self._secret = secret
        self._action = action
        needed = action.get("required") or list(action["properties"])
        field = action["properties"].get(needed[0], {}) if len(needed) == 1 else {}
        self._text_field = needed[0] if field.get("type") == "string" else None
        self._hung_up = import_extra("websockets.exceptions", "openenv").ConnectionClosed
        self._stack = contextlib.ExitStack()
        self._socket: Any = None
        self._total = 0.0
        self._is_unanswered = False
        """Whether a message got no reply, so that the session's state and reward are unknown."""

    def reset(self, prompt: object, **columns: Any) -> str:
        with self._reaching_the_server():
            self._socket = self._stack.enter_context(self._connect())
        shown = _shown(self._ask("reset", columns)["observation"])
        how = "" if self._text_field else f"\n\nAct with a JSON object of this schema: {json.dumps(self._action)}"
        return f"\n\n{shown}{how}"

    def step(self, turn: str) -> str | None:
        text = turn.rpartition("</think>")[2].strip()
        actions = [{self._text_field: text}] if self._text_field else list(json_objects(text))
        if not actions:
            raise ValueError("an action must be a JSON object")
        result = self._ask("step", actions[-1])
        self._total += result.get("reward") or 0
        return None if result.get("done") else _shown(result["observation"])

    def get_reward(self) -> float:
        """The episode is over, so the server can have its session back."""
        self._check_answered()
        self.close()
        return self._total

    def close(self) -> None:
        """The server hangs up once the session is free, so the next episode finds room."""
        socket = self._socket
        self._socket = None
        with self._stack, contextlib.suppress(self._hung_up):
            if socket is not None and not self._is_unanswered:
                socket.send(json.dumps({"type": "close"}))
                socket.recv()

    def _ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        self._check_answered()
        message = json.dumps({"type": kind, "data": data}, default=str)
        self._is_unanswered = True
        with self._reaching_the_server():
            # A server that is full says so and hangs up, perhaps before anything is sent. A lost one fails in `recv`.
            with contextlib.suppress(self._hung_up):
                self._socket.send(message)
            reply = json.loads(self._socket.recv())
        self._is_unanswered = False
        content: dict[str, Any] = reply["data"]
        if reply["type"] != "error":
            return content
        said = self._secret.scrub(content["message"])
        if content.get("code") == "CAPACITY_REACHED":
            raise ConnectionError(f"{said} Its max_concurrent_envs must cover all episodes of a step.")
        details = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in content.get("errors", ())]
        raise ValueError("; ".join([said, *details]))

    def _check_answered(self) -> None:
        if self._is_unanswered:
            raise ConnectionError(f"The server at {self._secret.shown} did not answer an earlier action.")

    @contextlib.contextmanager
    def _reaching_the_server(self) -> Iterator[None]:
        """What fails here is no fault of the action's, and its message may quote the address."""
        try:
            yield
        except Exception as error:
            cause = self._secret.scrub(f"{type(error).__name__}: {error}")
            raise ConnectionError(f"The server at {self._secret.shown} failed ({cause}).") from None


def _shown(observation: Mapping[str, Any]) -> str:
    """Without `metadata`, which is for the trainer and may give the answer away."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    values = list(fields.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(fields, ensure_ascii=False)
