"""Precision and recall of embedding merges on Countdown, where the true state is the multiset of numbers left.

    python benchmarks/merging.py

The paths are random legal routes, since no small language model plays Countdown. They are merged by the
real code, and pairs of nodes in one class are compared with pairs in one true state.
"""

import argparse
import itertools
import random

import numpy as np

from rollwise.algorithms.graphpo.merging import State
from rollwise.algorithms.graphpo.probe import THRESHOLDS, merged
from rollwise.algorithms.graphpo.states import state_function
from rollwise.config.config import Config
from rollwise.data.generated import countdown, lines
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import grow
from rollwise.training.job import prepare
from rollwise.tree import Author, Segment

SCHEDULE = (5, 3)


def random_tree(task, index, rng):
    """A tree of legal lines, and each node's true state."""
    tree = task.new_tree(index)
    problem = task.problems[index]
    truth = {}
    layer = [tree.root]
    for children in SCHEDULE:
        parents = layer
        layer = []
        for parent in parents:
            for _ in range(children):
                step = countdown.random_route(rng, countdown.state(problem, task.text(parent)))[0]
                tokens = task.tokenizer.encode(lines.write([step]) + "\n", add_special_tokens=False)
                layer.append(Segment(np.array(tokens, np.int32), parent, Author.POLICY))
                truth[layer[-1]] = countdown.state(problem, task.text(layer[-1]))
    return tree, truth


def quality(trees, truths, states, threshold):
    both = found = true = 0
    for tree, truth, own in zip(trees, truths, states, strict=True):
        classes = merged(tree, dict(zip(truth, own, strict=True)), threshold).classes
        for a, b in itertools.combinations(truth, 2):
            together = classes[a] is classes[b]
            same = truth[a] == truth[b]
            both = both + (together and same)
            found = found + together
            true = true + same
    return f"{both / max(found, 1):4.0%} / {both / true:4.0%}", true


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the summariser")
    parser.add_argument("--problems", type=int, default=30)
    args = parser.parse_args()
    given = {"model": args.model, "data": f"generated:countdown,count={args.problems}", "reward": "countdown"}
    columns = {}
    rng = random.Random(0)
    with prepare(Config.build(given)) as job:
        trees, truths = zip(*(random_tree(job.task, index, rng) for index in range(args.problems)), strict=True)
        sampler = sampler_for(load_policy(args.model, job.config.engine), Truncation(), job.ledger)
        for name in ("path", "summary"):
            settings = job.config.graph.model_copy(update={"state": name})
            function = state_function(settings, job.task, job.config.engine, job.ledger)
            columns[name] = grow(sampler, [function(tree, list(t)) for tree, t in zip(trees, truths, strict=True)])
            columns[f"{name}, any numbers"] = [[State(0, s.embedding) for s in own] for own in columns[name]]

    print("precision / recall\nthreshold" + "".join(f"{name:>22}" for name in columns))
    for threshold in THRESHOLDS:
        cells = [quality(trees, truths, states, threshold) for states in columns.values()]
        print(f"{threshold:9}" + "".join(f"{cell:>22}" for cell, _ in cells))
    print(f"{sum(map(len, truths))} nodes, {cells[0][1]} true pairs, {job.ledger['tokens/summary']} summary tokens.")


if __name__ == "__main__":
    main()
