"""Supervised rows as trees: the assistant's turns are the policy's segments, and all else is their context."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollwise.data.dialogues import Dialogue, read_dialogue
from rollwise.data.problem import Problem
from rollwise.data.prompts import Prompter, fit_lengths
from rollwise.data.settings import DataSettings
from rollwise.data.turns import Turn, running_turns, templated_turns
from rollwise.environments.base import Environment, TurnBased
from rollwise.errors import RollwiseError, blamed
from rollwise.rollout.task import Task
from rollwise.tree import Author, Segment, Tokens

_NO_TOKEN = "the prompt or one of the assistant's turns has no token of its own."


@dataclass(frozen=True, slots=True)
class Piece:
    """What a segment is made from, each time that its row is drawn."""

    tokens: Tokens
    author: Author
    parent: int | None
    """Its place among the row's pieces."""
    pictured: Turn | None = None
    """For a root with pictures. The processor puts their tokens into its prompt when it is needed."""


@dataclass(frozen=True, slots=True)
class Demonstration:
    pieces: Sequence[Piece]
    length: int
    """Of its longest sequence, in tokens."""

    @property
    def trained_tokens(self) -> int:
        return sum(len(piece.tokens) for piece in self.pieces if piece.author is Author.POLICY)

    def texts(self, tokenizer: Any) -> list[tuple[bool, str]]:
        """Whether each piece carries a loss, and its text."""
        return [(piece.author is Author.POLICY, tokenizer.decode(piece.tokens)) for piece in self.pieces]

    def turns(self, prompter: Prompter) -> list[Segment]:
        """The segments that are trained, below new copies of all that precedes them."""
        segments: list[Segment] = []
        for piece in self.pieces:
            if piece.pictured:
                tokens, images = prompter.present_text(piece.pictured.prompt, piece.pictured.pictures)
                segments.append(Segment(np.array(tokens, np.int32), images=images))
            else:
                parent = None if piece.parent is None else segments[piece.parent]
                unsampled = np.zeros(len(piece.tokens), np.float32)
                segments.append(Segment(piece.tokens, parent, piece.author, logprobs=unsampled))
        return [segment for segment in segments if segment.author is Author.POLICY]


@dataclass(frozen=True, kw_only=True)
class SupervisedTask(Task):
    demonstrations: Sequence[Demonstration]
    """One for each problem."""


def with_demonstrations(
    task: Task, context: int | None, settings: DataSettings, parts: Mapping[str, DataSettings]
) -> SupervisedTask:
    """Every row is encoded here, so that a faulty one stops the run before the model loads. `parts` are the layouts."""
    encoder = DemonstrationEncoder(task.prompter, task.environment)
    demonstrations = [encoder.encode(problem, parts[problem.part]) for problem in task.problems]
    lengths = [demonstration.length for demonstration in demonstrations]
    limit = context if context and context > 0 else None
    kept = fit_lengths(task.problems, lengths, limit, settings, "rows with their completions", "Shorten them")
    changes: dict[str, Any] = {
        "problems": [task.problems[index] for index in kept],
        "demonstrations": [demonstrations[index] for index in kept],
        "longest_prompt": max(lengths[index] for index in kept),
    }
    return task.recast(SupervisedTask, **changes)


class DemonstrationEncoder:
    def __init__(self, prompter: Prompter, environment: Environment | None = None) -> None:
        self._prompter = prompter
        self._environment = environment
        self._stop_token = prompter.tokenizer.eos_token or ""
        self._is_text_protocol = isinstance(environment, TurnBased) and not environment.tools

    def encode(self, problem: Problem, settings: DataSettings) -> Demonstration:
        with blamed(problem.where or "A row"):
            turns = list(self._turns(read_dialogue(problem, settings), problem))
            return self._demonstration(problem, turns)

    def _turns(self, dialogue: Dialogue, problem: Problem) -> Iterator[Turn]:
        environment = self._environment
        if environment and dialogue.problem is not problem:  # its prompt was read anew, from a transcript
            dialogue = replace(dialogue, problem=environment.introduce(dialogue.problem))
        asked = dialogue.problem
        is_begun = not isinstance(asked.prompt, str) and asked.prompt[-1]["role"] == "assistant"
        if is_begun or self._is_text_protocol or not self._prompter.template or self._prompter.is_templated(asked):
            return running_turns(dialogue, self._prompter, self._stop_token)
        return templated_turns(dialogue, self._prompter)

    def _demonstration(self, problem: Problem, turns: Sequence[Turn]) -> Demonstration:
        """A turn continues the latest one as far as their tokens agree. Only a root can hold pictures."""
        pieces: list[Piece] = []
        path: dict[int, int] = {}  # the pieces down to the latest turn, with the position at which each ends
        latest: list[int] = []
        pictures = 0
        length = 0
        encoded = self._piece_by_piece(turns) if self._is_text_protocol else (self._whole(problem, t) for t in turns)
        for turn, (tokens, start) in zip(turns, encoded, strict=True):
            shared = _shared(latest, tokens[:start]) if len(turn.pictures) == pictures else 0
            path = {index: end for index, end in path.items() if end <= shared}
            for author, end in ((Author.ENVIRONMENT if path else Author.PROMPT, start), (Author.POLICY, len(tokens))):
                parent = max(path, default=None)
                if own := tokens[max(path.values(), default=0) : end]:
                    pictured = turn if turn.pictures and parent is None else None
                    path[len(pieces)] = end
                    pieces.append(Piece(np.array(own, np.int32), author, parent, pictured))
            latest = tokens
            pictures = len(turn.pictures)
            length = max(length, len(tokens) + self._prompter.picture_tokens(turn.prompt, turn.pictures))
        return Demonstration(pieces, length)

    def _piece_by_piece(self, turns: Sequence[Turn]) -> Iterator[tuple[list[int], int]]:
        """As in an episode, no token spans the policy's text and the environment's."""
        encode = functools.partial(self._prompter.tokenizer.encode, add_special_tokens=False, verbose=False)
        read = turns[0].prompt
        tokens, _ = self._prompter.present_text(read)
        for turn in turns:
            before = tokens + encode(turn.prompt.removeprefix(read))
            tokens = before + encode(turn.text.removeprefix(turn.prompt))
            if not 0 < len(before) < len(tokens):
                raise RollwiseError(_NO_TOKEN)
            read = turn.text
            yield tokens, len(before)

    def _whole(self, problem: Problem, turn: Turn) -> tuple[list[int], int]:
        """The tokens of the whole text, and where the turn starts: as in TRL, where they part from the prompt's."""
        prompt, _ = self._prompter.present_text(turn.prompt)
        tokens, _ = self._prompter.present_text(turn.text)
        start = _shared(prompt, tokens)
        if not 0 < start < len(tokens):
            raise RollwiseError(_NO_TOKEN)
        if start < len(prompt):
            finding = "the prompt ends in other tokens once the completion follows it"
            if turn.pictures:
                raise RollwiseError(f"{finding}. Mend the white space between them, or the chat template.")
            self._prompter.warn(problem, f"{finding}, so training starts where they part")
        return tokens, start


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of their common prefix."""
    partings = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(partings, min(len(first), len(second)))
