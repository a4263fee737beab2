"""The defaults that depend on the model, the data and the length of the run. None depends on timing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollwise.config.config import Config
from rollwise.data.problem import Problem
from rollwise.data.sets import count_distinct
from rollwise.errors import RollwiseError
from rollwise.evaluation.settings import NOTHING_TO_EVALUATE
from rollwise.ledger import COMPUTE_PER_TOKEN
from rollwise.models.sources import load_config
from rollwise.rewards.base import golds
from rollwise.rollout.assembly import context_length
from rollwise.runs.folder import RunFolder
from rollwise.training.outlook import USUAL_LENGTH, replayed_visit, replays_in_order

Parts = Mapping[str, Sequence[Problem]]

FITTED = ("max_tokens", "order.revisit")  # besides those of evaluation

_HELD_OUT_SHARE = 0.15
_FEWEST_HELD_OUT = 30  # with fewer, no gain under about 20 points could be told from noise
_MOST_HELD_OUT = 500
_ANSWERS_PER_HELD_OUT = 40  # evaluations and controls answer each about 8 times, which is a fifth of this
_POINTS = 3
_LONGEST_REVISIT = 8  # steps; older answers are further from the policy
_STEPS_PER_MINUTE = 2
_BEGAN_WITHOUT = (
    "This run began without held-out problems, and keeps all for training. "
    "To see whether it learns, give --eval.data, or start anew with another --out."
)


def fitted_defaults(config: Config, parts: Parts, stored: RunFolder | None) -> dict[str, Any]:
    """Values for settings that were not given. A `stored` run keeps those that it began with."""
    if stored:
        fitted = _as_it_began(config, stored.record()["config"])
    else:
        fitted = _length_limit(config)
        fitted |= _evaluation(config.with_values(fitted), parts)
        fitted |= _order(config.with_values(fitted), parts)
    fitted = {key: value for key, value in fitted.items() if not config.is_given(key)}
    if _leaves_split_open(config) and _asks_for_evaluation(config) and not fitted.get("eval.holdout"):
        too_few = f"Since too few problems are there to spare some, {NOTHING_TO_EVALUATE}"
        raise RollwiseError(_BEGAN_WITHOUT if stored else too_few)
    return fitted


def remarks_on(given: Config, fitted: Config, problems: Sequence[Problem], *, has_begun: bool) -> Iterator[str]:
    """What the user did not ask for, and how to change it. A run that has begun can change neither split nor order."""
    if has_begun:
        if _leaves_split_open(given) and not fitted.eval.holdout and not given.supervised:
            yield _BEGAN_WITHOUT
        return
    if _leaves_split_open(given) and fitted.eval.holdout:
        yield "The held-out problems will show whether the model learns. --eval.holdout null trains on them too."
    elif _leaves_split_open(given) and _lacks_judge(given, problems):
        yield "Nothing is held out, since no reward can judge the problems. See --reward, or --eval.data with answers."
    elif _leaves_split_open(given) and not given.supervised:
        why = "has few problems" if _HELD_OUT_SHARE * count_distinct(problems) < _FEWEST_HELD_OUT else "is short"
        yield f"Nothing is held out, since the run {why}. To see whether it learns, give --eval.holdout or --eval.data."
    if fitted.order.revisit != given.order.revisit:
        order = fitted.order
        yield f"For replay, each prompt is drawn {order.visits} times, with --order.revisit {order.revisit}."


def _as_it_began(config: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    keys = list(FITTED)
    if _leaves_split_open(config) and stored["eval.holdout"]:
        keys += ["eval.holdout", "eval.points"]
        keys += [] if config.is_given("controls.enabled") else ["controls.enabled", "controls.brief"]
    return {key: stored[key] for key in keys}


def _length_limit(config: Config) -> dict[str, int]:
    """Prompts and answers share a short context evenly."""
    if config.is_given("max_tokens"):
        return {}
    try:
        context = context_length(load_config(config.model, config.engine.trust_remote_code)) or 0
    except RollwiseError:  # the run reports that after any fault in its data
        return {}
    half = (context - config.observed_tokens) // 2
    return {"max_tokens": half} if 0 < half < config.max_tokens else {}


def _evaluation(config: Config, parts: Parts) -> dict[str, Any]:
    if not _leaves_split_open(config) or not (holdout := _holdout(config, parts)):
        return {}
    fitted: dict[str, Any] = {"eval.holdout": holdout}
    if not config.eval.every:
        fitted["eval.points"] = _POINTS
    if not config.is_given("controls.enabled") and not config.engine.shard:  # one rank loads the controls' models
        is_tailored = config.is_given("controls.samples") or config.is_given("controls.max_tokens")
        fitted |= {"controls.enabled": True, "controls.brief": not is_tailored}
    return fitted


def _holdout(config: Config, parts: Parts) -> float | None:
    """A count; or for a mixture, a share of each part. Whoever asks for an evaluation gets one in a short run too."""
    if any(_lacks_judge(config, problems) for problems in parts.values()) and not _asks_for_evaluation(config):
        return None
    rows = sum(map(len, parts.values()))
    distinct = [count_distinct(problems) for problems in parts.values()]
    fewest = math.ceil(_FEWEST_HELD_OUT * rows / sum(distinct))  # the copies of a problem go with it
    answers = 0 if config.supervised else _usual_steps(config, rows) * config.prompts * config.samples
    affordable = answers / _ANSWERS_PER_HELD_OUT
    if _asks_for_evaluation(config):
        affordable = max(affordable, fewest)
    count = int(min(_HELD_OUT_SHARE * rows, _MOST_HELD_OUT, affordable))
    if count < fewest or min(distinct) < 2:
        return None
    return count / rows if config.mixture else count


def _order(config: Config, parts: Parts) -> dict[str, int]:
    """Prompts come back early if the run would otherwise end before any does. An epoch stays one of all problems."""
    visits = config.order.visits
    if not replays_in_order(config) or config.stop.epochs or replayed_visit(config) > visits:
        return {}
    rows = sum(map(len, parts.values()))
    holdout = config.eval.holdout or 0
    size = rows - round(holdout * rows if holdout < 1 else holdout)
    steps = _usual_steps(config, size)
    if steps > math.ceil((replayed_visit(config) - 1) * size / config.problems_per_step):
        return {}
    return {"order.revisit": min(max(int(steps / visits), 1), _LONGEST_REVISIT)}


def _usual_steps(config: Config, size: int) -> float:
    """How many a run over this many problems takes, if its answers and its pace are the usual ones."""
    stop = config.stop
    tokens = config.prompts * config.samples * config.max_tokens * USUAL_LENGTH
    sweep = size / config.problems_per_step
    limits = [
        config.steps,
        stop.epochs and stop.epochs * sweep,
        stop.tokens and stop.tokens / tokens,
        stop.compute and stop.compute / (COMPUTE_PER_TOKEN * tokens),
        stop.minutes and stop.minutes * _STEPS_PER_MINUTE,
    ]
    return min(filter(None, limits), default=sweep)


def _lacks_judge(config: Config, problems: Sequence[Problem]) -> bool:
    """A teacher alone needs no golds, and a default reward may be of no use without them."""
    has_default_reward = any(reward in ("math", "environment") for reward in config.all_rewards)
    return config.teacher_only and has_default_reward and not all(map(golds, problems))


def _leaves_split_open(config: Config) -> bool:
    return config.eval.data is None and not config.is_given("eval.holdout")


def _asks_for_evaluation(config: Config) -> bool:
    return config.eval.is_asked_for or config.controls.enabled
