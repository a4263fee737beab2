"""An advantage for each edge: for correctness, from pooled values, and for reaching a state sooner."""

import math
from collections import defaultdict
from collections.abc import Sequence

from rollwise.algorithms.rules import all_equal
from rollwise.algorithms.settings import GraphSettings
from rollwise.tree import Segment, Tree

Values = dict[Segment, float]


def graph_advantages(tree: Tree, settings: GraphSettings) -> Values:
    """A(e) = A_cor(e) + lambda * A_eff(e), parents first. An edge above no scored leaf has none."""
    values = pooled_values(tree, settings)
    correct = correctness(tree, values, settings)
    efficient = efficiency(tree, values, settings)
    return {e: correct[e] + settings.efficiency * efficient.get(e, 0) for e in values if e in correct}


def pooled_values(tree: Tree, settings: GraphSettings) -> Values:
    """S(v) = (c_v + w * sum of c_q) / (t_v + w * sum of t_q), over the other members q of v's class."""
    nodes = [tree.root, *tree.edges()]
    c: Values = defaultdict(float)
    t: Values = defaultdict(float)
    for node in reversed(nodes):
        if node.reward is not None:
            c[node] = node.reward
            t[node] = 1
        if t[node] and settings.value == "children":
            c[node] = c[node] / t[node]
            t[node] = 1
        if (parent := node.above) is not None:
            c[parent] += c[node]
            t[parent] += t[node]

    w = settings.pooling
    values = {node: c[node] / t[node] for node in nodes if t[node]}
    for members in _classes(tree, values):
        c_all = sum(c[q] for q in members)
        t_all = sum(t[q] for q in members)
        for v in members:
            values[v] = (c[v] + w * (c_all - c[v])) / (t[v] + w * (t_all - t[v]))
    return values


def correctness(tree: Tree, values: Values, settings: GraphSettings) -> Values:
    """The z-score of r(u->v) = (S(v) - S(u)) * (1 - sim(u, v)), among the edges that leave u's class.

    An edge with no other to compare with continues the one above it, and has that one's score. Such are an only
    child, and an agent's turns after the last layer's first.
    """
    groups: dict[Segment, dict[Segment, float]] = defaultdict(dict)
    for v in values:
        if (u := v.above) is not None:
            groups[tree.classes[u][0] if u in tree.classes else u][v] = values[v] - values[u]

    result: Values = {}
    for gains in groups.values():
        rewards = [gain * (1 - max(0, tree.similarity.get(v, 0))) for v, gain in gains.items()]
        # Where all gains are equal, similarity alone would rank the edges.
        scores = [0.0] * len(gains) if all_equal(list(gains.values())) else _z(rewards, settings.normalise)
        result.update(zip(gains, scores, strict=True))
    alone = {edge for gains in groups.values() if len(gains) == 1 for edge in gains}
    for edge in values:
        if edge in alone and edge.above in result:
            result[edge] = result[edge.above]
    return result


def efficiency(tree: Tree, values: Values, settings: GraphSettings) -> Values:
    """The class's mean value times the z-score of -length, for every edge of each route into a class."""
    shares: dict[Segment, list[float]] = defaultdict(list)
    for members in _classes(tree, values):
        paths = [member.turns() for member in members]
        common = sum(len(set(layer)) == 1 for layer in zip(*paths, strict=False))
        worth = sum(values[member] for member in members) / len(members)
        for path, score in zip(paths, _z([-len(path) for path in paths], settings.normalise), strict=True):
            for edge in path[common:]:
                shares[edge].append(worth * score)
    return {edge: sum(routes) / len(routes) for edge, routes in shares.items()}


def _classes(tree: Tree, values: Values) -> list[list[Segment]]:
    """The classes of two or more nodes that have values."""
    distinct = [members for node, members in tree.classes.items() if node is members[0]]
    return [kept for members in distinct if len(kept := [m for m in members if m in values]) > 1]


def _z(values: Sequence[float], normalise: bool) -> list[float]:
    mean = sum(values) / len(values)
    std = math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))
    return [0.0 if std < 1e-6 else (value - mean) / (std if normalise else 1) for value in values]
