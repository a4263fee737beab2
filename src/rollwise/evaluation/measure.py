"""Sampling and scoring one set of problems. It has its own sampler, and by default its own ledger."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rollwise.data.labels import labels
from rollwise.data.problem import Problem
from rollwise.environments.program import Program
from rollwise.evaluation.statistics import Outcomes, Sample, is_judged, summarise
from rollwise.inference.request import Request
from rollwise.inference.sampler import Samplers
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.rewards.scorer import Response, Score, TrainerState
from rollwise.rollout.growth import grow
from rollwise.rollout.task import Task
from rollwise.rollout.writers import writer_for
from rollwise.storage.files import Journal
from rollwise.storage.rows import is_response
from rollwise.tree import Segment, stream

FORMAT = 1

Item = TypeVar("Item")
Key = tuple[int, int]  # a problem's index, and which of its samples


@dataclass(frozen=True)
class Decoding:
    """How the answers of an evaluation are sampled."""

    samples: int
    temperature: float
    top_p: float
    max_tokens: int
    seed: int

    @property
    def greedy(self) -> "Decoding":
        return replace(self, samples=1, temperature=0)


def subset(problems: Sequence[Item], limit: int | None, seed: int) -> list[Item]:
    """A random choice, since files are often sorted by source or by difficulty."""
    count = min(limit or len(problems), len(problems))
    return [problems[index] for index in sorted(random.Random(seed).sample(range(len(problems)), count))]


def measure(
    samplers: Samplers,
    task: Task,
    decoding: Decoding,
    journal: Journal | None = None,
    state: TrainerState | None = None,
    on_progress: Callable[[int], None] = lambda done: None,
    ledger: Ledger | None = None,
) -> Outcomes:
    """The journal gets each response as it ends, and their scores at the end. What it holds is not sampled again.

    An episode with state, or a program's, is always played again: its reward needs more than its text.
    """
    k = decoding.samples
    count = len(task.problems)
    ledger = ledger or Ledger()
    writer = writer_for(task, ledger)
    request = Request(decoding.temperature, decoding.max_tokens, task.stop)
    responses = _saved(journal, task) if journal else {}
    unscored: list[Segment] = []

    async def answer(index: int) -> None:
        tree = task.new_tree(index, stream(decoding.seed, "eval", index))
        leaves = await writer.answers(tree, [tree.root] * k, request)
        unscored.extend(leaves)
        written = task.responses([(tree, leaf) for leaf in leaves])
        fresh = {(index, i): response for i, response in enumerate(written) if (index, i) not in responses}
        responses.update(fresh)
        if journal:
            journal.append(_row(key, response) for key, response in fresh.items())
        on_progress(len(responses) // k)

    samples: dict[Key, Sample] = {}
    sampler = samplers(Truncation(top_p=decoding.top_p), ledger)
    at_once = task.stateful.settings.concurrency if task.stateful else 4 * sampler.width
    chunk = max(1, at_once // k)  # a broken reward shows after one of these
    for start in range(0, count, chunk):
        keys = [(index, sample) for index in range(start, min(start + chunk, count)) for sample in range(k)]
        if lacking := dict.fromkeys(index for index, sample in keys if (index, sample) not in responses):
            grow(sampler, [answer(i) for i in lacking])
        batch = [responses[key] for key in keys]
        for key, response, score in zip(keys, batch, task.scorer.score(batch, state or TrainerState()), strict=True):
            samples[key] = _sample(response, score)
        ledger.add("calls/verifier", len(batch))
        task.release(unscored)
        unscored.clear()
        task.scorer.take_extras()
    if journal:
        journal.replace(_row(key, responses[key], **_verdict(s)) for key, s in samples.items())
    return [[samples[index, sample] for sample in range(k)] for index in range(count)]


def units(problems: Sequence[Problem]) -> list[str]:
    return [problem.identity for problem in problems]


def report(task: Task, outcomes: Outcomes) -> dict[str, Any]:
    """The summary, the rewards' own metrics, and a summary for each named data set and each `data_source`.

    A set on which the reward failed too often has none.
    """
    sources: dict[str, list[int]] = {}
    for index, problem in enumerate(task.problems):
        names = (problem.part or None, problem.columns.get("data_source"))
        for source in dict.fromkeys(str(name) for name in names if name is not None):
            sources.setdefault(source, []).append(index)
    by_source = {
        source: summarise([outcomes[i] for i in indices], units([task.problems[i] for i in indices]))
        for source, indices in sources.items()
        if is_judged([outcomes[i] for i in indices])
    }
    summary = task.scorer.take_metrics() | summarise(outcomes, units(task.problems))
    summary = dict(sorted(summary.items(), key=lambda item: "/" in item[0]))  # the rewards' own metrics go last
    return summary | {"sources": by_source} if sources else summary


def saved_outcomes(journal: Journal) -> dict[int, list[Sample]]:
    """By problem, what a finished evaluation wrote down."""
    outcomes: dict[int, list[Sample]] = {}
    for row in Journal(journal.path, lambda row: is_response(row) and row.keys() >= {"reward", "correct"}):
        length = len(row["token_ids"])
        sample = Sample(row["reward"], row["correct"], None, length, row["truncated"], row.get("failed", False))
        outcomes.setdefault(row["index"], []).append(sample)
    return outcomes


def _sample(response: Response, score: Score) -> Sample:
    return Sample(
        score.reward,
        score.correct,
        score.extracted,
        len(response.token_ids),
        response.truncated,
        failed=bool(score.failure),
        calls=response.calls,
        abstained=score.abstained,
    )


def _row(key: Key, response: Response, **score: Any) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "index": key[0],
        "sample": key[1],
        "prompt": response.problem.prompt,
        "answer": response.problem.answer,
        **labels(response.problem),
        "response": response.text,
        **score,
        "truncated": response.truncated,
        "token_ids": response.token_ids,
        **({} if response.calls is None else {"earlier": response.earlier, "calls": response.calls}),
        **{flag: True for flag in ("in_reasoning", "outage") if getattr(response, flag)},
    }


def _verdict(sample: Sample) -> dict[str, Any]:
    verdict = {"reward": sample.reward, "correct": sample.correct, "extracted": sample.extracted}
    return verdict | ({"failed": True} if sample.failed else {})


def _response(row: Mapping[str, Any], task: Task) -> Response:
    empty = task.empty_response(row["index"])
    return replace(
        empty,
        text=row["response"],
        token_ids=row["token_ids"],
        truncated=row["truncated"],
        earlier=row.get("earlier", ()),
        calls=row.get("calls"),
        in_reasoning=row.get("in_reasoning", empty.in_reasoning and not row.get("earlier")),
    )


def _saved(journal: Journal, task: Task) -> dict[Key, Response]:
    """A damaged response is sampled again."""
    journal.rewind()
    rows = Journal(journal.path, lambda row: is_response(row) and 0 <= row["index"] < len(task.problems))
    is_played_again = task.stateful or isinstance(task.environment, Program)
    kept = [] if is_played_again else [row for row in rows if not row.get("outage")]
    return {(row["index"], row["sample"]): _response(row, task) for row in kept}
