"""Which problems come next, and how each has gone so far."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.tree import Tree, stream


@dataclass(frozen=True)
class Order:
    """Each sweep goes through a new permutation, block by block, and repeats each block `visits` times.

    It is a pure function of the number of problems drawn so far.
    """

    size: int
    seed: int
    shuffle: bool = True
    block: int | None = None
    visits: int = 1

    @property
    def sweep(self) -> int:
        return self.size * self.visits

    def __getitem__(self, drawn: int) -> tuple[int, int]:
        """The problem's index, and which visit to it this is, from 1."""
        sweep, offset = divmod(drawn, self.sweep)
        block = self.block or self.size
        first = offset // (block * self.visits) * block
        visit, place = divmod(offset - first * self.visits, min(block, self.size - first))
        rank = first + place
        index = int(_permutation(self.size, self.seed, sweep)[rank]) if self.shuffle else rank
        return index, sweep * self.visits + visit + 1


class Curriculum:
    """Its history is there for an algorithm that draws by it. Each array has an entry for every problem."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.visits = np.zeros(order.size, np.int64)
        """How often it was drawn, in finished steps."""
        self.accuracy = np.full(order.size, np.nan)
        """The share of right answers at its latest visit, or NaN."""

    def upcoming(self, position: int, count: int) -> list[int]:
        return [self.order[drawn][0] for drawn in range(position, position + count)]

    def observe(self, trees: Sequence[Tree]) -> None:
        for tree in trees:
            self.visits[tree.problem] += 1
            if verdicts := [leaf.correct for leaf in tree.leaves() if not leaf.left_out]:
                self.accuracy[tree.problem] = sum(verdicts) / len(verdicts)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        return {"curriculum/visits": self.visits, "curriculum/accuracy": self.accuracy}

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        self.visits = state["curriculum/visits"].copy()
        self.accuracy = state["curriculum/accuracy"].copy()


@functools.lru_cache(maxsize=2)
def _permutation(size: int, seed: int, sweep: int) -> NDArray[np.int64]:
    return np.random.default_rng(stream(seed, "order", sweep)).permutation(size)
