"""A task joins problems, their prompts and their rewards: it starts trees and scores their leaves."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from rollwise.data.image_processor import Images
from rollwise.data.problem import Problem
from rollwise.data.prompts import Prompter
from rollwise.data.reasoning import opens_reasoning
from rollwise.data.settings import ChatSettings
from rollwise.environments.base import Environment
from rollwise.environments.stateful import Stateful, opened
from rollwise.errors import RollwiseError
from rollwise.execution.faults import Failure
from rollwise.rewards.base import Outcome
from rollwise.rewards.calls import as_failed
from rollwise.rewards.decoding import Decoder
from rollwise.rewards.mixed import MixedScorer
from rollwise.rewards.scorer import Response, TrainerState
from rollwise.tree import Author, Finish, Segment, Tree

log = logging.getLogger(__name__)

_GOLDS_TRIED = 200
_PROMPTS_KEPT = 512  # a prompt comes back for each round of scoring, and with a stored answer

_Kind = TypeVar("_Kind", bound="Task")


@dataclass(frozen=True)
class Task:
    problems: Sequence[Problem]
    tokenizer: Any
    chat: ChatSettings
    prompter: Prompter
    decode: Decoder
    scorer: MixedScorer
    longest_prompt: int
    environment: Environment | None = None
    stop: tuple[str, ...] = ()
    """The stop strings."""
    context: int | None = None
    """The model's limit on a sequence, if it has one."""

    @property
    def stateful(self) -> Stateful | None:
        return self.environment if isinstance(self.environment, Stateful) else None

    def recast(self, kind: type[_Kind], **changes: Any) -> _Kind:
        """The same task as a subclass. It takes over the fields, and none of the cached prompts."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(self)} | changes)

    def new_tree(self, index: int, key: int = 0, visit: int = 1) -> Tree:
        """A tree that is only the prompt; or with state, only the part of it that `reset` cannot change."""
        tokens, images = self._presented(index)
        if not tokens:
            raise RollwiseError(f"{self.problems[index].where}: the prompt has no tokens.")
        if self.stateful:
            tokens = self._before_opening(self.problems[index], tokens)
        return Tree(index, Segment(np.array(tokens, np.int32), key=key, images=images), visit)

    def opening(self, tree: Tree, problem: Problem) -> Segment:
        """Attach the rest of the prompt, as one episode's `reset` has left it."""
        assert self.stateful is not None
        tokens = self.prompter.encode(problem)
        root = tree.root
        if (added := len(tokens) - self.longest_prompt) > self.stateful.settings.observation_tokens:
            raise RollwiseError(
                f"{problem.where}: reset adds {added:,} tokens or more to the prompt, which is never cut. "
                "Raise --agent.observation-tokens."
            )
        if tokens[: root.end] != root.tokens.tolist():
            raise RollwiseError(f"{problem.where}: what reset returns changes how the prompt begins.")
        return Segment(np.array(tokens[root.end :], np.int32), root, Author.ENVIRONMENT)

    def text(self, segment: Segment) -> str:
        """What the policy wrote on the way to this segment, without control tokens or stop tokens."""
        return self.up_to_stop(self.decode([token for turn in segment.turns() for token in turn.unstopped]), segment)

    def stop_token(self, turn: Segment) -> str:
        """The token that ended it, if one did."""
        return str(self.tokenizer.decode(turn.tokens[len(turn.unstopped) :]))

    def transcript(self, leaf: Segment) -> str:
        """The same, with an agent's observations and a program's other branches, for people to read."""
        if not self.environment:
            return self.text(leaf)
        text = ""
        for before, segment in itertools.pairwise(leaf.history()):
            if segment.parent is not before:
                text += f"\n[another branch, from token {segment.start}]\n"
            text += self.decode(segment.unstopped)
        return text

    def responses(self, leaves: Sequence[tuple[Tree, Segment]]) -> list[Response]:
        empty = {index: self.empty_response(index) for index in {tree.problem for tree, _ in leaves}}
        return [self._response(empty[tree.problem], leaf) for tree, leaf in leaves]

    def empty_response(self, index: int) -> Response:
        """What all responses to a problem share."""
        rendered = self._rendered(index)
        in_reasoning = opens_reasoning(rendered)
        return Response(
            self.problems[index], "", in_reasoning=in_reasoning, rendered=rendered, reader=self.decode.reader
        )

    def score(self, leaves: Sequence[tuple[Tree, Segment]], state: TrainerState) -> None:
        scores = self.scorer.score(self.responses(leaves), state)
        self.release([leaf for _, leaf in leaves])
        for (_, leaf), score in zip(leaves, scores, strict=True):
            leaf.reward = score.reward if len(leaf.tokens) else None  # a program that never called
            leaf.correct = score.correct
            leaf.parts = score.parts
            leaf.failure = score.failure

    def release(self, leaves: Sequence[Segment]) -> None:
        """Give up the instances of episodes that are scored."""
        if self.stateful:
            self.stateful.release(leaves)

    def _before_opening(self, problem: Problem, tokens: list[int]) -> list[int]:
        """Up to the last control token before the text of `reset`, since no token reaches across one."""
        common = os.path.commonprefix([tokens, self.prompter.encode(opened(problem, "?"))])  # noqa: RUF071
        controls = self.tokenizer.added_tokens_decoder
        ends = [end for end, token in enumerate(common[: len(tokens) - 1], 1) if token in controls]
        return tokens[: max(ends, default=1)]

    @functools.cached_property
    def _presented(self) -> Callable[[int], tuple[list[int], Images | None]]:
        return functools.lru_cache(_PROMPTS_KEPT)(lambda index: self.prompter.present(self.problems[index]))

    @functools.cached_property
    def _rendered(self) -> Callable[[int], str]:
        return functools.lru_cache(_PROMPTS_KEPT)(lambda index: self.prompter.text(self.problems[index]))

    def _response(self, empty: Response, leaf: Segment) -> Response:
        response = replace(empty, token_ids=leaf.answer(), truncated=leaf.finish is Finish.LENGTH)
        if self.environment is None:
            return replace(response, text=self.text(leaf))
        seen = leaf.observations()
        root, *below = leaf.path()
        rendered = self.tokenizer.decode(root.tokens) if leaf.episode else empty.rendered
        before = "".join(self.tokenizer.decode(segment.tokens) for segment in below[:-1])
        response = replace(
            response,
            text=self.up_to_stop(self.decode(leaf.unstopped), leaf),
            earlier=[message for each in seen for message in each.messages],
            calls=sum(each.calls for each in seen),
            in_reasoning=opens_reasoning(f"{rendered}{before}"),
            rendered=rendered,
            outage=any(each.outage for each in seen),
        )
        if leaf.episode:
            return replace(response, verdict=_verdict(leaf.episode.result, has_replies=len(leaf.tokens) > 0))
        if not self.stateful or (episode := self.stateful.ended.get(leaf)) is None:
            return response
        return replace(
            response,
            problem=episode.problem,
            rendered=self.prompter.text(episode.problem),
            outage=response.outage or episode.outage,
            environment=episode.instance.object,
            environment_reward=episode.reward,
        )

    def up_to_stop(self, text: str, segment: Segment) -> str:
        """The token that completes a stop string may go on beyond it. That part is trained, but is no answer."""
        if segment.finish is not Finish.STRING:
            return text
        return text[: min((text.index(stop) + len(stop) for stop in self.stop if stop in text), default=None)]


