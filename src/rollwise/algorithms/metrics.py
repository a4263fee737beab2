"""What a step's rollout looked like. The names are TRL's wherever the meaning is."""

import math
from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rollwise.algorithms.batch import Batch, has_signal
from rollwise.algorithms.rules import all_equal
from rollwise.execution.faults import Failure
from rollwise.tree import Finish, Segment, Tree


def answer_metrics(trees: Sequence[Tree], agent: bool = False) -> dict[str, float]:
    """Of the first round, before any filter or redraw, so that all methods compare.

    A long answer branches more often than a short one, so the children of an edge share its weight.
    """
    weights: dict[Segment, float] = {}
    for edge in (edge for tree in trees for edge in tree.edges()):
        above = None if edge.episode else edge.above  # a program's branches are all one answer
        weights[edge] = weights[above] / len(above.tip.children) if above in weights else 1

    def mean(value: Callable[[Segment], Any], segments: Collection[Segment]) -> float:
        return float(np.average([value(s) for s in segments], weights=[weights[s] for s in segments]))

    groups = [tree.leaves() for tree in trees]
    leaves = [leaf for group in groups for leaf in group]
    scored = [leaf for leaf in leaves if leaf.reward is not None]
    judged = [leaf for leaf in leaves if leaf.is_judged]
    reward = mean(lambda leaf: leaf.reward, scored) if scored else np.nan
    variance = mean(lambda leaf: ((leaf.reward or 0) - reward) ** 2, scored) if scored else 0
    episodes = (
        {
            "agent/turns": mean(lambda leaf: len(leaf.turns()), leaves),
            "agent/calls": mean(lambda leaf: sum(seen.calls for seen in leaf.observations()), leaves),
        }
        if agent
        else {}
    )
    if any(tree.episodes for tree in trees):
        episodes["agent/failed"] = mean(lambda leaf: leaf.episode and isinstance(leaf.episode.result, Failure), leaves)
    length = mean(lambda edge: len(edge.tokens), weights)
    return episodes | {
        "reward": reward,
        "reward_std": math.sqrt(variance * len(scored) / max(len(scored) - 1, 1)),
        "accuracy": mean(lambda leaf: leaf.correct, judged) if judged else np.nan,
        "frac_reward_zero_std": fmean(all_equal([s.reward for s in g if s.reward is not None]) for g in groups),
        "completions/mean_length": mean(lambda leaf: leaf.written, leaves),
        "completions/clipped_ratio": mean(lambda leaf: leaf.finish is Finish.LENGTH, leaves),
        "completions/left_out_ratio": mean(lambda leaf: leaf.left_out, leaves),
        "entropy": mean(lambda edge: edge.entropy, weights) / length if length else 0,
    }


def signal_metrics(batch: Batch) -> dict[str, float]:
    """The share of prompts with some advantage, and whether the step has any; with and without replay."""
    fresh = [has_signal(group.fresh) for group in batch.groups]
    either = [has_signal(group.fresh) or has_signal(group.replayed) for group in batch.groups]
    return {
        "effective/prompts": sum(either) / len(batch.trees),
        "effective/prompts_fresh": sum(fresh) / len(batch.trees),
        "effective/step": int(any(either)),
        "effective/step_fresh": int(any(fresh)),
    }
