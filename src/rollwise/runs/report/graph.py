"""A rollout graph: what a run keeps of it, and where each node goes in the drawing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollwise.algorithms.batch import ScoredGroup, has_signal, token_mean
from rollwise.tree import Segment

_EDGE_CHARACTERS = 200
_COLUMN = 170
_ROW = 22


def most_telling(groups: Sequence[ScoredGroup]) -> ScoredGroup:
    """One with some advantage if there is any, and then with the most merged nodes."""
    return max(groups, key=lambda it: (has_signal(it.fresh), sum(len(c) > 1 for c in it.tree.classes.values())))


def describe(group: ScoredGroup, decode: Callable[[list[int]], str]) -> list[dict[str, Any]]:
    """The edges, parents first. `parent` and `state` are indices of edges; the root's is -1."""
    tree = group.tree
    index: dict[Segment | None, int] = {edge: number for number, edge in enumerate(tree.edges())}
    return [
        {
            "parent": index.get(edge.above, -1),
            "state": index[members[0]] if len(members := tree.classes.get(edge, [])) > 1 else None,
            "text": decode(edge.tokens.tolist())[:_EDGE_CHARACTERS],
            "advantage": token_mean(group.fresh.get(edge, 0)),
            "correct": None if edge.children else edge.correct,
        }
        for edge in tree.edges()
    ]


def lay_out(edges: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A row for each leaf, and a parent amid its children. Merged states are numbered from 1."""
    root: dict[str, Any] = {"x": 10, "children": []}
    nodes: list[dict[str, Any]] = []
    states: dict[int, int] = {}
    for edge in edges:
        parent = nodes[edge["parent"]] if edge["parent"] >= 0 else root
        state = None if edge["state"] is None else states.setdefault(edge["state"], len(states) + 1)
        nodes.append({**edge, "parent": parent, "state": state, "x": parent["x"] + _COLUMN, "children": []})
        parent["children"].append(nodes[-1])
    leaves = [node for node in nodes if not node["children"]]
    for row, leaf in enumerate(leaves, 1):
        leaf["y"] = row * _ROW
    for node in reversed([root, *nodes]):
        if children := node["children"]:
            node["y"] = (children[0]["y"] + children[-1]["y"]) / 2
    size = {"width": max(node["x"] for node in nodes) + 20, "height": (len(leaves) + 1) * _ROW}
    return {"root": root, "nodes": nodes, **size}
