"""The inputs with which sequences begin alike: prompts with the same examples or tools, and answers that agree."""

from collections.abc import Iterable

import numpy as np

from rollwise.tree import Segment, Tokens

SHORTEST = 16  # tokens; for prompts, sharing fewer saves less than its bookkeeping and its partly filled page cost


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def shared_inputs(first: Segment, second: Segment) -> int:
    """How many inputs of their whole paths are computed once. Equal placeholders may stand for different pictures."""
    root = first.path()[0]
    other = second.path()[0]
    if root is other:
        return len(root.inputs) + common_length(_below_prompt(first), _below_prompt(second))
    length = 0 if root.images or other.images else common_length(root.inputs, other.inputs)
    return length if length >= SHORTEST else 0


def alike_together(segments: Iterable[Segment]) -> list[list[Segment]]:
    """The segments of each tree, in an order in which each shares the most with the one before it.

    That is a depth-first walk of their trie. Trees whose prompts share nothing keep their order.
    """
    trees: dict[Segment, list[Segment]] = {}
    for segment in segments:
        trees.setdefault(segment.path()[0], []).append(segment)
    groups: dict[bytes | Segment, list[Segment]] = {}
    for root in trees:
        shares = len(root.inputs) >= SHORTEST and not root.images
        groups.setdefault(root.tokens[:SHORTEST].tobytes() if shares else root, []).append(root)
    roots = [root for group in groups.values() for root in sorted(group, key=lambda root: root.tokens.tobytes())]
    return [sorted(trees[root], key=lambda segment: _below_prompt(segment).tobytes()) for root in roots]


def _below_prompt(segment: Segment) -> Tokens:
    """The inputs of its path that follow the prompt's."""
    root, *below = segment.path()
    return np.concatenate([root.tokens[-1:], *(own.tokens for own in below)])[:-1]
