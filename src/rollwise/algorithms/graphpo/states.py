"""State functions: what it means for two unfinished answers to have got to the same place."""

import functools
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from rollwise.algorithms.graphpo.merging import State
from rollwise.algorithms.settings import GraphSettings
from rollwise.data.generated import task_function, tasks_with
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings
from rollwise.plugins import guarded, resolve
from rollwise.rollout.growth import batched
from rollwise.rollout.task import Task
from rollwise.tree import Segment, Tree

StateFunction = Callable[[Tree, Sequence[Segment]], Awaitable[Sequence[State]]]


def state_function(settings: GraphSettings, task: Task, engine: EngineSettings, ledger: Ledger) -> StateFunction:
    if settings.state == "none":
        return _unique
    if settings.state == "observations":
        if task.environment is None:
            raise RollwiseError("graph.state observations is for agents, and this run has no environment.")
        return _observed
    if settings.state in tasks_with("state"):
        return functools.partial(_exact, task, task_function(str(settings.state), "state"))
    if settings.state not in ("path", "summary"):
        return functools.partial(_exact, task, guarded(resolve(settings.state, {}), "graph.state"))

    # This imports PyTorch, which reading a configuration should not wait for.
    from rollwise.algorithms.graphpo.embedding import Embedder, Summariser

    embedder = Embedder(settings.embedder, engine, ledger)
    summariser = Summariser(settings, task, engine, ledger) if settings.state == "summary" else None

    async def embedded(tree: Tree, nodes: Sequence[Segment]) -> Sequence[State]:
        paths = [task.text(node) for node in nodes]
        return await batched(embedder.states, await summariser.summarise(paths) if summariser else paths)

    return embedded


async def _unique(tree: Tree, nodes: Sequence[Segment]) -> Sequence[State]:
    return [State(None)] * len(nodes)


async def _observed(tree: Tree, nodes: Sequence[Segment]) -> Sequence[State]:
    """The set of documents or results so far, in whichever order and by whichever words they were got."""
    return [State(frozenset().union(*(seen.facts for seen in node.tip.observations()))) for node in nodes]


async def _exact(task: Task, key: Callable[[Problem, str], Any], tree: Tree, nodes: Sequence[Segment]) -> list[State]:
    keys = [key(task.problems[tree.problem], task.text(node)) for node in nodes]
    if wrong := [key for key in keys if not isinstance(key, Hashable)]:
        raise RollwiseError(f"graph.state must return something hashable, such as a tuple, not {wrong[0]!r}.")
    return [State(key) for key in keys]
