"""All that an inspection finds, in lists and in sentences. It runs no model and none of the user's code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from rollwise.config.config import Config
from rollwise.rewards.builtin import NAMES
from rollwise.runs.controls import control_responses, read_findings
from rollwise.runs.folder import RunFolder
from rollwise.runs.inspection.answers import PART, Answer, read_evaluation, read_samples
from rollwise.runs.inspection.attempts import Training, read_attempts
from rollwise.runs.inspection.columns import Column, accuracy_by_column
from rollwise.runs.inspection.differences import agrees
from rollwise.runs.inspection.mistakes import Mistake, find_mistakes
from rollwise.storage.rows import is_evaluation

_VERIFIERS = set(NAMES) - {"format", "length", "environment"}
_COMMON = 0.1  # of the wrong answers
_RECENT = 1 / 3  # of the steps. Earlier answers are those of another model.


@dataclass(frozen=True)
class Case:
    prompt: str
    gold: str | None
    before: str | None
    """The response before training."""
    response: str
    stated: str
    reward: float | None
    columns: dict[str, str]


@dataclass(frozen=True)
class Group:
    """Cases, and what is to be said of them."""

    title: str
    cases: list[Case]
    remarks: Sequence[str] = ()


@dataclass(frozen=True)
class Findings:
    source: Literal["held-out", "training"] | None
    """Whose answers the mistakes and the columns are of."""
    summary: str
    mistakes: list[Group]
    columns: list[Column]
    changes: dict[str, Group]
    """Of held-out problems: `broken`, `still_wrong` and `fixed`."""
    training: Training | None
    paid: dict[str, Group]
    """Answers that the reward pays though they disagree with the gold: `as_right` and `in_part`."""
    missing: list[str]


def inspect_run(folder: RunFolder) -> Findings:
    config = Config.read(folder.stored_record()["config"])
    last_step = folder.last_step()
    first_step = last_step - int(_RECENT * last_step)
    logged = [] if config.teacher_only else read_samples(folder.samples, first_step)
    step, held_out = _latest_evaluation(folder)
    before = _first_evaluation(folder) if step else {}
    answers = held_out or dict(enumerate(logged))
    cases = {index: _case(answer, before.get(index)) for index, answer in answers.items()}
    mistakes = find_mistakes(list(answers.values()))
    training = read_attempts(folder.attempts)

    source: Literal["held-out", "training"] | None = None
    summary = f"There are no {'judged ' if config.teacher_only else ''}answers to look at."
    if held_out:
        source = "held-out"
        summary = f"At step {step:,}, {_wrong_among(held_out)} held-out problems are answered wrongly."
    elif logged:
        source = "training"
        summary = f"From step {first_step:,} on, {_wrong_among(answers)} logged training answers are wrong."
    if _are_scattered(mistakes):
        summary += " No mistake is common among them."
    missing = [*_missing_answers(list(answers.values()), bool(held_out), bool(before)), *_missing(config, training)]
    return Findings(
        source=source,
        summary=summary,
        mistakes=list(_in_words(mistakes, list(cases.values()))),
        columns=accuracy_by_column(answers, before),
        changes=_changes(held_out, before, cases) if before else {},
        training=training,
        paid=_paid([*held_out.values(), *logged], config),
        missing=missing,
    )


def _latest_evaluation(folder: RunFolder) -> tuple[int | None, dict[int, Answer]]:
    """That of the final model, if it has one. `metrics.jsonl` decides, since a file's step may have been undone."""
    model_step = folder.model_step()
    for row in folder.metrics.backwards():
        is_candidate = is_evaluation(row) and row["step"] <= model_step
        if is_candidate and (answers := read_evaluation(folder.responses(row["step"]))):
            return row["step"], answers
    return None, {}


def _first_evaluation(folder: RunFolder) -> dict[int, Answer]:
    """A run that got its held-out problems later has the untrained model's answers only from the controls."""
    if answers := read_evaluation(folder.responses(0)):
        return answers
    return read_evaluation(control_responses(folder, "before")) if read_findings(folder) else {}


