"""From `method` and the stages' switches to the objects that a method consists of."""

from collections.abc import Mapping
from typing import Any

from pydantic import SecretStr

from rollwise.algorithms.auto import AdaptiveGroups, Auto, Review
from rollwise.algorithms.cispo import CISPO
from rollwise.algorithms.dapo import DAPO, Resampling
from rollwise.algorithms.distill import Distill, Distillation, UnscoredGroup
from rollwise.algorithms.eframe import EFRame, Exploration, Filter, Monitor, Rehearsal
from rollwise.algorithms.graphpo.algorithm import Graph, GraphPO, UnmergedTree
from rollwise.algorithms.grpo import GRPO, Context
from rollwise.algorithms.imitation import Imitation
from rollwise.algorithms.method import Method
from rollwise.algorithms.own import check_class, overridden
from rollwise.algorithms.repo import Replay, RePO
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.algorithms.sft import SFT, Demonstrations
from rollwise.algorithms.stages import Growth, Stage
from rollwise.algorithms.variants import GSPO, RLOO, DrGRPO, MaxRL
from rollwise.errors import RollwiseError, blamed, suggest
from rollwise.plugins import load_function
from rollwise.settings import Settings
from rollwise.settings.keys import dotted, nested

METHODS: dict[str, type[GRPO]] = {
    "grpo": GRPO,
    "dr-grpo": DrGRPO,
    "dapo": DAPO,
    "gspo": GSPO,
    "cispo": CISPO,
    "rloo": RLOO,
    "maxrl": MaxRL,
    "repo": RePO,
    "eframe": EFRame,
    "graphpo": GraphPO,
    "tree": UnmergedTree,
    "auto": Auto,
    "distill": Distill,
    "sft": SFT,
}


def find(method: Any) -> type[GRPO]:
    """The class that a name or FILE.py:CLASS stands for."""
    if isinstance(method, str) and ":" not in method:
        if method not in METHODS:
            hint = suggest(method, METHODS)
            raise RollwiseError(f"method cannot be '{method}': give {', '.join(METHODS)} or FILE.py:CLASS.{hint}")
        return METHODS[method]
    found = load_function(method) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, GRPO)):
        raise RollwiseError(f"method must be a class that derives from rollwise.GRPO, and {method} is not.")
    check_class(found)
    return found


def defaults_of(method: Any, settings: type[Settings] = AlgorithmSettings) -> dict[str, Any]:
    """Under the dotted keys of these settings. A class's own `defaults` go over those of its parents."""
    return dotted(settings, *(vars(kind).get("defaults", {}) for kind in reversed(find(method).__mro__)))


def own_settings(method: Any, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Layers of `algorithm.*`, checked against the method's own `Settings`, and with their defaults."""
    kind = find(method)
    with blamed(f"algorithm.* holds the settings that {kind.__name__} declares"):
        settings = kind.Settings.read(*layers)
    secrets = {key: value for key, value in settings.values().items() if isinstance(value, SecretStr)}
    return nested(kind.Settings, settings.model_dump(mode="json"), secrets)  # the dump has stars for those


def check_combination(config: AlgorithmSettings) -> None:
    """Raise where a stage lacks what it needs, or where it or a growth would undo a user's own algorithm."""
    if config.distill.enabled and not config.distill.teacher:
        raise RollwiseError("Distillation needs a teacher. Give --distill.teacher MODEL.")
    own = find(config.method)
    growth = _growth(config)
    if lost := [hook for hook in growth.replaces if hook in overridden(own)]:
        switch = "graph" if growth is Graph else "adaptive"
        raise RollwiseError(f"{switch}.enabled would replace `{lost[0]}` of {own.__name__}. Unset it.")
    if config.resample.enabled and config.samples == 1 and config.method not in METHODS:
        raise RollwiseError("resample.enabled accepts only groups with different rewards, and samples is 1. Unset it.")


def assemble(context: Context) -> Method:
    """A built-in method has its parts through its `defaults`, so each can be switched off, or added to another."""
    config = context.config
    algorithm = find(config.method)(context)
    growth = _growth(config)(algorithm)
    monitor = Monitor(algorithm)
    stages: list[Stage] = []
    if config.explore.enabled or config.filter.enabled or config.rehearse.enabled:
        stages.append(monitor)
    if config.explore.enabled:
        stages.append(Exploration(algorithm, monitor.controller))
    if config.filter.enabled:
        stages.append(Filter(algorithm))
    if config.rehearse.enabled:
        stages.append(Rehearsal(algorithm, growth, monitor.controller))
    if config.replay.enabled:
        stages.append(Replay(algorithm))
    if config.imitate.enabled:
        stages.append(Imitation(algorithm))
    if config.review.enabled:
        stages.append(Review(algorithm))
    if config.resample.enabled:
        stages.append(Resampling(algorithm))
    if config.distill.enabled:
        stages.append(Distillation(algorithm, growth))
    return Method(algorithm, growth, stages)


def _growth(config: AlgorithmSettings) -> type[Growth]:
    if config.supervised:
        return Demonstrations
    if config.teacher_only:
        return UnscoredGroup
    if config.graph.enabled:
        return Graph
    return AdaptiveGroups if config.adaptive.enabled else Growth
