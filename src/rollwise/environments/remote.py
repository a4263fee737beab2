"""A retriever behind Search-R1's `POST /retrieve`: batched, timed out and retried."""

import contextlib
import logging
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import httpx
from tenacity import stop_after_attempt, wait_exponential

from rollwise.environments.search import Document, Retriever, SearchFailed
from rollwise.environments.settings import AgentSettings, SearchSettings
from rollwise.errors import RollwiseError
from rollwise.execution.executor import Executor
from rollwise.execution.faults import Failure
from rollwise.execution.retries import retrying
from rollwise.settings.secrets import Secret

log = logging.getLogger(__name__)

_BATCH_WAIT = 0.01  # seconds that a query waits for others to share its request
_FIRST_PAUSE = 0.5  # before a retry; it doubles
_PATIENCE = 5  # requests in a row that fail all their tries before the run stops

PendingQuery = tuple[str, Future[list[Document]]]


class RemoteRetriever(Retriever):
    def __init__(self, settings: SearchSettings, agent: AgentSettings) -> None:
        self._settings = settings
        self._executor = Executor(agent.timeout, agent.concurrency)
        self._secret = Secret.of_address(str(settings.url))
        self._secret.keep_from_logs()
        self._url = self._secret.shown
        self._client = httpx.Client(timeout=agent.timeout)
        self._pending: queue.SimpleQueue[PendingQuery | None] = queue.SimpleQueue()
        self._gathering = threading.Lock()
        self._closed = threading.Event()
        self._failures = 0
        try:
            self._retrieve(["rollwise"])
        except SearchFailed as error:
            self.close()
            raise RollwiseError(f"The retriever at {self._url} does not answer a first query: {error}.") from error
        for _ in range(agent.concurrency):
            threading.Thread(target=self._serve, name="rollwise-search", daemon=True).start()

    def search(self, query: str) -> Future[list[Document]]:
        found: Future[list[Document]] = Future()
        if self._settings.top_k:
            self._pending.put((query, found))
        else:  # Search-R1's server would read 0 as "its default"
            found.set_result([])
        return found

    def close(self) -> None:
        self._closed.set()
        self._pending.put(None)
        self._executor.close()
        self._client.close()

    def _serve(self) -> None:
        while batch := self._gather():
            queries = list(dict.fromkeys(query for query, _ in batch))
            try:
                results = dict(zip(queries, self._retrieve(queries), strict=True))
            except Exception as error:
                failure = self._escalated(error)
                for _, found in batch:
                    found.set_exception(failure)
            else:
                self._failures = 0
                for query, found in batch:
                    found.set_result(results[query])

    def _gather(self) -> list[PendingQuery]:
        """The next batch of queries. Once the retriever is closed it is empty, for every thread in turn."""
        batch: list[PendingQuery] = []
        with self._gathering, contextlib.suppress(queue.Empty):
            while len(batch) < self._settings.batch:
                pending = self._pending.get(timeout=_BATCH_WAIT if batch else None)
                if pending is None or self._closed.is_set():
                    self._pending.put(None)
                    return []
                batch.append(pending)
        return batch

    def _escalated(self, error: Exception) -> Exception:
        """The error, or after too many one that stops the run: a dead retriever teaches the model not to search."""
        self._failures += 1
        if self._failures >= _PATIENCE:
            return RollwiseError(f"The retriever at {self._url} has failed {_PATIENCE} requests in a row: {error}.")
        if not self._closed.is_set():
            log.warning("A request to %s failed: %s. Its episodes are told so, and are left out.", self._url, error)
        return error

    def _retrieve(self, queries: Sequence[str]) -> list[list[Document]]:
        tries = stop_after_attempt(self._settings.retries + 1)
        return retrying(SearchFailed, tries, wait_exponential(_FIRST_PAUSE), self._closed)(self._post, queries)

    def _post(self, queries: Sequence[str]) -> list[list[Document]]:
        body = {"queries": queries, "topk": self._settings.top_k or 1, "return_scores": True}
        address = str(self._settings.url)
        try:  # httpx's own time-out is for each read, which a server that sends slowly never reaches
            reply = self._executor.run(lambda: self._client.post(address, json=body))
            if isinstance(reply, Failure):
                raise reply.error
            if not reply.is_success:
                raise SearchFailed(f"status {reply.status_code}")
            return [found[: self._settings.top_k] for found in _documents(reply.json(), len(queries))]
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            raise SearchFailed(self._secret.scrub(str(error)) or type(error).__name__) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = self._secret.scrub(f"{type(error).__name__}: {error}")
            raise SearchFailed(f"its reply is not Search-R1's ({cause})") from None


def _documents(reply: Any, count: int) -> list[list[Document]]:
    if len(results := reply["result"]) != count:
        raise ValueError(f"{len(results)} results for {count} queries")
    hits = [[hit.get("document", hit) for hit in result] for result in results]
    return [[Document.of(hit.get("id", hit["contents"]), hit["contents"]) for hit in own] for own in hits]
