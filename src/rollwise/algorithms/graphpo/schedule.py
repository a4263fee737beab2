"""How many children each node of a graph gets, and where its edges end."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.errors import RollwiseError
from rollwise.inference.request import Edge
from rollwise.settings.backslashes import with_line_breaks


@dataclass(frozen=True)
class Layers:
    schedule: tuple[int, ...]
    """The children of each node, layer by layer."""
    edge: Edge

    @classmethod
    def of(cls, config: AlgorithmSettings, turns: int | None) -> Self:
        """`turns` is an agent's limit."""
        graph = config.graph
        even = not (graph.delimiter or turns)
        schedule = tuple(graph.schedule or default_schedule(config.samples, even, min(turns or 5, 5)))
        layers = len(schedule)
        edge_tokens = graph.edge_tokens or (max(1, config.max_tokens // layers) if even else None)
        if turns and (graph.edge_tokens or graph.delimiter):
            raise RollwiseError("An agent's edges are its turns. Unset graph.edge_tokens and graph.delimiter.")
        if turns and layers > turns:
            raise RollwiseError(f"graph.schedule has {layers} layers, and an episode only {turns} (agent.turns).")
        if (edge_tokens or 1) * (layers - 1) >= config.max_tokens:
            raise RollwiseError(
                f"{layers} layers of {edge_tokens or 1} tokens do not fit max_tokens {config.max_tokens}. "
                "Shorten graph.schedule or graph.edge_tokens."
            )
        delimiters = (with_line_breaks(graph.delimiter),) if graph.delimiter else ()
        return cls(schedule, Edge(edge_tokens, delimiters))


def share_out(children: int, novel: Sequence[bool | None]) -> list[int]:
    """A node that joined a class gets half the children. The saving is shared among the novel nodes.

    A node without a state, for which `novel` has None, neither gives nor takes.
    """
    half = max(1, children // 2)
    each, rest = divmod((children - half) * novel.count(False), novel.count(True) or 1)
    extra = (min(children, each + (turn < rest)) for turn in itertools.count())
    usual = {False: half, None: children}
    return [children + next(extra) if is_novel else usual[is_novel] for is_novel in novel]


@functools.cache
def default_schedule(samples: int, even: bool = True, deepest: int = 5) -> tuple[int, ...]:
    """The deepest schedule, of up to `deepest` layers, that costs no more than `samples` chains.

    An even edge is 1 / layers of an answer, so the budget is `samples * layers` edges. Otherwise the last
    layer may hold nearly all of an answer, and each leaf counts as a whole one. Among the schedules that use
    most of the budget, this takes the one that branches earliest.
    """

    def edges(schedule: tuple[int, ...]) -> int:
        return sum(itertools.accumulate(schedule, operator.mul)) if even else math.prod(schedule) * len(schedule)

    for layers in range(deepest, 1, -1):
        fitting = [s for s in itertools.product(range(2, 7), repeat=layers) if edges(s) <= samples * layers]
        if fitting:
            return max(fitting, key=lambda schedule: (edges(schedule), schedule))
    return (samples,)
