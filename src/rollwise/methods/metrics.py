"""What a step's rollout looked like. The names are TRL's wherever the meaning is."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rollwise.methods.credit import Lesson, all_equal
from rollwise.methods.eframe import CATEGORIES, category
from rollwise.tree import Finish, Origin, Tree


def answer_metrics(trees: Sequence[Tree]) -> dict[str, float]:
    """Of the first round, before any filter or redraw, so that all methods compare."""
    groups = [tree.leaves() for tree in trees]
    leaves = [leaf for group in groups for leaf in group]
    edges = [edge for tree in trees for edge in tree.edges()]
    rewards = [[leaf.reward for leaf in group if leaf.reward is not None] for group in groups]
    scored = [reward for group in rewards for reward in group]
    return {
        "reward": fmean(scored) if scored else np.nan,
        "reward_std": float(np.std(scored, ddof=1)) if len(scored) > 1 else 0,
        "accuracy": fmean(leaf.correct for leaf in leaves),
        "frac_reward_zero_std": fmean(map(all_equal, rewards)),
        "completions/mean_length": fmean(leaf.end - leaf.path()[0].end for leaf in leaves),
        "completions/clipped_ratio": fmean(leaf.finish is Finish.LENGTH for leaf in leaves),
        "entropy": sum(edge.entropy for edge in edges) / sum(len(edge.tokens) for edge in edges),
    }


def signal_metrics(lessons: Sequence[Lesson], prompts: int) -> dict[str, float]:
    """The share of prompts with some advantage, and whether the step has any; with and without replay."""
    fresh = [any(lesson.fresh.values()) for lesson in lessons]
    either = [any(lesson.fresh.values()) or any(lesson.replayed.values()) for lesson in lessons]
    return {
        "effective/prompts": sum(either) / prompts,
        "effective/prompts_fresh": sum(fresh) / prompts,
        "effective/step": int(any(either)),
        "effective/step_fresh": int(any(fresh)),
    }


def category_metrics(lessons: Sequence[Lesson], rule: str) -> dict[str, float]:
    counts = Counter(category(s, advantage, rule) for lesson in lessons for s, advantage in lesson.fresh.items())
    hard = sum(not any(leaf.correct for leaf in lesson.tree.leaves()) for lesson in lessons)
    rescued = sum(any(leaf.correct for leaf in lesson.tree.leaves(Origin.EXPLORED)) for lesson in lessons)
    return {f"samples/{name}": counts[name] for name in CATEGORIES} | {"prompts/hard": hard, "prompts/rescued": rescued}