def _verdict(result: float | Failure | None, *, has_replies: bool) -> Outcome | None:
    """A program's failure counts as a reward's does. Without a reply, it cannot be the policy's fault."""
    if isinstance(result, Failure):
        failed = as_failed(result)
        return replace(failed, by_response=failed.by_response and has_replies).outcome()
    return None if result is None else Outcome(None if math.isnan(result) else result)


def check_golds(scorer: MixedScorer, problems: Sequence[Problem]) -> None:
    """Raise where a reward lacks what it needs, and warn of golds that it cannot read, by a quick sample."""
    scorer.check(problems)
    stride = len(problems) // _GOLDS_TRIED + 1
    sample = problems[::stride]
    if unreadable := scorer.unreadable(sample):
        log.warning(
            "The reward cannot read %d of %d golds tried, such as %r (%s). rollwise data counts them all.",
            *(len(unreadable), len(sample), unreadable[0].answer, unreadable[0].where),
        )


def check_tools(task: Task) -> None:
    """Raise where a row would offer the agent a tool that nothing runs."""
    runnable = {tool["function"]["name"] for tool in task.environment.tools} if task.environment else set()
    for problem in task.problems if runnable else ():
        if others := [tool["function"]["name"] for tool in problem.tools if tool["function"]["name"] not in runnable]:
            raise RollwiseError(
                f"{problem.where}: the row offers the tool '{others[0]}', which the agent does not have. "
                "Add it to the agent's tools, or name the row's column in --dataset.ignore."
            )
