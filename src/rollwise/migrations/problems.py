"""Which of today's problems a run of format 1 had. It stored only a hash of them, as they were read then."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.data.columns import is_blank
from rollwise.data.files import extension
from rollwise.data.generated import is_generated
from rollwise.data.gym import is_gym
from rollwise.data.load import load_problems, source_rows
from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.data.sets import fingerprint, split_problems
from rollwise.data.settings import DataSettings
from rollwise.data.textfiles import read_lines
from rollwise.data.totals import is_total
from rollwise.migrations import Record
from rollwise.storage.files import Journal
from rollwise.storage.rows import is_response, is_sample
from rollwise.tree import stream

_WITH_OWN_KEYS = ("chat.args", "vision.args", "eval.data", "mixture", "algorithm")
# Columns that format 1 passed over. They only add to a problem, so that its old reading can be worked out.
_PASSED_OVER = ("system", "history", "tools", "answer_aliases")
_READ_ANEW = re.compile(r"system|history|tool|function|starter_code|template", re.IGNORECASE)
_LIST_OR_RECORD = re.compile(r"""\s*[\[{]\s*[\[{"']""")
_MOST_SEARCHED = 100
_OTHER = "other"  # equals no fingerprint


@dataclass(frozen=True)
class Reading:
    """What today's code makes of a run's data."""

    problems: Sequence[Problem]
    held_out: Sequence[Problem]
    first_prompt: Sequence[int]
    sources: Mapping[str, tuple[Any, DataSettings]]
    """Each part of the training data with its layout."""


def migrate_content(
    then: Record, now: Mapping[str, Any], reading: Reading, run: Path, count_problems: Callable[[], int | None]
) -> Record:
    """The record `then`, with the fingerprints of `now` that it lacks, as far as the run's files bear them out.

    `count_problems` says how many its checkpoint has a history for.
    """
    if "first_prompt" not in then:
        return then
    config = then["config"] | {key: _respelled(then["config"][key], now["config"][key]) for key in _WITH_OWN_KEYS}
    old = then["content"]
    new = now["content"]
    content = old | {"source": _OTHER, "tokenizer": _OTHER}
    if _has_hash(reading.problems, old["data"]):
        content["data"] = _OTHER if config["method"] != "sft" and _shows_more(reading.problems) else new["data"]
        content["source"] = new["source"]
    elif _may_be_read_anew(reading, old["data"], config, run, count_problems()):
        content["source"] = new["source"]
    if _has_same_tokenizer(then, now, reading):
        content["tokenizer"] = new["tokenizer"]
    if reading.held_out:
        is_same = _has_same_held_out(old, reading.held_out, run) and not _shows_more(reading.held_out)
        content["eval.data"] = new["eval.data"] if is_same else _OTHER
    record = {key: value for key, value in then.items() if key != "first_prompt"}
    return record | {"config": config, "content": content, "graded_otherwise": _paid_cut_off_answers(config, run)}


def migrate_arrays(
    stored: Mapping[str, NDArray[Any]],
    record: Record,
    reading: Reading,
    keys: NDArray[np.int64],
    run: Path,
    drawn: Callable[[], list[int]],
) -> dict[str, NDArray[Any]]:
    """The `method.safetensors` of a checkpoint with this record, with the key of each problem that it knew.

    `keys` are those of today's problems, and `drawn` gives the order of the problems so far.
    """
    arrays = dict(stored)
    if "first_prompt" not in record:
        return arrays
    size = len(arrays["curriculum/visits"]) if "curriculum/visits" in arrays else None
    places = _places_now(record, reading, run, size)
    if size is None:  # these runs kept no history, and drew in order
        visits = Counter(drawn())
        arrays["curriculum/visits"] = np.array([0 if place is None else visits[place] for place in places], np.int64)
        arrays["curriculum/accuracy"] = np.full(len(places), np.nan)
    return arrays | {"curriculum/keys": np.array([0 if place is None else keys[place] for place in places], np.int64)}


def _places_now(record: Record, reading: Reading, run: Path, size: int | None) -> Sequence[int | None]:
    """For each of the run's `size` problems its index today, or None if it is gone or cannot be identified."""
    problems = reading.problems
    if _has_hash(problems, record["content"]["data"]):
        return range(len(problems))
    samples = Journal(run / "samples.jsonl", is_sample)
    asked = {row["problem"]: _last_words(row["prompt"]) for row in samples if "problem" in row}

    def agrees(places: Sequence[int | None]) -> bool:
        if size not in (None, len(places)) or max(asked, default=0) >= len(places):
            return False
        now = ((places[index], words) for index, words in asked.items())
        return all(place is None or words in prompt_text(problems[place].prompt) for place, words in now)

    config = record["config"]
    for places in _likely_places(config, reading):
        if agrees(places):
            return places
    may_have_come_and_gone = config["eval.holdout"] and (config["eval.half"] or config["eval.limit"])
    return _places_by_samples(asked, problems, size, fill_gaps=not may_have_come_and_gone)


def _likely_places(config: Mapping[str, Any], reading: Reading) -> Iterator[Sequence[int | None]]:
    """First the run's list as it follows from all rows, without and with dropping long ones, and then today's."""
    today = {(problem.part, problem.where): index for index, problem in enumerate(reading.problems)}
    held_out = {(problem.part, problem.where) for problem in reading.held_out} if config["eval.holdout"] else set()
    rows = []
    gone = set()
    for part, own, unread in _read_sources(reading):
        gone |= {(part, problem.where) for problem in unread}
        everything = sorted([*own, *unread], key=_row_number) if unread else own
        held = config["eval.holdout"] or 0
        training, _ = split_problems(everything, held, config["eval.seed"], config["eval.by_wording"])
        rows += [(part, problem.where) for problem in training]
    if held_out.isdisjoint(rows):
        yield [today.get(row) for row in rows]
        yield [today.get(row) for row in rows if row in today or row in gone]
    yield range(len(reading.problems))


def _places_by_samples(
    asked: Mapping[int, str], problems: Sequence[Problem], size: int | None, *, fill_gaps: bool
) -> list[int | None]:
    """Those that the sample answers show; and all between two of them, if as many lie there today."""
    if size is None:
        return [None] * len(problems)
    counts = Counter(_last_words(problem.prompt) for problem in problems)
    today = {_last_words(problem.prompt): index for index, problem in enumerate(problems)}
    known = {index: today[words] for index, words in asked.items() if counts[words] == 1}
    marks = [(-1, -1), *sorted(known.items()), (size, len(problems))]
    for (first, first_now), (last, last_now) in itertools.pairwise(marks):
        if fill_gaps and last - first == last_now - first_now:
            known.update(zip(range(first + 1, last), range(first_now + 1, last_now), strict=True))
    return [known.get(index) for index in range(size)]


def _respelled(stored: Any, given: Any) -> Any:
    """With the user's own keys as they are given. Format 1 stored them with `_` for `-`."""
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return stored
    names = {str(name).replace("-", "_"): name for name in given}
    return {names.get(key, key): _respelled(item, given.get(names.get(key))) for key, item in stored.items()}


def _has_hash(problems: Sequence[Problem], stored: str) -> bool:
    unseen: dict[str, Any] = {"preamble": (), "tools": (), "template_args": {}}
    return fingerprint([replace(each, part=each.part.replace("-", "_"), **unseen) for each in problems]) == stored


def _shows_more(problems: Sequence[Problem]) -> bool:
    """Whether their prompts show what format 1 took from a row only to train `sft`."""
    return any(problem.preamble or problem.tools or problem.template_args for problem in problems)


def _may_be_read_anew(reading: Reading, stored: str, config: Mapping[str, Any], run: Path, size: int | None) -> bool:
    """Whether corrections of reading can explain the `stored` hash, and none of the run's files speaks against it."""
    sources = _read_sources(reading)
    everything = [*(problem for _, own, _ in sources for problem in own), *reading.problems, *reading.held_out]
    unread = sum(len(rows) for _, _, rows in sources)
    asked = [row["prompt"] for row in Journal(run / "samples.jsonl", is_sample)]
    if config["eval.holdout"]:
        asked += [prompt for prompt, _ in _first_evaluation(run).values()]
    if not unread and size in (None, len(reading.problems)):
        then = [_as_read_then(problem) for problem in reading.problems]
        known = {json.dumps(each.prompt) for problem in everything if (each := _as_read_then(problem))}
        if all(then) and known.issuperset(map(json.dumps, asked)):
            return _has_hash(list(filter(None, then)), stored)
    uses_every_row = config["dataset.overlong"] == "error" and not (config["eval.half"] or config["eval.limit"])
    if size is not None and uses_every_row and not 0 <= size - len(reading.problems) <= unread:
        return False
    questions = {_last_words(prompt) for prompt in asked} - {_last_words(problem.prompt) for problem in everything}
    text = "\n".join(prompt_text(problem.prompt) for problem in everything)
    return sum(words not in text for words in sorted(questions)[:_MOST_SEARCHED]) <= unread


def _read_sources(reading: Reading) -> list[tuple[str, list[Problem], list[Problem]]]:
    """Each part with all its problems, and its rows that may have been problems then and are none now."""
    parts = []
    for part, (source, layout) in reading.sources.items():
        own = load_problems(source, layout)
        parts.append((part, own, _unread_rows(source, layout, own)))
    return parts


def _as_read_then(problem: Problem) -> Problem | None:
    """None where that cannot be worked out."""
    then = replace(problem, alternatives=()) if "answer_aliases" in problem.columns else problem
    others = {name: cell for name, cell in problem.columns.items() if name not in _PASSED_OVER}
    return then if _is_plain(replace(then, columns=others)) else None


def _unread_rows(source: Any, layout: DataSettings, problems: Sequence[Problem]) -> list[Problem]:
    """A stand-in for each row that gives none of today's `problems`, such as a spreadsheet's row of totals."""
    if is_generated(source) or is_gym(source):
        return []
    read = {problem.where for problem in problems}
    rows = ((where, row) for where, row in source_rows(source, layout, "train") if where not in read)
    unread = [Problem(str(row), where=where) for where, row in rows if not all(map(is_blank, row.values()))]
    if not isinstance(source, str) or extension(path := Path(source)) not in (".csv", ".tsv"):
        return unread
    for number, line in enumerate(read_lines(path, layout, one_row_each=False), 1):  # the reader skips totals
        cells = re.split(r"\s*[,;\t|]\s*", line.strip().replace('"', ""))
        if is_total(cells, "") and (where := f"{path.name}, line {number}") not in read:
            unread.append(Problem(next(cell for cell in cells if is_total([cell], "")), where=where))
    return unread


def _row_number(problem: Problem) -> int:
    return int(problem.where.rpartition(" ")[2])


def _is_plain(problem: Problem) -> bool:
    """Whether every release reads its row alike: it has text for a prompt, and one gold that is no list or record."""
    messages = [] if isinstance(problem.prompt, str) else problem.prompt
    if any(message.keys() != {"role", "content"} or not isinstance(message["content"], str) for message in messages):
        return False
    if problem.alternatives or any(map(_READ_ANEW.search, problem.columns)):
        return False
    return not any(_LIST_OR_RECORD.match(str(cell)) for cell in _cells(problem.columns))


def _cells(row: Mapping[str, Any]) -> Iterator[Any]:
    """Those that a prompt or a gold may come from, with verl's gold out of its record."""
    for name, cell in row.items():
        if name == "reward_model" and isinstance(cell, Mapping):
            yield from cell.values()
        elif name != "extra_info":
            yield cell


def _last_words(prompt: Any) -> str:
    """What was asked last, which a corrected reading adds to and never changes."""
    if isinstance(prompt, str):
        return prompt
    asked = [message.get("content") for message in prompt if message.get("role") == "user"]
    return asked[-1] if asked and isinstance(asked[-1], str) else ""


def _has_same_tokenizer(then: Mapping[str, Any], now: Mapping[str, Any], reading: Reading) -> bool:
    """Format 1 has the template, and a hash of the first prompt's tokens."""
    if then["first_prompt"] == f"{stream(*reading.first_prompt):016x}":
        return True
    if then["template"] != now["template"]:
        return False
    first = reading.problems[0]
    is_same_text = _has_hash(reading.problems, then["content"]["data"]) and _is_plain(first)
    has_markup = re.search(r"[<\[]", prompt_text(first.prompt))
    return not is_same_text or bool(has_markup) or "strftime_now" in (then["template"] or "")


def _has_same_held_out(content: Mapping[str, str], problems: Sequence[Problem], run: Path) -> bool:
    """The first runs have no hash of them, which leaves their saved responses to go by."""
    if "eval.data" in content:
        return _has_hash(problems, content["eval.data"])
    return _first_evaluation(run) == {index: (each.prompt, each.answer) for index, each in enumerate(problems)}


def _paid_cut_off_answers(config: Mapping[str, Any], run: Path) -> bool:
    """Built-in rewards did, so such a curve may lie above any that is measured today."""
    if not any(re.fullmatch(r"[\w-]+", name) for name in config["reward"]):
        return False
    rows = (row for path in run.glob("evaluations/step-*.jsonl") for row in Journal(path, is_response))
    return any(row["truncated"] and row.get("correct") for row in rows)


def _first_evaluation(run: Path) -> dict[int, tuple[Any, Any]]:
    """Its prompts and golds, by their place."""
    first = min(run.glob("evaluations/step-*.jsonl"), default=None)
    return {row["index"]: (row["prompt"], row["answer"]) for row in Journal(first, is_response)} if first else {}
