"""Settings that were given, and that others leave without effect."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from rollwise.algorithms.registry import METHODS, defaults_of
from rollwise.algorithms.settings import Switchable
from rollwise.config.config import Config
from rollwise.settings.marks import IdleWith, Needs

log = logging.getLogger(__name__)


def warn_of_idle_settings(config: Config) -> None:
    usual = {key: field.default for key, field in config.leaves()} | defaults_of(config.method, Config)
    given = [key for key, value in config.values().items() if value != usual[key] and not key.endswith(".enabled")]
    by_reason = defaultdict(list)
    for key, reason in _idle(config):
        if key in given:
            by_reason[reason].append(key)
            given.remove(key)
    for reason, keys in by_reason.items():
        log.warning("%s will have no effect, since %s.", ", ".join(keys), reason)
    replaced = [key for key in given if key in ("reward", "rewards.weights", "rewards.correct_by")]
    if replaced and config.mixture and all(part.reward for part in config.mixture.values()):
        log.warning("%s will have no effect, since each part of the mixture has its own reward.", ", ".join(replaced))
    compares_answers = not (config.supervised or config.teacher_only or config.adaptive.enabled)
    if config.samples == 1 and config.method in METHODS and compares_answers:
        log.warning("With samples 1 a group has nothing to compare, so its advantage is 0. Raise samples.")
    stored = config.replay.enabled or config.rehearse.enabled
    if config.method in ("gspo", "cispo") and config.optim.mini_batches * config.optim.passes == 1 and not stored:
        log.warning(
            "With one update for each rollout every ratio is 1, so %s takes GRPO's gradient. "
            "Raise optim.mini_batches or optim.passes.",
            config.method,
        )
    if config.graph.enabled and config.graph.state == "none" and config.method == "graphpo":
        log.warning("With graph.state none nothing merges, so this is the method tree.")


def _idle(config: Config) -> Iterator[tuple[str, str]]:
    """Each setting that has no effect, and why."""
    values = config.values()
    shared = _read_by_other_stages(config)
    for key in values:
        group = key.partition(".")[0]
        if isinstance(stage := getattr(config, group), Switchable) and not stage.enabled and key not in shared:
            yield key, f"{group}.enabled is false"
    for key, needs in config.marks(Needs):
        if not needs.holds(values):
            yield key, f"{needs.key} is not {' or '.join(needs.values) or 'set'}"
    for key, other in config.marks(IdleWith):
        if other.holds(values):
            yield key, f"{other.key} is {values[other.key] if other.values else 'set'}"


def _read_by_other_stages(config: Config) -> set[str]:
    keys = set()
    if config.explore.enabled or config.rehearse.enabled:
        keys.add("filter.rule")
    if config.rehearse.enabled or config.imitate.enabled or config.review.enabled:
        keys.add("replay.max_gb")
    return keys
