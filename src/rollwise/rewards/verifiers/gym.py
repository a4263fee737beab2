"""The `reasoning-gym` reward: each task's own scorer, in a worker that limits its time and memory."""

import base64
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollwise.data.gym import NAME, gym_tasks
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.rewards.base import Failed, Outcome, Response, Reward, TrainerState
from rollwise.rewards.verifiers.extract import closed_boxes
from rollwise.rewards.verifiers.markup import answer_tags
from rollwise.rewards.verifiers.pool import Pool, Request

# These scorers run an answer as Python: by `eval`, or by SymPy's parser, which also runs the strings in it.
_BY_EVAL = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
_BY_SYMPY = {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
_NAME = re.compile(r"[A-Za-z_]\w*")
_HARMLESS_NAME = re.compile(r"[A-Z]+|[a-z_]|a?(sin|cos|tan|cot|sec|csc)h?|sqrt|exp|log|ln|pi|Abs")


@dataclass(frozen=True, slots=True)
class Gym(Reward):
    pool: Pool

    def check(self, problems: Sequence[Problem]) -> None:
        tasks = gym_tasks()
        if strays := [problem for problem in problems if _task(problem) not in tasks]:
            raise RollwiseError(
                f"The reward '{NAME}' needs a task's name in metadata.source_dataset, as --data {NAME}:TASK has it. "
                f"{len(strays)} of {len(problems)} problems have none (first: {strays[0].where})."
            )

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        self.check([response.problem for response in responses])
        answers = [_answer(response) for response in responses]
        requests = [_request(response.problem, answer) for response, answer in zip(responses, answers, strict=True)]
        return [
            reply.outcome(answer) if isinstance(reply, Failed) else Outcome(reply, answer)
            for reply, answer in zip(self.pool.map(requests), answers, strict=True)
        ]


def _task(problem: Problem) -> str | None:
    metadata = problem.columns.get("metadata")
    return metadata.get("source_dataset") if isinstance(metadata, Mapping) else None


def _answer(response: Response) -> str | None:
    """The last answer tag or box, or else all of a finished reply. None if it is not safe to score."""
    text = response.answering
    marked = answer_tags(text) or closed_boxes(text, response.truncated)
    if response.truncated and not marked:
        return None
    answer = marked[-1].content if marked else text.strip()
    task = _task(response.problem)
    if task in _BY_EVAL | _BY_SYMPY and not _is_inert(answer, barred="\\" if task in _BY_EVAL else "\\'\""):
        return None
    return answer or None


def _is_inert(answer: str, barred: str) -> bool:
    """Whether, as Python, it can name nothing but symbols and mathematical functions."""
    has_plain_signs = answer.isascii() and set(barred).isdisjoint(answer)
    return has_plain_signs and all(map(_HARMLESS_NAME.fullmatch, _NAME.findall(answer)))


def _request(problem: Problem, answer: str | None) -> Request:
    """The entry is pickled, since scorers tell its tuples from lists."""
    entry = base64.b64encode(pickle.dumps(dict(problem.columns))).decode()
    return "gym_worker", "score", _task(problem), answer, entry
