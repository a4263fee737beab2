"""The configuration of a training run: from a recipe, flags or Python, and back to YAML."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from rollwise.algorithms.registry import METHODS, defaults_of, find, own_settings
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.config.mixture import Mixture, with_gym_rewards
from rollwise.config.run import (
    CheckpointSettings,
    ControlSettings,
    HubSettings,
    LogSettings,
    OrderSettings,
    StopSettings,
)
from rollwise.data.gym import default_reward
from rollwise.data.settings import ChatSettings, DataSettings, TrainedVisionSettings
from rollwise.environments.settings import EnvironmentSettings
from rollwise.errors import RollwiseError, blamed, suggest
from rollwise.evaluation.settings import HeldOutSettings
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.learner.objective import Objective
from rollwise.migrations import FORMAT, check_known, fate_of, is_stored_recipe, migrate_recipe, pinned_settings
from rollwise.models.settings import LoraSettings
from rollwise.plugins import plain_value
from rollwise.rewards.settings import RewardSettings
from rollwise.settings import Data, Function, Functions, Place, Settings, listed
from rollwise.settings.keys import dotted, nested
from rollwise.settings.marks import ByContent, Describes, Names, Needs, OnResume, Text
from rollwise.settings.recipes import read_yaml, write_yaml
from rollwise.settings.secrets import check_secrets, without_secrets

Callbacks = Annotated[list[Any], BeforeValidator(lambda given: listed(given or []))]


class Config(EnvironmentSettings, AlgorithmSettings):
    model: Annotated[Place, OnResume.UNCOMPARED, ByContent("the model's weights")]
    """A Hub name or a folder."""
    data: Annotated[Data | None, OnResume.UNCOMPARED, ByContent("the problems")] = None
    """A file, a Hub data set or generated:TASK."""
    mixture: Mixture = Field({})
    """Or several under names, each with its `data`, and any of `weight`, `reward`, `dataset` and `rewards`."""
    out: Annotated[Place | None, OnResume.UNCOMPARED, Describes.MACHINE] = None
    """The run folder; by default a new one under runs/."""
    reward: Functions = Field(["math"])
    """A built-in's name or FILE.py:FUNCTION; repeat it for several."""
    steps: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Stop after this many steps; see also stop.*. The first rule that is met ends the run."""
    lr: Annotated[PositiveFloat | None, OnResume.NOTED] = None
    """The peak learning rate. By default it is set from how far updates move the policy, and from the run's length."""
    system: Annotated[str | None, Text.PROSE] = None
    """A system prompt, for training and evaluation alike."""
    checkpoint_every: Annotated[PositiveInt | None, OnResume.UNCOMPARED, Describes.MACHINE] = None
    """Steps between checkpoints. There is always one at the end."""
    resume: bool = False
    """Continue the run in `out`, or start it if there is none."""
    callbacks: Annotated[Callbacks, OnResume.FREE, Describes.MACHINE] = Field([])
    """transformers' TrainerCallbacks: in Python as they are, and elsewhere as FILE.py:CLASS."""
    dataset: DataSettings = DataSettings()
    chat: ChatSettings = ChatSettings()
    vision: TrainedVisionSettings = TrainedVisionSettings()
    rewards: RewardSettings = RewardSettings()
    eval: Annotated[HeldOutSettings, OnResume.NOTED] = HeldOutSettings()
    controls: Annotated[ControlSettings, OnResume.FREE] = ControlSettings()
    lora: Annotated[LoraSettings, Needs("lora.rank")] = LoraSettings()
    stop: Annotated[StopSettings, OnResume.FREE] = StopSettings()
    order: OrderSettings = OrderSettings()
    checkpoint: Annotated[CheckpointSettings, OnResume.UNCOMPARED, Describes.MACHINE] = CheckpointSettings()
    log: Annotated[LogSettings, OnResume.UNCOMPARED, Describes.MACHINE] = LogSettings()
    hub: Annotated[HubSettings, OnResume.FREE, Describes.MACHINE, Needs("hub.repo")] = HubSettings()
    vllm: Annotated[VllmSettings, OnResume.FREE, Describes.MACHINE] = VllmSettings()

    @classmethod
    def build(cls, given: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> Self:
        """The method's own settings, then the recipe's, then the given ones."""
        recipe = _without_replaced_split(dotted(cls, recipe or {}), dotted(cls, given))
        given = nested(cls, given)
        method = given.get("method", recipe.get("method", "grpo"))
        if method != recipe.get("method", method):
            recipe = cls._without_implied(recipe)
        defaults: dict[str, Any] = {"reward": default_reward(given.get("data", recipe.get("data")))}
        defaults |= defaults_of(method, cls)
        defaults |= pinned_settings(given.get("out", recipe.get("out")))
        config = cls.read(defaults, recipe, given)
        if config.lr is None:
            defaults = {"optim.schedule": "linear"} | defaults
            config = cls.read(defaults, recipe, given)
        if config.is_stateful:
            defaults = defaults | {"reward": "environment"}
            config = cls.read(defaults, recipe, given)
        if config.environments and config.graph.enabled:
            config = cls.read({"graph.state": "observations"}, defaults, recipe, given)
        own = own_settings(config.method, *(layer.get("algorithm") or {} for layer in (defaults, recipe, given)))
        config = config.model_copy(update={"algorithm": own})
        if "reward" not in given and "reward" not in recipe:
            config = config.model_copy(update={"mixture": with_gym_rewards(config.mixture)})
        check_secrets(config)
        return config.within_limits()

    @classmethod
    def usual(cls, method: str, lr: float | None) -> dict[str, Any]:
        """The defaults, as `plain` gives them, of a run with this method and rate. Its model and data are `-`."""
        return cls.build({"model": "-", "data": "-", "method": method, "lr": lr}).plain() | {"lr": None}

    @classmethod
    def unknown(cls, key: str) -> str:
        return fate_of(key) or super().unknown(key)

    @classmethod
    def _without_implied(cls, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """A recipe whose method is replaced. That method's stages would otherwise stay under the new name."""
        keys = {key for method in METHODS.values() for key in method.defaults}
        implied = {key: field.default for key, field in cls.leaves() if key in keys}
        with contextlib.suppress(RollwiseError):  # its file may have moved
            implied |= defaults_of(recipe["method"], cls)
        if recipe.get("graph.state") == "observations":  # an agent's default
            implied["graph.state"] = "observations"
        return {key: value for key, value in recipe.items() if key not in implied or value != implied[key]}

    def is_given(self, key: str) -> bool:
        """Whether a flag, a recipe or the method has set it, even to null."""
        *groups, name = key.split(".")
        return name in functools.reduce(getattr, groups, self).model_fields_set

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """These settings, under their dotted keys, in place of its own. Each group that changes is validated."""
        update = nested(type(self), values)
        for name, changes in update.items():
            if isinstance(group := getattr(self, name), Settings):
                update[name] = group.checked({key: getattr(group, key) for key in group.model_fields_set} | changes)
        return self.model_copy(update=update)

    @property
    def objective(self) -> Objective:
        """The method's loss for each token."""
        return functools.partial(find(self.method).loss, config=AlgorithmSettings.part_of(self))

    @property
    def may_need_no_reward(self) -> bool:
        """Whether a program may give all rewards itself, so that the default one must not insist on golds."""
        return bool(self.agent.program) and all(each == default_reward(self.data) for each in self.all_rewards)

    @property
    def all_rewards(self) -> list[Function]:
        """Those that score some problem."""
        return [reward for part in self.mixture.values() for reward in part.reward or self.reward] or self.reward

    @property
    def parts(self) -> dict[str, Self]:
        """Each data set as a run of its own. Without a mixture there is one, whose name is empty."""
        return {name: self.of_part(name) for name in self.mixture} or {"": self}

    def plain(self) -> dict[str, Any]:
        """Every setting under its dotted key, as YAML can hold it, with paths that work from anywhere and no secret."""
        values = {key: _plain(key, value) for key, value in self.values().items() if key != "resume"}
        return without_secrets(type(self), values)

    def of_part(self, name: str) -> Self:
        """The run, if this part of its mixture were all its data."""
        part = self.mixture[name]
        rewards = self.rewards.model_dump(exclude={"weights", "correct_by"} if part.reward else None)
        held = self.eval if self.eval.data is None else self.eval.of_set(name)
        with blamed(f"mixture.{name}"):
            dataset = DataSettings.checked(self.dataset.model_dump() | part.dataset.model_dump(exclude_unset=True))
        own = {
            "mixture": {},
            "data": part.data,
            "reward": part.reward or self.reward,
            "dataset": dataset,
            "rewards": RewardSettings.checked(rewards | part.rewards.model_dump(exclude_unset=True)),
            "eval": held,
        }
        return self.model_copy(update=own)

    @model_validator(mode="after")
    def _one_source_of_problems(self) -> Self:
        if self.data is None and not self.mixture:
            raise ValueError("The setting 'data' is required (--data).")
        if self.data is not None and self.mixture:
            raise ValueError("Give either data or mixture, not both.")
        if self.mixture and self.eval.data is not None and not self.eval.sets:
            raise ValueError(
                "With a mixture, each held-out set takes the layout and the rewards of one part. "
                f"Give it under that part's name, as in eval.data: {{{next(iter(self.mixture))}: FILE}}."
            )
        if self.mixture and (strays := [name for name in self.eval.sets if name not in self.mixture]):
            raise ValueError(f"eval.data has '{strays[0]}', and the mixture has not.{suggest(strays[0], self.mixture)}")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.loss.kl and (self.sampling.top_k or self.sampling.top_p < 1):
            raise ValueError("loss.kl needs untruncated sampling. Unset sampling.top_k and sampling.top_p.")
        if self.engine.shard and self.optim.state == "8bit":
            raise ValueError("engine.shard cannot split 8-bit moments. Set optim.state to float32 or offloaded.")
        if self.vllm.used and self.lora.rank and self.lora.four_bit:
            raise ValueError("vLLM would sample from other frozen weights than lora.four_bit learns on. Unset one.")
        if self.vllm.used and self.entropy.target and self.explore.enabled:
            raise ValueError("entropy.target scores hot samples at another temperature, which vLLM cannot.")
        if self.vllm.nccl and self.lora.rank:
            raise ValueError("vllm.nccl sends whole weights, and an adapter goes through a folder. Unset it.")
        holds_none_out = self.eval.data is None and not self.eval.holdout and self.is_given("eval.holdout")
        if self.controls.enabled and holds_none_out:
            raise ValueError("controls.enabled needs held-out problems. Give eval.data or eval.holdout.")
        if self.supervised and self.stop.tokens:
            raise ValueError("sft generates no tokens, so stop.tokens would never be met. Give steps or stop.epochs.")
        if self.agent.program and self.graph.enabled:
            raise ValueError("A graph cannot branch agent.program half way through an episode. Choose another method.")
        if self.resume and self.out is None:
            raise ValueError("resume needs `out`, the run folder.")
        return self


PLACES = tuple(key for key, names in Config.marked(Names).items() if names is Names.PLACE)
FUNCTIONS = tuple(key for key, names in Config.marked(Names).items() if names is Names.FUNCTION)


class _Document(Config):
    """Where settings may stand in a file, which is a recipe or a study."""

    model_config = ConfigDict(defer_build=True)  # it validates nothing

    base: Config
    arms: dict[str, Config]
    shares: dict[str, float]


def _without_replaced_split(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config.yaml has an `eval.holdout` that nobody may have asked for, so one flag must undo it."""
    replaced: tuple[str, ...] = ()
    if recipe.get("eval.holdout") and given.get("eval.data") is not None:
        replaced = ("eval.holdout",)
    elif recipe.get("eval.holdout") and "eval.holdout" in given and given["eval.holdout"] is None:
        replaced = ("eval.", "controls.")
    return {key: value for key, value in recipe.items() if not key.startswith(replaced)}


def to_yaml(plain: Mapping[str, Any]) -> str:
    groups_last = sorted(nested(Config, plain).items(), key=lambda item: isinstance(item[1], dict))
    return write_yaml({"format": FORMAT, **dict(groups_last)})


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise RollwiseError(f"Cannot read the recipe {path}: {error}") from error
    recipe = read_yaml(source, str(path), _Document, is_literal=_is_stored_format_1)
    if not isinstance(recipe, dict):
        raise RollwiseError(f"The recipe {path} should hold settings, one `key: value` a line.")
    is_stored = _is_stored(recipe)
    check_known(path, version := recipe.pop("format", FORMAT))
    if is_stored:
        recipe = nested(Config, migrate_recipe(dotted(Config, recipe), version))
    if Path(path).name == "config.yaml" and Path(path).with_name("run.json").exists():
        recipe["out"] = str(Path(path).parent)  # a run's own, wherever the run is now
        recipe = nested(Config, recipe, _moved_with_the_run(dotted(Config, recipe), Path(path).parent))
    return dict(recipe)


def _is_stored(recipe: Mapping[str, Any]) -> bool:
    return "format" in recipe and is_stored_recipe(dotted(Config, recipe), recipe["format"])


def _is_stored_format_1(recipe: Mapping[str, Any]) -> bool:
    """That was written by YAML's own rules."""
    return recipe.get("format") == 1 and _is_stored(recipe)


def _moved_with_the_run(recipe: Mapping[str, Any], run: Path) -> dict[str, str]:
    """The copies that a run keeps of objects from Python."""
    copies = {"model": "initial/model", "lora.start": "initial/adapter"}
    own = {key: copy for key, copy in copies.items() if str(recipe.get(key)).endswith(copy)}
    return {key: str(run / copy) for key, copy in own.items() if (run / copy).is_dir()}


def _plain(key: str, value: Any) -> Any:
    if key == "mixture":
        return {name: {own: _plain(own, item) for own, item in part.given().items()} for name, part in value.items()}
    if key in ("data", "eval.data") and type(value) is dict:
        return {name: _plain("data", source) for name, source in value.items()}
    if key == "callbacks":
        return [_absolute_function(each) if isinstance(each, str) else _stand_in(each) for each in value]
    if key in PLACES:
        return _absolute(plain_value(value))
    return _absolute_function(plain_value(value)) if key in FUNCTIONS else plain_value(value)


def _stand_in(callback: Any) -> str:
    return f"<{getattr(callback, '__name__', type(callback).__name__)} given in Python>"


def _absolute(place: Any) -> Any:
    return str(Path(place).resolve()) if isinstance(place, str) and os.access(place, os.F_OK) else place


def _absolute_function(spec: Any) -> Any:
    if spec is None:
        return None
    if isinstance(spec, list):
        return [_absolute_function(item) for item in spec]
    file, suffix, function = spec.partition(".py:" if ".py:" in spec else ".py")
    return _absolute(f"{file}.py") + suffix[3:] + function if suffix else spec
