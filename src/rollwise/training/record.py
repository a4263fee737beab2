"""What `run.json` says of a run, and what a stored one says in comparison."""

from collections.abc import Mapping
from typing import Any

from rollwise.data.sets import fingerprint
from rollwise.learner.checkpoints import Checkpoint
from rollwise.migrations import FORMAT, Record
from rollwise.migrations.problems import Reading, migrate_content
from rollwise.runs.fingerprints import named_fingerprints, source_fingerprint, sources, tokenizer_fingerprint
from rollwise.runs.folder import RunFolder
from rollwise.runs.identity import given_in_python
from rollwise.training.job import Job


def record_of(job: Job) -> Record:
    """What makes this run the one it is, but for the model's weights."""
    task = job.task
    held_out = job.held_out.problems if job.held_out else []
    content = {
        "data": fingerprint(task.problems),
        "source": source_fingerprint(job.config, [*task.problems, *(held_out if job.config.eval.holdout else ())]),
        "tokenizer": tokenizer_fingerprint(task.tokenizer, job.template),
    }
    if task.environment and task.environment.fingerprint:
        content["search.corpus"] = task.environment.fingerprint
    if held_out:
        content["eval.data"] = fingerprint(held_out)
    return {
        "format": FORMAT,
        "config": job.config.plain(),
        "pinned": {"chat.date": job.config.chat.date},
        "content": content | named_fingerprints(job.config),
        "template": job.template,
        "pictures": job.pictures,
        "taken_out": list(job.split.taken_out),
        "given_in_python": given_in_python(job.config),
    }


def reading_of(job: Job) -> Reading:
    problems = job.task.problems
    held_out = job.held_out.problems if job.held_out else []
    first_prompt = job.task.prompter.encode(problems[0])
    return Reading(problems, held_out, first_prompt, sources(job.config))


def comparable(
    stored: Record, now: Mapping[str, Any], reading: Reading, folder: RunFolder, checkpoint: Checkpoint | None = None
) -> Record:
    """A stored record, with fingerprints of the kinds that `now` has."""

    def count_problems() -> int | None:
        latest = checkpoint or folder.checkpoints.latest()
        visits = latest.tensors("method").get("curriculum/visits") if latest else None
        return None if visits is None else len(visits)

    return migrate_content(stored, now, reading, folder.path, count_problems)
