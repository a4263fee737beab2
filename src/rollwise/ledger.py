"""The ledger counts every cost of a run, discarded work too. Budgets are stated in its terms."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args

Cost = Literal[
    "tokens/generated",  # drawn from the policy as answers, whether or not they were trained on
    "tokens/discarded",  # the part of those that a filter or a redraw threw away
    "tokens/decoded",  # rows that a sampler ran for answers and summaries; those that agree so far share one
    "tokens/prefilled",  # read by a sampler, for summaries and again after an eviction too
    "tokens/summary",  # written to summarise states
    "tokens/trained",  # carried a loss, once for each update
    "tokens/replayed",  # the part of those that came from a buffer
    "tokens/learner",  # passed through the learner or the reference, what is shared once
    "tokens/backward",  # the part of those that had a backward pass too
    "tokens/teacher",  # passed through a teacher, what is shared once
    "compute/teacher",  # the same, times the teacher's size over the policy's
    "tokens/observed",  # appended by an agent's environment
    "calls/verifier",
    "calls/tool",  # searches too
    "calls/tool_failed",
    "evictions",
]

COMPUTE_PER_TOKEN = 4  # what `compute` counts for one that is sampled, and goes forward and backward in the learner


def generated(totals: Mapping[str, float]) -> float:
    """What a budget of tokens counts."""
    return totals["tokens/generated"] + totals["tokens/summary"]


def decoded(totals: Mapping[str, float]) -> float:
    """Stored totals without this count are from a sampler that gave every answer its own row."""
    return totals.get("tokens/decoded", generated(totals))


def compute(totals: Mapping[str, float]) -> float:
    """What a budget of compute counts: tokens through the model, where a backward pass is two more."""
    own = decoded(totals) + totals["tokens/prefilled"] + totals["tokens/learner"] + 2 * totals["tokens/backward"]
    return own + totals.get("compute/teacher", 0)


def merged_share(totals: Mapping[str, float]) -> float:
    """Of the generated tokens, the share that needed no row of their own."""
    return max(0, 1 - decoded(totals) / generated(totals)) if generated(totals) else 0


def spending(totals: Mapping[str, float]) -> dict[str, float]:
    """Where tokens went, in words."""
    return {
        "generated and kept": totals["tokens/generated"] - totals["tokens/discarded"],
        "generated and discarded": totals["tokens/discarded"],
        "summaries": totals["tokens/summary"],
        "prefilled": totals["tokens/prefilled"],
        "trained, fresh": totals["tokens/trained"] - totals["tokens/replayed"],
        "trained, replayed": totals["tokens/replayed"],
        "read by a teacher": totals.get("tokens/teacher", 0),
    }


class Ledger:
    """Running totals: the costs above, and `seconds/STAGE`."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, float] = defaultdict(float, dict.fromkeys(get_args(Cost), 0))
        self._stages: list[str] = []
        self._since = 0.0

    def __getitem__(self, cost: Cost) -> int:
        return int(self._totals[cost])

    def add(self, cost: Cost, amount: int) -> None:
        self._totals[cost] += amount

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Charge wall time to a stage. A stage within another stops the outer one's clock."""
        self._charge()
        self._stages.append(stage)
        try:
            yield
        finally:
            self._charge()
            self._stages.pop()

    def totals(self) -> dict[str, float]:
        return dict(self._totals)

    def take_counts(self) -> dict[str, float]:
        """The costs since the last call, for another ledger to absorb."""
        return {cost: self._totals.pop(cost, 0) for cost in get_args(Cost)}

    def absorb(self, counts: Mapping[str, float]) -> None:
        for cost, amount in counts.items():
            self._totals[cost] += amount

    def restore(self, totals: Mapping[str, float]) -> None:
        self._totals = defaultdict(float, dict.fromkeys(get_args(Cost), 0) | dict(totals))
        self._totals["tokens/decoded"] = decoded(totals)

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._stages:
            self._totals[f"seconds/{self._stages[-1]}"] += now - self._since
        self._since = now
