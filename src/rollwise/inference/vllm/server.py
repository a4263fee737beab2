"""One vLLM server: its routes, and which weights it holds."""

import functools
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from tenacity import stop_after_attempt, stop_after_delay, wait_exponential, wait_fixed

from rollwise.errors import RollwiseError
from rollwise.execution.retries import retrying
from rollwise.inference.vllm.connections import SPARE, is_out_of_files
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.settings.secrets import Secret, argument_of, with_route

_PAUSE = 1.0  # seconds between polls of a server that is starting, and before a first retry
_HINTS = {
    "/v1/load_lora_adapter": "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
    "/v1/completions": "vLLM limits the length by --max-model-len, and the stop strings by VLLM_MAX_STOP_STRINGS.",
    "/sleep": "Start it with --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1.",
} | dict.fromkeys(("/wake_up", "/pause", "/collective_rpc", "/get_world_size"), "Start it with VLLM_SERVER_DEV_MODE=1.")


class Unavailable(RollwiseError):
    """A failure that is worth a retry. The server may have restarted, and lost its weights."""


@dataclass(frozen=True)
class Weights:
    version: int
    source: Path | Callable[["Server", bool], None]
    """Their folder; or what sends them to a server, given whether that may have restarted."""
    adapter: str | None
    """The name to load them under, if they are an adapter's."""
    verify: Callable[["Server"], None]
    is_unchanged: Callable[["Server"], bool]
    """Whether a server still answers as it did when it was last verified."""


def _api_key(settings: VllmSettings) -> str:
    """As in vLLM, the command's key goes over the environment's."""
    own = argument_of(settings.command or "", "--api-key", "--api_key", "VLLM_API_KEY")
    return own or os.environ.get("VLLM_API_KEY", "").strip()


def server_secret(settings: VllmSettings, url: str) -> Secret:
    """All that the server at this address is told in confidence, and may repeat."""
    address = Secret.of_address(url)
    command = Secret.of_command(settings.command or "")
    return Secret(address.shown, address.pieces | command.pieces | {_api_key(settings)})


