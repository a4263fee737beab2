"""Sampling and scoring one set of problems. It has its own sampler and ledger, so training is untouched."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.evaluation.statistics import Outcomes, Sample, summarise
from rollwise.ledger import Ledger
from rollwise.methods.rollout import extend, grow
from rollwise.policy.drawing import Truncation
from rollwise.policy.loading import sampler_for
from rollwise.policy.model import Policy
from rollwise.policy.sampler import Request
from rollwise.rewards.scorer import Response, TrainerState
from rollwise.runs.files import Journal
from rollwise.task import Task
from rollwise.tasks.problem import Problem
from rollwise.tree import Segment, Tree, stream

FORMAT = 1


@dataclass(frozen=True)
class Protocol:
    samples: int
    temperature: float
    top_p: float
    max_tokens: int
    seed: int


def subset(problems: Sequence[Problem], limit: int | None, seed: int) -> list[Problem]:
    """A random choice, since files are often sorted by source or by difficulty."""
    count = min(limit or len(problems), len(problems))
    return [problems[index] for index in sorted(random.Random(seed).sample(range(len(problems)), count))]


def measure(
    policy: Policy,
    task: Task,
    protocol: Protocol,
    journal: Journal | None = None,
    state: TrainerState | None = None,
    on_progress: Callable[[int], None] = lambda done: None,
) -> Outcomes:
    """Responses that the journal already holds are scored again, but not sampled again."""
    k, count = protocol.samples, len(task.problems)
    saved = _saved(journal, task) if journal else {}
    chunk = max(1, 4 * policy.settings.max_rows // k)
    outcomes: list[Sequence[Sample]] = []
    for start in range(0, count, chunk):
        keys = [(index, sample) for index in range(start, min(start + chunk, count)) for sample in range(k)]
        lacking = list(dict.fromkeys(index for index, sample in keys if (index, sample) not in saved))
        fresh = _sample(policy, task, protocol, lacking) if lacking else {}
        responses = [saved.get(key) or fresh[key] for key in keys]
        scores = task.scorer.score(responses, state or TrainerState())
        samples = [
            Sample(s.reward, s.correct, s.extracted, len(r.token_ids), r.truncated, s.failure is not None)
            for r, s in zip(responses, scores, strict=True)
        ]
        if journal:
            journal.append(_row(*row) for row in zip(keys, responses, samples, strict=True) if row[0] not in saved)
        outcomes += [samples[at : at + k] for at in range(0, len(samples), k)]
        task.scorer.take_extras()
        on_progress(len(outcomes))
    return outcomes


def units(problems: Sequence[Problem]) -> list[str]:
    return [str(problem.prompt) for problem in problems]


def report(task: Task, outcomes: Outcomes) -> dict[str, Any]:
    """The summary, the rewards' own metrics, and a summary for each `data_source` where the data names any."""
    sources: dict[str, list[int]] = {}
    for index, problem in enumerate(task.problems):
        if (source := problem.columns.get("data_source")) is not None:
            sources.setdefault(str(source), []).append(index)
    by_source = {
        source: summarise([outcomes[i] for i in indices], units([task.problems[i] for i in indices]))
        for source, indices in sources.items()
    }
    summary = task.scorer.take_metrics() | summarise(outcomes, units(task.problems))
    return dict(sorted(summary.items(), key=lambda item: "/" in item[0])) | ({"sources": by_source} if sources else {})


def _sample(policy: Policy, task: Task, protocol: Protocol, indices: Sequence[int]) -> dict[tuple[int, int], Response]:
    async def answer(tree: Tree) -> list[Segment]:
        return await extend([(tree.root, Request(protocol.temperature, protocol.max_tokens))] * protocol.samples)

    trees = [task.plant(index, stream(protocol.seed, "eval", index)) for index in indices]
    grow(sampler_for(policy, Truncation(top_p=protocol.top_p), Ledger()), [answer(tree) for tree in trees])
    return {(t.problem, sample): task.response(t, leaf) for t in trees for sample, leaf in enumerate(t.leaves())}


def _row(key: tuple[int, int], response: Response, sample: Sample) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "index": key[0],
        "sample": key[1],
        "prompt": response.problem.prompt,
        "answer": response.problem.answer,
        "response": response.text,
        "reward": sample.reward,
        "correct": sample.correct,
        "truncated": response.truncated,
        "token_ids": response.token_ids,
    }


def _saved(journal: Journal, task: Task) -> dict[tuple[int, int], Response]:
    journal.rewind()
    return {
        (row["index"], row["sample"]): Response(
            task.problems[row["index"]], row["response"], row["token_ids"], row["truncated"]
        )
        for row in journal.read()
    }
