"""Scoring a few texts."""

from rollwise.data.problem import Problem
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.rewards.scorer import Response, Scorer
from rollwise.rewards.settings import RewardSettings

SUM = Problem("12 + 7?", "19", where="sums.jsonl, line 1")
CHAT = [{"role": "user", "content": "12 + 7?"}]


def make(*rewards, max_tokens=None, **settings):
    return Scorer(rewards, RewardSettings(**settings), max_tokens)


def graded(reward, problem, *texts, **sandbox):
    """The scores of a reward that runs programs."""
    with Scorer([reward], RewardSettings(), sandbox=SandboxSettings(**sandbox)) as scorer:
        return scorer.score(responses(*texts, problem=problem))


def responses(*texts, problem=SUM):
    return [Response(problem, text) for text in texts]


def rewards(scorer, batch):
    with scorer:
        return [score.reward for score in scorer.score(batch)]