class Server:
    def __init__(self, url: str, settings: VllmSettings, revive: Callable[[], None] = lambda: None) -> None:
        self._address = re.sub(r"^([^?#]*?)(?:/v1)?/*(?=[?#]|$)", r"\1", url)
        self._secret = server_secret(settings, self._address)
        self._secret.keep_from_logs()
        self.url = self._secret.shown
        self._settings = settings
        self._revive = revive
        key = _api_key(settings)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=settings.timeout,
            limits=httpx.Limits(max_connections=settings.concurrency + SPARE, max_keepalive_connections=0),
        )
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._loads = 0
        self._wanted: Weights | None = None
        self._held: Weights | None = None
        self._model = ""

    def hold(self, weights: Weights) -> None:
        """Have the server sample from these weights, now and after any restart."""
        self._wanted = weights
        if self._held is weights and not self._with_retries(lambda: weights.is_unchanged(self)):
            self._held = None  # it restarted while nothing was asked of it
        self._with_retries(lambda: None)

    def complete(self, **request: Any) -> dict[str, Any]:
        return self._with_retries(lambda: self.complete_once(**request))  # type: ignore[no-any-return]

    def complete_once(self, **request: Any) -> dict[str, Any]:
        reply = self.send("POST", "/v1/completions", {"model": self._model, "return_token_ids": True} | request)
        try:
            choice = dict(reply.json()["choices"][0])
        except (ValueError, LookupError, TypeError) as error:
            raise Unavailable(f"{self.url} gave a reply that is not a completion") from error
        if choice.get("finish_reason") == "abort":
            raise Unavailable(f"{self.url} aborted a request")
        return choice

    def sleep(self) -> None:
        self._with_retries(lambda: self.send("POST", "/sleep?level=1"))

    def wake(self) -> None:
        """One that is awake stays so."""
        self.await_start()
        self.send("POST", "/wake_up")

    def await_start(self) -> str:
        """Wait until the server answers, and return the name of its base model."""
        seconds = self._settings.timeout
        try:
            return retrying(Unavailable, stop_after_delay(seconds), wait_fixed(_PAUSE), self._closed)(self._base_model)
        except Unavailable as error:
            raise RollwiseError(f"No answer within vllm.timeout ({seconds:g} s): {error}.") from error

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _base_model(self) -> str:
        self._revive()
        try:
            models = self.send("GET", "/v1/models").json()["data"]
            return str(next(model["id"] for model in models if not model.get("parent")))
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise RollwiseError(f"{self.url} does not list its models as vLLM does.") from error

    def _with_retries(self, request: Callable[[], Any]) -> Any:
        tries = self._settings.retries + 1
        retry = retrying(Unavailable, stop_after_attempt(tries), wait_exponential(_PAUSE), self._closed)
        try:
            return retry(self._with_wanted_weights, request)
        except Unavailable as error:
            raise RollwiseError(f"A request failed {tries} times (vllm.retries): {error}.") from None

    def _with_wanted_weights(self, request: Callable[[], Any]) -> Any:
        """Load the weights if need be, and make the request. A failure may mean a restart, which loses them."""
        loads = self._loads
        try:
            with self._lock:  # no request may pass while the weights are in doubt
                if self._held is not self._wanted:
                    self._load()
                loads = self._loads
            return request()
        except Unavailable:
            with self._lock:
                if loads == self._loads:  # else another thread has loaded them again since
                    self._held = None
            raise

    def _load(self) -> None:
        weights = self._wanted
        earlier = self._model
        assert weights is not None
        base = self.await_start()
        if weights.adapter:
            loaded = {model["id"] for model in self.send("GET", "/v1/models").json()["data"]}
            if weights.adapter not in loaded:
                self.send(
                    "POST", "/v1/load_lora_adapter", {"lora_name": weights.adapter, "lora_path": str(weights.source)}
                )
            if earlier in loaded - {base, weights.adapter}:
                self.send("POST", "/v1/unload_lora_adapter", {"lora_name": earlier})
        else:
            self._replace_weights(weights)
        self._model = weights.adapter or base
        weights.verify(self)
        self._held = weights
        self._loads = self._loads + 1

    def _replace_weights(self, weights: Weights) -> None:
        """A pause aborts what is in flight, so that no answer has tokens of two versions. Those are asked again."""
        if not self._loads:  # an earlier run may have left it asleep
            self.wake()
        load: Callable[[], object]
        if isinstance(weights.source, Path):
            order = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.source)}}
            load = functools.partial(self.send, "POST", "/collective_rpc", order)
        else:
            load = functools.partial(weights.source, self, self._held is None or not weights.is_unchanged(self))
        self.send("POST", "/pause?mode=abort")
        load()
        reset = self.send("POST", "/reset_prefix_cache?reset_running_requests=true")
        if reset.content and reset.json() == {"success": False}:
            raise Unavailable(f"{self.url} could not empty its prefix cache, which is from the old weights")
        self.send("POST", "/resume")

    def send(self, verb: str, route: str, body: Any = None) -> httpx.Response:
        shown = with_route(self.url, route)
        try:
            reply = self._client.request(verb, with_route(self._address, route), json=body)
        except httpx.HTTPError as error:
            if is_out_of_files(error):  # which is no fault of the server's
                raise RollwiseError("Too many files are open. Raise ulimit -n, or lower vllm.concurrency.") from None
            raise Unavailable(f"{shown}: {type(error).__name__}: {self._secret.scrub(str(error))}") from None
        if reply.is_success:
            return reply
        status = reply.status_code
        message = f"{shown} answered {status}: {self._secret.scrub(reply.text)[:300]}"
        if status >= 500 or status == 429 or (status == 404 and route == "/v1/completions"):  # it lost the adapter
            raise Unavailable(message)
        hint = "Check VLLM_API_KEY." if status in (401, 403) else _HINTS.get(route.partition("?")[0], "")
        raise RollwiseError(f"{message} {hint}".strip())
