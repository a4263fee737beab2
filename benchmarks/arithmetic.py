"""The time that retrieval, filtering and graph arithmetic take at the papers' batch sizes.

    python benchmarks/arithmetic.py

The real method runs on a sampler that answers at once, with random rewards and states. The time is all that
is not sampling, scoring or learning, and for graphs merging as well.
"""

import contextlib
import itertools
import statistics
import time
import types

import numpy as np

from rollwise.algorithms.graphpo.merging import State
from rollwise.algorithms.grpo import Context
from rollwise.algorithms.registry import assemble
from rollwise.config.config import Config
from rollwise.inference.sampler import Sampler
from rollwise.ledger import Ledger
from rollwise.rollout.curriculum import Curriculum, Order
from rollwise.training.loop import roll_out
from rollwise.tree import Finish, Segment, Tree

rng = np.random.default_rng(0)
GRAPH = {"method": "tree", "prompts": 512, "graph.schedule": [2, 5, 4, 2, 2], "max_tokens": 2560}
CASES = {
    **{
        f"RePO, {strategy}, {prompts} x 8": {
            "method": "repo",
            "prompts": prompts,
            "replay.strategy": strategy,
        }
        for prompts, strategy in [(4, "variance"), (512, "recency"), (512, "variance")]
    },
    "EFRame, 512 x 5, with a rehearsal": {
        "method": "eframe",
        "prompts": 512,
        "samples": 5,
        "rehearse.every": 1,
    },
    "GraphPO, 512 x 292 edges": GRAPH,
}


class Instant(Sampler):
    tokens = np.zeros(512, np.int32)
    logprobs = np.zeros(512, np.float32)

    def session(self):
        return contextlib.nullcontext()

    def step(self):
        rows = list(self._waiting)
        self._waiting.clear()
        for row in rows:
            row.segment.tokens = self.tokens
            row.segment.logprobs = self.logprobs
            row.segment.finish = Finish.EDGE if row.request.edge else Finish.STOP
        return [row.segment for row in rows]


def new_tree(index, visit=2):
    return Tree(index, Segment(np.zeros(100, np.int32)), visit)


async def score(tree, leaves):
    for leaf, chance in zip(leaves, rng.random(len(leaves)), strict=True):
        leaf.correct = bool(chance < (0.05, 0.3, 0.6)[tree.problem % 3])
        leaf.reward = float(leaf.correct)


def seconds(settings):
    config = Config.build({"model": "-", "data": "-"} | settings)
    ledger = Ledger()
    task = types.SimpleNamespace(new_tree=new_tree, environment=None, problems=range(config.prompts))
    method = assemble(Context(config, task, Curriculum(Order(config.prompts, 0, False)), ledger))
    sampler = Instant(types.SimpleNamespace(version=0), None, ledger)
    state = types.SimpleNamespace(
        progress=types.SimpleNamespace(drawn=0),
        draws_left=config.prompts,
        start_trees=lambda problems: list(map(new_tree, problems)),
        sampler=sampler,
        judge=types.SimpleNamespace(score=score),
    )
    if config.graph.enabled:
        vectors = rng.normal(size=(400, 384)).astype(np.float32)  # about one node in seven finds its like
        pool = [State(0, vector / np.linalg.norm(vector)) for vector in vectors]
        states = itertools.cycle([pool[index] for index in rng.integers(400, size=10_007)])

        async def random_states(tree, nodes):
            return list(itertools.islice(states, len(nodes)))

        method.growth.states = random_states

    for step in range(1, 7):
        before = ledger.totals()
        began = time.perf_counter()
        batch = roll_out(method, state)
        method.updates(batch, step)
        method.remember(batch)
        method.extra_updates(step)
        method.metrics(batch)
        sampling = ledger.totals()["seconds/sample"] - before.get("seconds/sample", 0)
        yield time.perf_counter() - began - sampling
        del batch


if __name__ == "__main__":
    for name, settings in CASES.items():
        print(f"{name:36} {statistics.median(list(seconds(settings))[3:]):7.3f} s", flush=True)
