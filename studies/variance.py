"""The bias and the noise of GraphPO's gradient, on tasks so small that the exact policy gradient is known.

    python studies/variance.py

An answer is five steps, each of which succeeds with a probability of 0.4. The policy has one logit for each problem,
step and state, and a state is the number of successes that count so far. rollwise merges, budgets and credits.

`cosine` is that of the mean gradient with the exact one. `noise` is how many steps of each problem must be sampled
until the variance is as small as the square of the mean's part along the exact gradient.
"""

import itertools
import math
import random
from dataclasses import dataclass

import numpy as np

from rollwise.algorithms.batch import ScoredGroup, weighted_terms
from rollwise.algorithms.graphpo.advantages import graph_advantages
from rollwise.algorithms.graphpo.merging import Classes, State
from rollwise.algorithms.graphpo.schedule import share_out
from rollwise.algorithms.settings import GraphSettings
from rollwise.tree import Author, Segment, Tree

STEPS = 5
SUCCESS = 0.4
SAMPLED_STEPS = 150_000  # for each arm and task


@dataclass(frozen=True)
class Problem:
    counted: tuple[int, ...]
    needed: int

    def state(self, answer):
        return sum(answer[step] for step in self.counted if step < len(answer))

    def reward(self, answer):
        return float(self.state(answer) >= self.needed)

    def add_score(self, gradient, answer, weight):
        """The gradient of the last step's log-prob."""
        gradient[len(answer) - 1, self.state(answer[:-1])] += weight * (answer[-1] - SUCCESS)


@dataclass(frozen=True)
class Arm:
    schedule: tuple[int, ...]
    merges: bool = True
    pooling: float = 0.7
    by_layer: bool = False
    """Whether each layer of a tree has the same weight. In the paper each edge has."""


TASKS = {
    "three of five steps must succeed": [Problem(tuple(range(STEPS)), 3)],
    "one step decides": [Problem((step,), 1) for step in range(STEPS)],
}
PAPER = (2, 5, 4, 2, 2)
CHAINS = (8, 1, 1, 1, 1)
ARMS = {
    "8 chains, as in GRPO": Arm(CHAINS, merges=False),
    "the paper's tree, unmerged": Arm(PAPER, merges=False),
    "GraphPO": Arm(PAPER),
    "GraphPO, layers weighted alike": Arm(PAPER, by_layer=True),
    "8 pooled chains": Arm(CHAINS, pooling=1),
}


def exact_gradient(problem):
    gradient = np.zeros((STEPS, STEPS))
    for answer in itertools.product((0, 1), repeat=STEPS):
        probability = math.prod(SUCCESS if step else 1 - SUCCESS for step in answer)
        for length in range(1, STEPS + 1):
            problem.add_score(gradient, answer[:length], probability * problem.reward(answer))
    return gradient


def grow(problem, arm, rng):
    """A scored tree, and the answer so far at each of its nodes."""
    tree = Tree(0, Segment(np.zeros(1, np.int32)))
    answers = {tree.root: ()}
    classes = Classes(tree, threshold=1)
    layer = [tree.root]
    novel = [True]
    for depth, children in enumerate(arm.schedule, 1):
        parents = [node for node, count in zip(layer, share_out(children, novel), strict=True) for _ in range(count)]
        layer = [Segment(np.array([rng.random() < SUCCESS], np.int32), parent, Author.POLICY) for parent in parents]
        answers |= {node: (*answers[node.parent], int(node.tokens[0])) for node in layer}
        if depth < STEPS:
            keys = [(depth, problem.state(answers[node])) if arm.merges else None for node in layer]
            novel = [classes.place(node, State(key)) for node, key in zip(layer, keys, strict=True)]
    for leaf in layer:
        leaf.reward = problem.reward(answers[leaf])
    return tree, answers


def sampled_gradient(problem, arm, rng):
    """One tree's, and the number of steps that were sampled for it."""
    tree, answers = grow(problem, arm, rng)
    advantages = graph_advantages(tree, GraphSettings(pooling=arm.pooling))
    layers = [{e: a for e, a in advantages.items() if e.depth == depth} for depth in range(1, STEPS + 1)]
    groups = [ScoredGroup(tree, part) for part in (layers if arm.by_layer else [advantages])]
    gradient = np.zeros((STEPS, STEPS))
    for term in weighted_terms(groups, "sequence", STEPS, lambda edge: [edge]):
        problem.add_score(gradient, answers[term.segment], term.weight * term.advantage)
    return gradient, len(advantages)


def measure(problems, arm):
    rng = random.Random(0)
    samples = []
    steps = 0
    while steps < SAMPLED_STEPS:
        gradients, costs = zip(*(sampled_gradient(problem, arm, rng) for problem in problems), strict=True)
        samples.append(np.ravel(gradients))
        steps += sum(costs)
    exact = np.ravel([exact_gradient(problem) for problem in problems])
    mean = np.mean(samples, axis=0)
    variance_of_mean = np.var(samples, axis=0, ddof=1).sum() / len(samples)
    signal = mean @ exact / np.linalg.norm(exact)
    cosine = signal / math.sqrt(mean @ mean - variance_of_mean)
    return cosine, variance_of_mean / signal**2 * steps / len(problems)


if __name__ == "__main__":
    for task, problems in TASKS.items():
        print(task)
        for name, arm in ARMS.items():
            cosine, noise = measure(problems, arm)
            print(f"  {name:32} cosine {cosine:.2f}  noise {noise:5.1f}", flush=True)
