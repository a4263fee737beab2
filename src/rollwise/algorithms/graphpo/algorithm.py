"""GraphPO (arXiv 2606.18954): answers branch layer by layer, and nodes in the same state pool their outcomes."""

from collections.abc import Sequence
from dataclasses import replace

from rollwise.algorithms.batch import Advantages, Batch
from rollwise.algorithms.graphpo.advantages import graph_advantages
from rollwise.algorithms.graphpo.merging import Classes
from rollwise.algorithms.graphpo.schedule import Layers, share_out
from rollwise.algorithms.graphpo.states import state_function
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.stages import Growth
from rollwise.rollout.judge import ScoreLeaves
from rollwise.tree import Segment, Tree


class GraphPO(GRPO):
    defaults = {"graph.enabled": True}


class UnmergedTree(GRPO):
    """The method `tree`: the same growth, where no states merge."""

    defaults = {"graph.enabled": True, "graph.state": "none"}


class Graph(Growth):
    replaces = ("grow", "advantages")

    def __init__(self, algorithm: GRPO) -> None:
        super().__init__(algorithm)
        environment = self.task.environment
        self.states = state_function(self.config.graph, self.task, self.config.engine, algorithm.ledger)
        self.layers = Layers.of(self.config, environment.settings.turns if environment else None)

    async def grow(self, tree: Tree, score: ScoreLeaves) -> None:
        """Extend the live nodes, merge their children by state, and give the novel ones more children."""
        *inner_layers, last_layer = self.layers.schedule
        one_edge = replace(self.algorithm.request, edge=self.layers.edge)
        classes = Classes(tree, self.config.graph.threshold)
        live = [tree.root]
        novel: list[bool | None] = [True]
        for children in inner_layers:
            live = await self.algorithm.writer.edges(tree, _parents(tree, live, novel, children), one_edge)
            states = await self.states(tree, live)
            with self.algorithm.ledger.timed("credit"):
                novel = list(map(classes.place, live, states))
        await self.algorithm.writer.answers(tree, _parents(tree, live, novel, last_layer), self.algorithm.request)
        await score(tree, tree.leaves())

    def advantages(self, tree: Tree) -> Advantages:
        return dict(graph_advantages(tree, self.config.graph))

    def trained_span(self, segment: Segment) -> list[Segment]:
        return [segment]  # every edge has its own advantage

    def metrics(self, batch: Batch) -> dict[str, float]:
        return _graph_metrics(batch.trees)


def _parents(tree: Tree, live: Sequence[Segment], novel: Sequence[bool | None], children: int) -> list[Segment]:
    """Each live node, once for every child that it is to have."""
    counts = share_out(children, novel)
    tree.moved += sum(count - children for count in counts if count > children)
    return [node.tip for node, count in zip(live, counts, strict=True) for _ in range(count)]


def _graph_metrics(trees: Sequence[Tree]) -> dict[str, float]:
    inner = sum(len(tree.classes) for tree in trees)
    sizes = [len(members) for tree in trees for node, members in tree.classes.items() if node is members[0]]
    tokens = sum(len(edge.tokens) for tree in trees for edge in tree.edges())
    paths = [(leaf.written, len(leaf.turns())) for tree in trees for leaf in tree.leaves()]
    return {
        "graph/merge_rate": 1 - len(sizes) / inner if inner else 0,
        "graph/largest_class": max(sizes, default=0),
        "graph/states_per_token": len(sizes) / tokens,
        "graph/budget_moved": sum(tree.moved for tree in trees),
        "graph/tokens_saved": sum(length for length, _ in paths) - tokens,
        "graph/leaves": len(paths) / len(trees),
        "graph/mean_depth": sum(depth for _, depth in paths) / len(paths),
    }
