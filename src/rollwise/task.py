"""A task joins problems, their prompts and their rewards: it plants trees and scores their leaves."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollwise.errors import RollwiseError
from rollwise.rewards.scorer import Response, Scorer, TrainerState
from rollwise.tasks.problem import Problem
from rollwise.tasks.prompts import Prompter, fit_prompts
from rollwise.tasks.settings import ChatSettings, DataSettings
from rollwise.tree import Finish, Segment, Tree

log = logging.getLogger(__name__)

_GOLDS_TRIED = 200


@dataclass(frozen=True)
class Task:
    problems: Sequence[Problem]
    tokenizer: Any
    chat: ChatSettings
    prompter: Prompter
    scorer: Scorer
    longest_prompt: int

    def plant(self, index: int, key: int = 0, visit: int = 1) -> Tree:
        """A tree that is only the prompt."""
        tokens = np.array(self.prompter.encode(self.problems[index]), np.int32)
        if not len(tokens):
            raise RollwiseError(f"{self.problems[index].where}: the prompt has no tokens.")
        return Tree(index, Segment(tokens, key=key), visit)

    def text(self, segment: Segment) -> str:
        """What the policy wrote on the way to this segment, without special tokens or its stop token."""
        tokens = segment.answer()[: -1 if segment.finish is Finish.STOP else None]
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def response(self, tree: Tree, leaf: Segment) -> Response:
        return Response(self.problems[tree.problem], self.text(leaf), leaf.answer(), leaf.finish is Finish.LENGTH)

    def score(self, leaves: Sequence[tuple[Tree, Segment]], state: TrainerState) -> None:
        scores = self.scorer.score([self.response(tree, leaf) for tree, leaf in leaves], state)
        for (_, leaf), score in zip(leaves, scores, strict=True):
            leaf.reward, leaf.correct, leaf.parts = score.reward, score.correct, score.parts


def make_task(
    problems: Sequence[Problem],
    scorer: Scorer,
    tokenizer: Any,
    system: str | None,
    chat: ChatSettings,
    dataset: DataSettings,
    room: int | None,
) -> Task:
    """The task of those problems whose prompts fit. Others are refused, or counted and reported."""
    prompter = Prompter(tokenizer, system, chat)
    kept, _, longest = fit_prompts(problems, prompter, room, dataset)
    return Task(kept, tokenizer, chat, prompter, scorer, longest)


def check_golds(scorer: Scorer, problems: Sequence[Problem]) -> None:
    """Raise where a reward lacks what it needs, and warn of golds that it cannot read, by a quick sample."""
    scorer.check(problems)
    sample = problems[:: len(problems) // _GOLDS_TRIED + 1]
    if unreadable := scorer.unreadable(sample):
        log.warning(
            "The reward cannot read %d of %d golds tried, such as %r (%s). rollwise data lists them all.",
            *(len(unreadable), len(sample), unreadable[0].answer, unreadable[0].where),
        )


def room_for_prompts(model_config: Any, max_tokens: int) -> int | None:
    """How long a prompt may be, if the model has a limit."""
    context = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if not context or context < 0:
        return None
    if context <= max_tokens:
        raise RollwiseError(f"max_tokens is {max_tokens}, but the model's whole context is {context} tokens.")
    return int(context) - max_tokens
