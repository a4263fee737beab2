"""Putting solved examples before every prompt of a task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollwise.data.messages import content_parts, content_text, prompt_text
from rollwise.data.multimodal import placed
from rollwise.data.problem import Message, Problem
from rollwise.rollout.task import Task
from rollwise.tree import Segment, Tree


@dataclass(frozen=True)
class Example:
    problem: Problem
    response: str
    """As the model wrote it."""
    message: Message
    """The same as a turn, for a chat template to write."""


@dataclass(frozen=True)
class _FewShotTask(Task):
    """The model reads the examples. Rewards see each problem as it was, and its answer alone."""

    shown: Sequence[Problem] = ()
    separator: str = ""
    """What follows each example in raw text. An answer ends there too, or the model would go on to invent more."""

    def new_tree(self, index: int, key: int = 0, visit: int = 1) -> Tree:
        tokens, images = self.prompter.present(self.shown[index])
        return Tree(index, Segment(np.array(tokens, np.int32), key=key, images=images), visit)

    def text(self, segment: Segment) -> str:
        return super().text(segment).removesuffix(self.separator)


def with_examples(task: Task, examples: Sequence[Example]) -> Task:
    """As earlier turns of the chat; or, where prompts are raw or already templated, as text before each."""
    prompter = task.prompter
    separator = "" if prompter.template else _separator(examples)
    shown = [_preceded(problem, examples, task, separator) for problem in task.problems]
    changes: dict[str, Any] = {
        "longest_prompt": max(prompter.lengths(shown)),
        "stop": (*task.stop, separator) if separator else task.stop,
    }
    return task.recast(_FewShotTask, **changes, shown=shown, separator=separator)


def _preceded(problem: Problem, examples: Sequence[Example], task: Task, separator: str) -> Problem:
    prompter = task.prompter
    if prompter.is_templated(problem):
        end = (task.tokenizer.eos_token or "") + "\n"
        solved = "".join(prompter.text(example.problem) + example.response + end for example in examples)
        return replace(problem, prompt=f"{solved}{problem.prompt}")
    messages = _messages(problem)
    system = [message for message in messages if message["role"] == "system"]
    own = [message for message in messages if message["role"] != "system"]
    if not prompter.template:
        solved = "".join(_raw(example).rstrip("\n") + separator for example in examples)
        if (
            isinstance(problem.prompt, str) and not problem.preamble
        ):  # as a message, its control tokens would become text
            return replace(problem, prompt=solved + problem.prompt)
        first = own[0] | {"content": solved + content_text(own[0])}
        return problem.with_messages([*system, first, *own[1:]])
    turns = [message for example in examples for message in _turns(example)]
    pictures = tuple(picture for example in examples for picture in example.problem.pictures)
    return replace(problem.with_messages([*system, *turns, *own]), pictures=pictures + problem.pictures)


def _messages(problem: Problem) -> list[Message]:
    messages = list(problem.conversation.messages)
    return placed(messages, len(problem.pictures)) if problem.pictures else messages


def _turns(example: Example) -> list[Message]:
    messages = [message for message in _messages(example.problem) if message["role"] != "system"]
    begun = content_parts(messages.pop()) if messages[-1]["role"] == "assistant" else []
    answer = content_text({"content": begun}) + example.message["content"]
    return [*messages, example.message | {"content": answer}]


def _raw(example: Example) -> str:
    return prompt_text(list(example.problem.conversation.messages), system=False) + example.response


def _separator(examples: Sequence[Example]) -> str:
    """More line breaks than any example has in a row."""
    separator = "\n\n"
    while any(separator in _raw(example).rstrip("\n") for example in examples):
        separator += "\n"
    return separator
