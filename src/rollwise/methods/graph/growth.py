"""Layer by layer: extend the live nodes, merge their children by state, and favour the novel ones."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rollwise.errors import RollwiseError
from rollwise.ledger import Ledger
from rollwise.methods.graph.merging import Classes
from rollwise.methods.graph.states import StateFunction
from rollwise.methods.growth import Judge
from rollwise.methods.rollout import batched, extend
from rollwise.methods.settings import MethodSettings
from rollwise.policy.sampler import Request
from rollwise.tree import Finish, Tree


class GraphGrowth:
    def __init__(
        self, config: MethodSettings, request: Request, tokenizer: Any, states: StateFunction, ledger: Ledger
    ) -> None:
        graph = config.graph
        self.states, self._threshold, self._ledger = states, graph.threshold, ledger
        self.schedule = tuple(graph.schedule or default_schedule(config.samples, even=not graph.delimiter))
        layers = len(self.schedule)
        self.edge_tokens = graph.edge_tokens or (None if graph.delimiter else max(1, config.max_tokens // layers))
        if (self.edge_tokens or 1) * (layers - 1) >= config.max_tokens:
            raise RollwiseError(
                f"{layers} layers of {self.edge_tokens or 1} tokens do not fit max_tokens {config.max_tokens}. "
                "Shorten graph.schedule or graph.edge_tokens."
            )
        edge = replace(request, edge=_edge_end(self.edge_tokens, graph.delimiter, tokenizer))
        self._requests = [edge] * (layers - 1) + [request]  # the last layer runs to the end

    async def __call__(self, tree: Tree, judge: Judge) -> None:
        classes = Classes(tree, self._threshold)
        live, novel = [tree.root], [True]
        for children, request in zip(self.schedule, self._requests, strict=True):
            counts = share_out(children, novel)
            tree.moved += sum(count - children for count in counts if count > children)
            nodes = await extend([(node, request) for node, n in zip(live, counts, strict=True) for _ in range(n)])
            live = [node for node in nodes if node.finish is Finish.EDGE]
            states = await self.states(tree, live)
            with self._ledger.timed("credit"):
                novel = list(map(classes.place, live, states))
        await batched(judge, [(tree, leaf) for leaf in tree.leaves()])


def share_out(children: int, novel: Sequence[bool]) -> list[int]:
    """A node that joined a class gets half the children. The saving is dealt round to the novel nodes."""
    half, takers = max(1, children // 2), sum(novel)
    each, rest = divmod((children - half) * (len(novel) - takers), takers or 1)
    extra = (min(children, each + (turn < rest)) for turn in itertools.count())
    return [children + next(extra) if is_novel else half for is_novel in novel]


@functools.cache
def default_schedule(samples: int, even: bool = True) -> tuple[int, ...]:
    """The deepest schedule, of up to five layers, that costs no more than `samples` chains.

    An even edge is 1 / layers of an answer, so the budget is `samples * layers` edges. Otherwise the last
    layer may hold nearly all of an answer, and each leaf counts as a whole one. Among the schedules that use
    most of the budget, this takes the one that branches earliest.
    """

    def edges(schedule: tuple[int, ...]) -> int:
        return sum(itertools.accumulate(schedule, operator.mul)) if even else math.prod(schedule) * len(schedule)

    for layers in range(5, 1, -1):
        fitting = [s for s in itertools.product(range(2, 7), repeat=layers) if edges(s) <= samples * layers]
        if fitting:
            return max(fitting, key=lambda schedule: (edges(schedule), schedule))
    return (samples,)


def _edge_end(length: int | None, delimiter: str | None, tokenizer: Any) -> Callable[[Sequence[int]], bool]:
    text = (delimiter or "").replace("\\n", "\n")
    reach = len(text.encode()) + 1  # no token is shorter than a byte

    def ends(tokens: Sequence[int]) -> bool:
        return len(tokens) == length or (bool(text) and text in tokenizer.decode(tokens[-reach:]))

    return ends
