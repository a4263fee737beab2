"""Settings that were given, and that others leave without effect."""

import logging
from collections.abc import Iterator

from rollwise.algorithms.registry import METHODS, defaults_of
from rollwise.algorithms.settings import Stage
from rollwise.config.config import Config

log = logging.getLogger(__name__)


def warn_of_idle_settings(config: Config) -> None:
    usual = {key: field.default for key, field in config.leaves()} | defaults_of(config.method, Config)
    given = [key for key, value in config.values().items() if value != usual[key] and not key.endswith(".enabled")]
    for starts, reason in _idle(config):
        if idle := [key for key in given if key.startswith(starts)]:
            log.warning("%s will have no effect, since %s.", ", ".join(idle), reason)
            given = [key for key in given if key not in idle]
    replaced = [key for key in given if key in ("reward", "rewards.weights", "rewards.correct_by")]
    if replaced and config.mixture and all(part.reward for part in config.mixture.values()):
        log.warning("%s will have no effect, since each part of the mixture has its own reward.", ", ".join(replaced))
    if config.samples == 1 and config.method in METHODS and not (config.supervised or config.adaptive.enabled):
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


def _idle(config: Config) -> Iterator[tuple[tuple[str, ...], str]]:
    """How the keys of idle settings start, and why they are idle."""
    state = config.graph.state
    categorised = config.explore.enabled or config.rehearse.enabled
    for name, stage in config:  # the filter's rule also decides what is rehearsed
        if isinstance(stage, Stage) and not stage.enabled and not (name == "filter" and categorised):
            yield (f"{name}.",), f"{name}.enabled is false"
    for is_idle, starts, reason in [
        (config.supervised, ("samples", "credit.rule", "loss.clip", "loss.dual_clip"), "sft samples no answers"),
        (config.method == "cispo", ("loss.clip_low", "loss.dual_clip"), "cispo only caps the ratio from above"),
        (not config.supervised, ("dataset.completion",), "the method is not sft"),
        (not config.lora.rank, ("lora.",), "lora.rank is 0"),
        (not config.hub.repo, ("hub.",), "there is no hub.repo"),
        (not config.entropy.target, ("entropy.",), "there is no entropy.target"),
        (not config.order.revisit, ("order.visits",), "there is no order.revisit"),
        (not config.search.url, ("search.batch", "search.retries"), "there is no search.url"),
        (not config.graph.enabled, ("agent.branch",), "only graphs branch"),
        (state != "summary", ("graph.summar",), "graph.state is not summary"),
        (state not in ("path", "summary"), ("graph.embedder", "graph.threshold"), "states are not embedded"),
        (state == "none", ("graph.pooling", "graph.efficiency"), "no states merge"),
        (not config.engine.shard, ("engine.shard_size",), "engine.shard is not set"),
        (config.engine.flat, ("engine.cache_gb", "engine.kernels"), "engine.flat is set"),
        (config.vllm.used, ("engine.cache_gb", "engine.max_rows"), "vLLM samples"),
    ]:
        if is_idle:
            yield starts, reason
