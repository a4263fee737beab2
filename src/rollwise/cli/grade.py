"""`rollwise grade`: score a file of responses."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rollwise.cli.command import Command
from rollwise.cli.output import prints_to_stderr
from rollwise.data.settings import DataSettings
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.rewards.settings import RewardSettings
from rollwise.settings import Settings
from rollwise.settings.marks import ReadBy
from rollwise.tables import table_lines

if TYPE_CHECKING:
    from rollwise.rewards.scorer import Score

logger = logging.getLogger(__name__)

_BATCH = 256


class GradeSettings(Settings):
    reward: tuple[str, ...] = ("math",)
    """A built-in reward, FILE.py:FUNCTION, or a FILE.py with verl's compute_score. Repeat it for several."""
    response: str | None = None
    """The column that holds the responses, where it is not `response` or `completion`."""
    as_messages: bool = False
    """Give TRL functions chat messages, although the file holds plain text."""
    rewards: RewardSettings = RewardSettings()
    sandbox: SandboxSettings = SandboxSettings()
    dataset: DataSettings = DataSettings()


@click.command("grade", Command, settings=GradeSettings, unread=GradeSettings.keys_with(ReadBy.ROLLOUT))
@click.argument("file", type=Path, help="Rows with an `answer` and a `response`.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each row.")
def command(file: Path, as_json: bool, given: dict[str, Any]) -> None:
    """Score a file of responses."""
    from rollwise.rewards.responses import read_responses
    from rollwise.rewards.scorer import Scorer

    settings = GradeSettings.read(given)
    responses = read_responses(file, settings.dataset, settings.response, chat=settings.as_messages)
    problems = [response.problem for response in responses]
    with prints_to_stderr(), Scorer(settings.reward, settings.rewards, sandbox=settings.sandbox) as scorer:
        scorer.check(problems)
        if statement := scorer.statement():
            print(statement)
        if unreadable := scorer.unreadable(problems):
            logger.warning(
                "The reward cannot read the gold of %d of %d rows (first: %s, %.60r).",
                *(len(unreadable), len(problems), unreadable[0].where, unreadable[0].answer),
            )
        batches = (responses[start : start + _BATCH] for start in range(0, len(responses), _BATCH))
        scores = [score for batch in batches for score in scorer.score(batch)]
    for doubt in scorer.doubts():
        logger.warning("%s", doubt)
    if as_json:
        for score in scores:
            print(json.dumps(dataclasses.asdict(score)))
    else:
        _summarise(scores, scorer.take_metrics())


def _summarise(scores: Sequence["Score"], metrics: Mapping[str, float]) -> None:
    correct = sum(score.correct for score in scores)
    rewards = [score.reward for score in scores if score.reward is not None]
    left_out = sum(score.reward is None and score.failure is not None for score in scores)
    judged = len(scores) - left_out
    print(f"{correct:,} of {judged:,} responses are correct ({correct / max(judged, 1):.1%}).")
    if left_out:
        print(f"{left_out:,} more are left out, because a reward failed.")
    if len(rewards) < judged:
        print(f"{judged - len(rewards):,} were skipped by every reward.")
    means = {"reward": sum(rewards) / len(rewards)} if rewards else {}
    means.update(sorted(metrics.items()))
    print(*table_lines([f"  {name}", f"{value:g}"] for name, value in means.items()), sep="\n")
