"""The control tokens that a supervised run teaches."""

from rollwise.rollout.demonstrations import SupervisedTask
from rollwise.rollout.task import Task
from rollwise.tree import Author


def taught_tokens(task: Task) -> set[int]:
    """Reinforcement learning has none: it trains only what the model writes already."""
    if not isinstance(task, SupervisedTask):
        return set()
    controls = set(task.tokenizer.added_tokens_decoder)
    turns = (piece for row in task.demonstrations for piece in row.pieces if piece.author is Author.POLICY)
    return {token for turn in turns for token in controls.intersection(turn.tokens.tolist())}
