"""Laying classes of equivalent nodes over a tree, so that the graph of classes has no cycle."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollwise.tree import Segment, Tree


@dataclass(frozen=True, slots=True)
class State:
    key: Hashable | None
    """States merge only if their keys are equal. None is no state, as after an illegal move: it merges with nothing."""
    embedding: NDArray[np.float32] | None = None
    """Of length 1."""


class Classes:
    """Fills in `tree.classes` and `tree.similarity`, one inner node at a time. A class goes by its founder."""

    def __init__(self, tree: Tree, threshold: float) -> None:
        self._tree = tree
        self._threshold = threshold
        self._embeddings: dict[Segment, NDArray[np.float32]] = {}
        self._peers: dict[Hashable, _Peers] = defaultdict(_Peers)

    def place(self, node: Segment, state: State) -> bool | None:
        """Put a node into the closest class that it may join. Returns whether it is novel, or None without a state."""
        parent = node.above
        classes = self._tree.classes
        assert parent is not None
        if state.embedding is not None:
            self._embeddings[node] = state.embedding
            if parent in self._embeddings:
                self._tree.similarity[node] = float(self._embeddings[parent] @ state.embedding)

        peers = _Peers() if state.key is None else self._peers[state.key]
        candidates = peers.within(state, self._threshold, classes)
        barred = self._upstream(parent) if candidates else ()
        founder = next((candidate for candidate in candidates if candidate not in barred), node)
        classes[node] = classes.get(founder, [])
        classes[node].append(node)
        peers.add(state, founder)
        return None if state.key is None else founder is node

    def _upstream(self, start: Segment) -> set[Segment]:
        """A node's class, and all that can reach it. Joining one of them from below it would close a cycle."""
        seen: set[Segment] = set()
        frontier = [start]
        while frontier:
            if (members := self._tree.classes.get(frontier.pop())) and members[0] not in seen:
                seen.add(members[0])
                frontier += [member.above for member in members if member.above]
        return seen


class _Peers:
    """The nodes with one key."""

    def __init__(self) -> None:
        self._founders: list[Segment] = []  # one entry for each node
        self._embeddings: NDArray[np.float32] | None = None

    def within(self, state: State, threshold: float, classes: Mapping[Segment, list[Segment]]) -> list[Segment]:
        """The classes whose every member is close enough, by their farthest member, closest first."""
        if self._embeddings is None or state.embedding is None:
            return list(dict.fromkeys(self._founders))
        similarities = self._embeddings[: len(self._founders)] @ state.embedding
        close: dict[Segment, list[float]] = {}
        for index in (similarities >= threshold - 1e-6).nonzero()[0].tolist():
            close.setdefault(self._founders[index], []).append(similarities[index])
        whole = [founder for founder, near in close.items() if len(near) == len(classes[founder])]
        return sorted(whole, key=lambda founder: -min(close[founder]))

    def add(self, state: State, founder: Segment) -> None:
        if state.embedding is not None:
            if self._embeddings is None:
                self._embeddings = np.empty((1, len(state.embedding)), np.float32)
            elif len(self._embeddings) == len(self._founders):
                self._embeddings = np.concatenate([self._embeddings, self._embeddings])
            self._embeddings[len(self._founders)] = state.embedding
        self._founders.append(founder)
