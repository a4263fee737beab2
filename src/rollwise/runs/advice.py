"""Saying in words when a run cannot learn, and which setting to change."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from rollwise.config.config import Config
from rollwise.rewards.mixed import MixedScorer
from rollwise.storage.rows import Rows

log = logging.getLogger(__name__)

_WINDOW = 3  # steps without signal before a warning
_LULL = 10  # or after a step with signal: a model that has learned its task often has none for a few
_REPEAT = 50  # steps between repeats of one


class Advisor:
    def __init__(self, config: Config, scorer: MixedScorer) -> None:
        self._config = config
        self._scorer = scorer
        self._at_bound = 0
        self._quiet_until = 0
        """The step up to which a lack of signal is no cause for a warning."""
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_WINDOW)
        self._said: dict[str, int] = {}

    def observe(self, row: Mapping[str, Any], last: bool) -> None:
        if self._config.supervised:  # all advice is about sampled answers
            return
        self._recent.append(row)
        if row["effective/step"]:
            self._quiet_until = row["step"] + _LULL
        self._at_bound = self._at_bound + 1 if abs(row.get("entropy/control", 0)) == 1 else 0
        for message in self._diagnose(list(self._recent), settled=last or len(self._recent) == _WINDOW):
            if row["step"] >= self._said.get(message, -_REPEAT) + _REPEAT:
                self._said[message] = row["step"]
                log.warning("%s", message)

    def _diagnose(self, rows: Rows, settled: bool) -> Iterator[str]:
        config = self._config
        if all(row["completions/clipped_ratio"] == 1 for row in rows):
            yield f"Every answer is truncated at {config.max_tokens} tokens. Raise --max-tokens."
        if self._at_bound >= _REPEAT:
            yield (
                f"For {_REPEAT} steps the controller has been at its bound without reaching entropy.target. "
                "Move the target, or raise --explore.samples."
            )
        if not settled:
            return
        doubts = self._scorer.doubts()
        yield from doubts
        is_judged = any(name.startswith("rewards/") for row in rows for name in row)
        if config.agent.program and not (is_judged or config.may_need_no_reward):
            yield "--reward has judged no episode. It does only where agent.program returns None."
        if (
            config.environments
            and not (config.agent.dialogue or config.agent.openenv or config.agent.program)
            and not any(row["agent/calls"] for row in rows)
        ):
            yield "The model never searches or calls a tool. It may need a warm start: see --method sft."
        elif rows[-1]["calls/tool_failed"] == rows[-1]["calls/tool"] > 0:
            yield "Every call so far has failed. samples.jsonl shows what the model was told."
        if config.graph.enabled:
            yield from _why_graphs_are_poor(config, rows)
        if rows[-1]["step"] >= self._quiet_until:
            yield f"Nothing is being learned: {_why_nothing_is_learned(rows, bool(doubts))}"


def _why_graphs_are_poor(config: Config, rows: Rows) -> Iterator[str]:
    if config.environments:
        if all(row["graph/mean_depth"] < 1.1 for row in rows):
            yield "Episodes end with their first turn, so the graph does not branch. See samples.jsonl."
    elif all(row["graph/mean_depth"] < 1.1 for row in rows):
        yield (
            "Answers end within their first edge, so the graph does not branch. Lower --graph.edge-tokens; "
            "or, if there is one layer, raise --samples."
        )
    elif not config.graph.schedule and fmean(row["graph/leaves"] for row in rows) < config.samples / 2:
        yield (
            "Answers end before the last layers, so a graph has under half as many as --samples. "
            "Set --graph.edge-tokens from their usual length, or give a --graph.schedule."
        )
    elif config.graph.state != "none" and not any(row["graph/merge_rate"] for row in rows):
        yield "No states merge, so this trains as the method tree does. Try --graph.threshold with rollwise probe."


def _why_nothing_is_learned(rows: Rows, rewards_in_doubt: bool) -> str:
    if all(row["completions/left_out_ratio"] == 1 for row in rows):
        return "every answer is left out, since its reward or its server failed."
    if all(math.isnan(row["reward"]) for row in rows):
        return "no answer has a reward. Either --reward returns None or NaN, or --rewards.truncated drops them all."
    if any(row["frac_reward_zero_std"] < 1 for row in rows):
        return "the stages leave no advantage. See --resample.enabled, --filter.rule, --credit.rule."
    if all(row["accuracy"] == 1 for row in rows):
        return "every answer is right, so all rewards are equal. Use harder --data."
    if rewards_in_doubt:
        return "in every group all rewards are equal. See the warning on --reward, and its parts in samples.jsonl."
    return (
        "in every group all rewards are equal, so no answer is better than another. Check "
        "--reward against samples.jsonl; or use easier --data, more --samples or --method eframe."
    )
