"""The sampler that asks vLLM. Token ids go in and come out, and one tree's requests go to one server."""

import queue
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from rollwise.backends.base import Policy
from rollwise.errors import RollwiseError
from rollwise.inference.sampler import SampledSequence, Sampler
from rollwise.inference.vllm.server import Server
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

_GLANCE = 0.05  # seconds before the scheduler gets to look at agents' tools again


def sampling(temperature: float, truncation: Truncation) -> dict[str, Any]:
    """Every setting is sent, since the model's own defaults would fill in what is left out."""
    plain = {"min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "ignore_eos": True}
    return plain | {
        "temperature": temperature,
        "top_p": truncation.top_p,
        "top_k": truncation.top_k or -1,
        "logprobs": 0,
    }


class VllmSampler(Sampler):
    def __init__(
        self,
        servers: Sequence[Server],
        ready: Callable[[], AbstractContextManager[int]],
        concurrency: int,
        policy: Policy,
        truncation: Truncation,
        ledger: Ledger,
    ) -> None:
        super().__init__(policy, truncation, ledger)
        self._servers = servers
        self._ready = ready
        self._concurrency = concurrency
        self._pools: dict[Server, ThreadPoolExecutor]
        self._done: queue.SimpleQueue[tuple[SampledSequence, Future[dict[str, Any]]]]
        self._homes: dict[Segment, Server] = {}
        self._loads: Counter[Server] = Counter()
        self._version = 0

    @property
    def width(self) -> int:
        return self._concurrency * len(self._servers)

    @contextmanager
    def session(self) -> Iterator[None]:
        self._pools = {server: ThreadPoolExecutor(self._concurrency, "rollwise-vllm") for server in self._servers}
        self._done = queue.SimpleQueue()
        self._homes = {}
        self._loads = Counter()
        try:
            with self._ready() as self._version:
                yield
        finally:
            self._waiting.clear()
            for pool in self._pools.values():
                pool.shutdown(wait=False, cancel_futures=True)

    def step(self) -> list[Segment]:
        while self._waiting:
            self._send(self._waiting.popleft())
        finished: list[Segment] = []
        with suppress(queue.Empty):
            while True:
                sequence, reply = self._done.get(block=not finished, timeout=_GLANCE)
                self._read(sequence, reply.result())
                if sequence.segment.finish:
                    finished.append(sequence.segment)
                else:  # the server saw a stop text where the tokenizer here does not
                    self._send(sequence)
        return finished

    def _send(self, sequence: SampledSequence) -> None:
        request = sequence.request
        (root, *_, segment) = sequence.segment.path()
        assert segment.parent is not None
        segment.version = self._version
        if root not in self._homes:
            self._homes[root] = min(self._servers, key=self._loads.__getitem__)
            self.ledger.add("tokens/prefilled", len(root.inputs))
        server = self._homes[root]
        edge = request.edge
        self._loads[server] += sequence.room
        body = sampling(request.temperature, self.truncation) | {
            "prompt": segment.parent.sequence().tolist() + sequence.tokens,
            "max_tokens": min(sequence.room, (edge and edge.tokens) or sequence.room) - len(sequence.tokens),
            "stop": [*request.stop, *(edge.texts if edge else ())],
            "stop_token_ids": sorted(self.policy.stop_ids),
            "skip_special_tokens": False,
            "seed": (segment.key + len(sequence.tokens)) % 2**63,
        }
        done = self._done
        self._pools[server].submit(server.complete, **body).add_done_callback(lambda reply: done.put((sequence, reply)))

    def _read(self, sequence: SampledSequence, choice: dict[str, Any]) -> None:
        """The server does not tell a distribution's entropy, so the drawn token's surprise estimates it."""
        tokens = choice.get("token_ids")
        logprobs = (choice.get("logprobs") or {}).get("token_logprobs")
        if not tokens or not logprobs or len(tokens) != len(logprobs):
            raise RollwiseError("A server's completion lacks token ids or their log-probs.")
        self.ledger.add("tokens/decoded", len(tokens))
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not sequence.segment.finish:
                self._append(sequence, token, logprob, -logprob)
