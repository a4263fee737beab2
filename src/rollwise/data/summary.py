"""Statistics of a set of problems, as labelled lines for `rollwise data`."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rollwise.data.messages import content_text, prompt_text
from rollwise.data.problem import Message, Problem
from rollwise.data.prompts import Prompter
from rollwise.data.sets import duplicates
from rollwise.data.toolcalls import calls_of, in_tags

_SHOWN = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def records(problems: Sequence[Problem], prompter: Prompter | None) -> Iterator[dict[str, Any]]:
    tokens = prompter.lengths(problems) if prompter else iter(())
    for problem in problems:
        record: dict[str, Any] = {"prompt": problem.whole_prompt, "answer": problem.answer}
        if problem.alternatives:
            record["alternatives"] = problem.alternatives
        if problem.tools:
            record["tools"] = problem.tools
        if "data_source" in problem.columns:
            record["data_source"] = problem.columns["data_source"]
        if prompter:
            record |= {"text": prompter.text(problem), "tokens": next(tokens)}
        yield record


def example(problem: Problem, prompter: Prompter | None) -> str:
    if prompter:
        text = prompter.text(problem)
    elif isinstance(prompt := problem.whole_prompt, str):
        text = prompt
    else:
        text = "\n".join(map(_shown_message, prompt))
    golds = " | ".join(filter(None, (problem.answer, *problem.alternatives))) or "(none)"
    shown = f"--- prompt ({problem.where or 'the first'})\n{text}\n--- answer\n{golds}"
    return _printable(shown)


def trained_example(problem: Problem, pieces: Sequence[tuple[bool, str]]) -> str:
    """A supervised row's texts, each with whether it carries a loss."""
    sections = [f"--- {'trained' if is_trained else 'context'}\n{text}" for is_trained, text in pieces]
    return _printable("\n".join([f"{problem.where or 'The first row'}:", *sections]))


def _shown_message(message: Message) -> str:
    return f"[{message['role']}] {content_text(message)}{in_tags(calls_of(message))}"


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda character: ascii(character[0])[1:-1], text)


def counts(problems: Sequence[Problem]) -> dict[str, str]:
    facts = {"problems": f"{len(problems):,}"}
    if sources := Counter(str(p.columns["data_source"]) for p in problems if "data_source" in p.columns):
        facts["sources"] = _commonest(sources, 10)
    if pictured := [problem for problem in problems if problem.pictures]:
        pixels = [math.prod(picture.size) for problem in pictured for picture in problem.pictures]
        facts["pictures"] = f"{len(pixels):,} in {len(pictured):,} problems; pixels: {_spread(pixels)}"
    if answers := Counter(problem.answer for problem in problems if problem.answer is not None):
        facts["commonest golds"] = _commonest(answers, _SHOWN)
    facts["without a gold"] = cases([problem for problem in problems if problem.answer is None])
    if not answers and problems[0].columns:
        columns = ", ".join(f"{name!r:.30}" for name in list(problems[0].columns)[:20])
        facts["without a gold"] += f"; if one of {columns} holds it, name that with --dataset.answer"
    groups = [[problems[index] for index in group] for group in duplicates(problems)]
    facts["duplicates"] = cases([problem for group in groups for problem in group[1:]])
    if disputed := [p for first, *rest in groups for p in rest if p.answer != first.answer]:
        facts["  with other golds"] = cases(disputed)
    return facts


def lengths(problems: Sequence[Problem], prompter: Prompter | None, limit: int | None) -> dict[str, str]:
    if prompter is None:
        characters = [len(prompt_text(problem.prompt)) for problem in problems]
        return {"prompt characters": f"{_spread(characters)} (add --model for tokens)"}
    tokens = list(prompter.lengths(problems))
    facts = {"prompt tokens": _spread(tokens)}
    if limit is not None:
        over = [problem for problem, length in zip(problems, tokens, strict=True) if length > limit]
        facts["overlong"] = f"{cases(over)} above {limit:,} tokens"
    return facts


def supervised_counts(tokens: Sequence[int], trained: Sequence[int]) -> dict[str, str]:
    return {"rows": f"{len(tokens):,}", "row tokens": _spread(tokens), "trained tokens": _spread(trained)}


def cases(problems: Sequence[Problem]) -> str:
    """A count, and where to find the first few."""
    places = [problem.where for problem in problems[:_SHOWN] if problem.where]
    more = "; ..." if len(problems) > _SHOWN else ""
    return f"{len(problems):,} ({'; '.join(places)}{more})" if places else f"{len(problems):,}"


def _commonest(counter: Counter[str], most: int) -> str:
    return ", ".join(f"{value!r:.30} ({count:,})" for value, count in counter.most_common(most))


def _spread(values: Sequence[int]) -> str:
    ordered = sorted(values)
    median = ordered[len(ordered) // 2]
    p99 = ordered[len(ordered) * 99 // 100]
    return f"min {ordered[0]:,}, median {median:,}, 99th percentile {p99:,}, max {ordered[-1]:,}"
