"""From `method` and the stages' switches to one class."""

from collections.abc import Mapping
from typing import Any

from pydantic import SecretStr

from rollwise.algorithms.auto import AdaptiveGroups, Auto, Review
from rollwise.algorithms.cispo import CISPO
from rollwise.algorithms.dapo import DAPO
from rollwise.algorithms.dr_grpo import DrGRPO
from rollwise.algorithms.eframe import EFRame, Exploration, Filter, Rehearsal
from rollwise.algorithms.graphpo.algorithm import GraphPO, UnmergedTree
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.gspo import GSPO
from rollwise.algorithms.imitation import Imitation
from rollwise.algorithms.maxrl import MaxRL
from rollwise.algorithms.own import check_class, overridden
from rollwise.algorithms.repo import RePO
from rollwise.algorithms.rloo import RLOO
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.algorithms.sft import SFT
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
    "sft": SFT,
}
# What `NAME.enabled` adds to any method. Each passes its hooks on to those after it, and last to the method's own.
STAGES: dict[str, type[GRPO]] = {
    "resample": DAPO,
    "review": Review,
    "imitate": Imitation,
    "replay": RePO,
    "rehearse": Rehearsal,
    "filter": Filter,
    "explore": Exploration,
    "adaptive": AdaptiveGroups,
    "graph": GraphPO,
}
# The hooks that a stage does not pass on.
_REPLACED = {
    "graph": ("grow", "advantages", "tree_advantages", "trained_span"),
    "adaptive": ("grow", "tree_advantages"),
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


def without_stages(method: Any) -> type[GRPO]:
    """A built-in method that is made of stages has them through its `defaults`, so that each can be switched off."""
    found = find(method)
    return GRPO if found in METHODS.values() and issubclass(found, tuple(STAGES.values())) else found


def own_settings(method: Any, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Layers of `algorithm.*`, checked against the method's own `Settings`, and with their defaults."""
    kind = find(method)
    with blamed(f"algorithm.* holds the settings that {kind.__name__} declares"):
        settings = kind.Settings.read(*layers)
    secrets = {key: value for key, value in settings.values().items() if isinstance(value, SecretStr)}
    return nested(kind.Settings, settings.model_dump(mode="json"), secrets)  # the dump has stars for those


def compose(config: AlgorithmSettings) -> type[GRPO]:
    """A class that derives from every stage that is switched on, and last from the method."""
    own = without_stages(config.method)
    stages = []
    for name, stage in STAGES.items():
        enabled = getattr(config, name).enabled
        if issubclass(own, stage) and not enabled:
            raise RollwiseError(f"{own.__name__} derives from {stage.__name__}, so {name}.enabled must be true.")
        if enabled and not issubclass(own, stage):
            stages.append(stage)
    for name, hooks in _REPLACED.items():
        if STAGES[name] in stages and (lost := [hook for hook in hooks if hook in overridden(own)]):
            raise RollwiseError(f"{name}.enabled would replace `{lost[0]}` of {own.__name__}. Unset it.")
    if DAPO in stages and config.samples == 1 and config.method not in METHODS:
        raise RollwiseError("resample.enabled accepts only groups with different rewards, and samples is 1. Unset it.")
    return type(own.__name__, (*stages, own), {})