def _case(answer: Answer, before: Answer | None = None) -> Case:
    earlier = before.response if before else None
    return Case(
        answer.prompt, answer.gold, earlier, answer.response, answer.stated, answer.reward, answer.columns or {}
    )


def _wrong_among(answers: Mapping[int, Answer]) -> str:
    return f"{sum(not answer.correct for answer in answers.values()):,} of {len(answers):,}"


def _are_scattered(mistakes: Sequence[Mistake]) -> bool:
    """Among many wrong answers, some are alike by chance."""
    wrong = sum(len(mistake.places) for mistake in mistakes)
    return bool(mistakes) and len(mistakes[0].places) < _COMMON * wrong


def _in_words(mistakes: Sequence[Mistake], cases: Sequence[Case]) -> Iterator[Group]:
    rest = "Other wrong answers." if len(mistakes) > 1 else "No two answers are wrong in the same way."
    for mistake in mistakes:
        title = f"The answer {mistake.description}." if mistake.description else rest
        yield Group(title, [cases[place] for place in mistake.places], mistake.remarks)


def _changes(after: Mapping[int, Answer], before: Mapping[int, Answer], cases: Mapping[int, Case]) -> dict[str, Group]:
    def those(was_right: bool, is_right: bool) -> list[Case]:
        both = (index for index in after if index in before)
        return [cases[i] for i in both if before[i].correct == was_right and after[i].correct == is_right]

    return {
        "broken": Group("Broken by training", those(was_right=True, is_right=False)),
        "still_wrong": Group("Still wrong", those(was_right=False, is_right=False)),
        "fixed": Group("Fixed by training", those(was_right=False, is_right=True)),
    }


def _paid(answers: Sequence[Answer], config: Config) -> dict[str, Group]:
    """A built-in verifier compares by meaning, so what it calls right is not compared by the letter here."""
    verified = {name for name, part in config.parts.items() if _VERIFIERS.intersection(part.reward)}
    as_right = Group("Counted as right, though they state something else than the gold", [])
    in_part = Group("Wrong, and paid in part", [])
    for answer in answers:
        if answer.gold is None or agrees(answer, answer.gold):
            continue
        part = (answer.columns or {}).get(PART, "") if config.mixture else ""
        is_verified = part in verified or len(verified) == len(config.parts)
        if answer.correct and not is_verified:
            as_right.cases.append(_case(answer))
        if not answer.correct and (answer.reward or 0) > 0:
            in_part.cases.append(_case(answer))
    in_part.cases.sort(key=lambda case: -(case.reward or 0))
    right = [answer.reward for answer in answers if answer.correct and answer.reward is not None]
    if in_part.cases and right:
        mean = fmean(case.reward or 0 for case in in_part.cases)
        in_part = replace(in_part, remarks=[f"They get {mean:.3g} on average, and right answers {fmean(right):.3g}."])
    return {"as_right": as_right, "in_part": in_part}


def _missing_answers(answers: Sequence[Answer], is_held_out: bool, has_before: bool) -> Iterator[str]:
    if not is_held_out:
        yield "There are no held-out responses, so fixed and broken problems are not known. See --eval.holdout."
    elif not has_before:
        yield "Fixed and broken problems are not known without an evaluation both before and after training."
    if answers and all(answer.columns is None for answer in answers):
        yield "Accuracy by column is not known, since the release that ran this stored no columns."
    if answers and all(answer.gold is None for answer in answers):
        yield "The problems have no gold, so answers are compared only with each other."


def _missing(config: Config, training: Training | None) -> Iterator[str]:
    if config.supervised:
        yield "Supervised training samples no answers, so no training problem is known to be unsolved."
    elif config.teacher_only:
        yield "No reward judges the training answers of distill, so no training problem is known to be unsolved."
    elif not config.log.samples:
        yield "With log.samples at 0, no answers to training problems are stored."
    elif training is None:
        yield "Unsolved training problems are not known, since the run has no attempts.jsonl."
    elif training.first_step > 1:
        yield f"attempts.jsonl starts at step {training.first_step:,}, so earlier right answers are not known."
