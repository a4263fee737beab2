"""Which problems come next, and how each has gone so far."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.tree import Tree, stream

_HALF = Fraction(1, 2)


@dataclass(frozen=True)
class Order:
    """The order of one data set, as a pure function of the number of problems drawn from it.

    Each sweep goes through a new permutation, block by block, and repeats each block `visits` times.
    """

    size: int
    seed: int
    shuffle: bool = True
    block: int | None = None
    visits: int = 1
    share: Fraction = Fraction(1)
    """Of the draws of a run."""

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

    def draws_before(self, visit: int) -> int:
        """How many problems are drawn before any has this visit."""
        sweeps, repeats = divmod(visit - 1, self.visits)
        return sweeps * self.sweep + repeats * min(self.block or self.size, self.size)


class Curriculum:
    """The data sets take turns by their shares, and their problems are numbered one set after the other.

    Its history is there for an algorithm that draws by it. Each array has an entry for every problem.
    """

    def __init__(self, *orders: Order) -> None:
        self._orders = orders
        self.size = sum(order.size for order in orders)
        self.sweep = sum(order.sweep for order in orders)
        self.visits = np.zeros(self.size, np.int64)
        """How often it was drawn, in finished steps."""
        self.accuracy = np.full(self.size, np.nan)
        """The share of right answers at its latest visit, or NaN."""

    def at(self, position: int) -> tuple[int, int]:
        """The index of the problem that is drawn after this many, and which visit to it that is, from 1."""
        part, earlier = self._turn(position)
        index, visit = self._orders[part][earlier]
        return sum(order.size for order in self._orders[:part]) + index, visit

    def upcoming(self, position: int, count: int) -> list[int]:
        return [self.at(drawn)[0] for drawn in range(position, position + count)]

    def draws_before(self, visit: int) -> int:
        """How many problems are drawn before any has this visit."""
        return min(math.floor(order.draws_before(visit) / order.share) for order in self._orders)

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

    def _turn(self, position: int) -> tuple[int, int]:
        """Which data set has this draw, and how many it has had before.

        A set's draw number k, from 0, is due at (k + 1/2) / its share. So every step has close to the same shares.
        """
        shares = [order.share for order in self._orders]
        time = max(position - len(shares), 0)  # by which at most `position` are due, however the counts round
        counts = [math.floor(time * share + _HALF) for share in shares]
        while True:
            part = min(range(len(shares)), key=lambda each: (counts[each] + _HALF) / shares[each])
            if sum(counts) == position:
                return part, counts[part]
            counts[part] += 1


@functools.lru_cache(maxsize=128)  # every data set of a mixture needs its own
def _permutation(size: int, seed: int, sweep: int) -> NDArray[np.int64]:
    return np.random.default_rng(stream(seed, "order", sweep)).permutation(size)
