"""Does a server sample from the learner's weights, and report the log-probs that it sampled by?"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from rollwise.backends.base import Policy
from rollwise.errors import RollwiseError
from rollwise.inference.vllm.sampler import sampling
from rollwise.inference.vllm.server import Server
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

TEXT = "If 3 pens cost 12 coins, then 7 pens cost 28 coins, since each costs 4. so far, so good?"
_TOLERANCE = 0.15  # bfloat16 is 0.04 from float32, and another engine adds rounding of its own
_LEAST_MOVE = 1e-4  # of the learner's, that a server's must follow
_GROWTH = 20  # how many times its first gap rounding alone may give a server later
_HOT = 2.0


@torch.no_grad()
def text_logits(policy: Policy) -> torch.Tensor:
    """[tokens, vocabulary], for `TEXT`."""
    tokens = policy.tokenizer.encode(TEXT, add_special_tokens=False)
    text = Segment(np.array([*tokens, 0], np.int32))  # its last token is not read
    return policy.backend.logits(policy, text).float().cpu()


@dataclass
class _Seen:
    largest_gap: float
    ours: np.ndarray
    theirs: np.ndarray
    latest: np.ndarray


class Check:
    """One update moves log-probs less than rounding parts two engines, so a gap alone cannot show stale
    weights. But where the learner's have moved, a server's cannot be what they were.
    """

    def __init__(self, policy: Policy, learners_logits: Callable[[], torch.Tensor]) -> None:
        self._largest_gap = policy.settings.largest_gap or _TOLERANCE
        self._learners_logits = learners_logits
        self._lock = threading.Lock()
        self._tokens = policy.tokenizer.encode(TEXT, add_special_tokens=False)
        self._logits = torch.empty(0)
        self._seen: dict[Server, _Seen] = {}

    def expect(self) -> None:
        """Note the learner's side. Servers are checked against it later, and from other threads."""
        self._logits = self._learners_logits()

    def verify(self, server: Server) -> None:
        tokens = self._tokens
        logits = self._logits
        theirs, drawn, reported = self._ask(server)
        ours = logits[:-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()
        with self._lock:
            self._judge(server, ours, theirs)
        hot, raw = (float((logits[-1] / t).log_softmax(-1)[drawn]) for t in (_HOT, 1))
        if abs(reported - raw) < abs(reported - hot) and abs(raw - hot) > 2 * _distance(ours, theirs):
            raise RollwiseError(
                f"{server.url} reports log-probs without the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def is_unchanged(self, server: Server) -> bool:
        return np.array_equal(self._ask(server)[0], self._seen[server].latest)

    def _ask(self, server: Server) -> tuple[np.ndarray, int, float]:
        """The text's log-probs; and one more token, drawn hot, with its own."""
        choice = server.complete_once(
            prompt=self._tokens, max_tokens=1, prompt_logprobs=0, seed=0, **sampling(_HOT, Truncation())
        )
        try:
            told = zip(self._tokens[1:], choice["prompt_logprobs"][1:], strict=True)
            (drawn,) = choice["token_ids"]
            (reported,) = choice["logprobs"]["token_logprobs"]
            return np.array([entry[str(token)]["logprob"] for token, entry in told]), drawn, reported
        except (LookupError, TypeError, ValueError) as error:
            raise RollwiseError(f"{server.url} does not return token ids and log-probs as vLLM does.") from error

    def _judge(self, server: Server, ours: np.ndarray, theirs: np.ndarray) -> None:
        mismatch = _distance(ours, theirs)
        if server not in self._seen and not mismatch <= self._largest_gap:
            raise RollwiseError(
                f"{server.url} serves another model: its log-probs are {mismatch:.2g} from the learner's. "
                "If it only rounds more coarsely, raise engine.largest_gap."
            )
        seen = self._seen.setdefault(
            server, _Seen(min(self._largest_gap, _GROWTH * mismatch + _LEAST_MOVE), ours, theirs, theirs)
        )
        moved = _distance(ours, seen.ours)
        followed = _distance(theirs, seen.theirs)
        if (moved > _LEAST_MOVE and followed < moved / 100) or not mismatch <= seen.largest_gap:
            raise RollwiseError(
                f"{server.url} has stale weights, in whole or in part: the learner's log-probs moved by {moved:.2g}, "
                f"its own by {followed:.2g}, and they differ by {mismatch:.2g}. Does it see vllm.folder under the same "
                "path, and serve no other run?"
            )
        seen.latest = theirs
        if moved > _LEAST_MOVE:  # smaller moves add up until they can be judged
            seen.ours = ours
            seen.theirs = theirs


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).mean())
