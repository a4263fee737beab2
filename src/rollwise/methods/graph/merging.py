"""Laying classes of equivalent nodes over a tree, so that the graph of classes has no cycle."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollwise.tree import Segment, Tree


@dataclass(frozen=True, slots=True)
class State:
    key: Hashable | None
    """States merge only if their keys are equal. With None, a state merges with no other."""
    embedding: NDArray[np.float32] | None = None
    """Of length 1."""


@dataclass(eq=False, slots=True)
class _Class:
    members: list[Segment] = field(default_factory=list)
    parents: set["_Class"] = field(default_factory=set)


class Classes:
    """Fills in `tree.classes` and `tree.similarity`, one inner node at a time."""

    def __init__(self, tree: Tree, threshold: float) -> None:
        self._tree, self._threshold = tree, threshold
        self._class_of = {tree.root: _Class([tree.root])}
        self._embeddings: dict[Segment, NDArray[np.float32]] = {}
        self._peers: dict[Hashable, _Peers] = {}

    def place(self, node: Segment, state: State) -> bool:
        """Put a node into the closest class that it may join. True if it founds a new one instead."""
        assert node.parent is not None
        parent = self._class_of[node.parent]
        if state.embedding is not None:
            self._embeddings[node] = state.embedding
            if node.parent in self._embeddings:
                self._tree.similarity[node] = float(self._embeddings[node.parent] @ state.embedding)

        peers = _Peers() if state.key is None else self._peers.setdefault(state.key, _Peers())
        candidates = peers.within(state, self._threshold)
        barred = _upstream(parent) if candidates else ()
        chosen = next((candidate for candidate in candidates if candidate not in barred), None) or _Class()
        chosen.members.append(node)
        chosen.parents.add(parent)
        peers.add(state, chosen)
        self._class_of[node] = chosen
        self._tree.classes[node] = chosen.members
        return len(chosen.members) == 1


class _Peers:
    """The nodes with one key."""

    def __init__(self) -> None:
        self._classes: list[_Class] = []  # one entry for each node
        self._embeddings: NDArray[np.float32] | None = None

    def within(self, state: State, threshold: float) -> list[_Class]:
        """The classes whose every member is close enough, by their farthest member, closest first."""
        if self._embeddings is None or state.embedding is None:
            return list(dict.fromkeys(self._classes))
        similarities = self._embeddings[: len(self._classes)] @ state.embedding
        close: dict[_Class, list[float]] = {}
        for index in np.flatnonzero(similarities >= threshold - 1e-6).tolist():
            close.setdefault(self._classes[index], []).append(similarities[index])
        whole = [candidate for candidate, near in close.items() if len(near) == len(candidate.members)]
        return sorted(whole, key=lambda candidate: -min(close[candidate]))

    def add(self, state: State, chosen: _Class) -> None:
        if state.embedding is not None:
            if self._embeddings is None:
                self._embeddings = np.empty((1, len(state.embedding)), np.float32)
            elif len(self._embeddings) == len(self._classes):
                self._embeddings = np.concatenate([self._embeddings, self._embeddings])
            self._embeddings[len(self._classes)] = state.embedding
        self._classes.append(chosen)


def _upstream(start: _Class) -> set[_Class]:
    """A class, and all that can reach it. Joining one of them from below it would close a cycle."""
    seen, frontier = {start}, [start]
    while frontier:
        fresh = frontier.pop().parents - seen
        seen |= fresh
        frontier += fresh
    return seen
