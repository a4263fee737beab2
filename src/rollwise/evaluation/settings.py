"""Settings of evaluation during training, and of `rollwise eval`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from rollwise.data.settings import ChatSettings, DataSettings, VisionSettings
from rollwise.environments.settings import EnvironmentSettings
from rollwise.errors import RollwiseError
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.inference.vllm.settings import ServerSettings
from rollwise.models.settings import EngineSettings, LoraSettings, SamplingSettings, StopStrings
from rollwise.plugins import plain_value
from rollwise.rewards.settings import RewardSettings
from rollwise.settings import Data, Functions, Place, Settings
from rollwise.settings.keys import dotted
from rollwise.settings.limits import GROUP, SEEDS, TOKENS, Limit, check_limits
from rollwise.settings.marks import ByContent, Decides, Help, OnResume, ReadBy, Text


class OwnProtocol(Settings):
    """The groups in which a run's evaluation may differ from its training."""

    system: str | None = None
    chat: ChatSettings = ChatSettings()
    sampling: StopStrings = StopStrings()
    rewards: RewardSettings = RewardSettings()


_SHARED_WITH_TRAINING = {"chat.template", "chat.date", "sampling.stop_tokens", "rewards.overlong"}
NOTHING_TO_EVALUATE = "there is nothing to evaluate on. Give eval.data or eval.holdout."
OWN_PROTOCOL = [key for key, _ in OwnProtocol.leaves() if key not in _SHARED_WITH_TRAINING]


class HeldOutSettings(Settings):
    """Evaluation on held-out problems."""

    data: Annotated[Data | None, Help.COMMON, ByContent("the held-out problems")] = None
    """Held-out problems: a second file or data set, or benchmarks by name. Several go under names of their own."""
    benchmark_dir: Place | None = None
    """A folder with local copies of those benchmarks; by default they come from the Hub."""
    split: str | None = None
    """The split of eval.data, if it has several; by default test."""
    template: Annotated[str | None, Text.PROSE] = None
    """A prompt made of the columns of eval.data, where dataset.template does not fit them."""
    holdout: Annotated[PositiveFloat | None, Help.COMMON, Decides.SPLIT] = None
    """Or set aside this many of the training problems; below 1, this share. By default up to 15% of them, if the
    data and the run are large enough; with null, none."""
    by_wording: Annotated[bool, Decides.SPLIT] = False
    """In that split, and in eval.half, keep problems that differ only in their numbers on one side."""
    seed: Annotated[int, Limit(SEEDS), Decides.SPLIT] = Field(0, ge=0)
    """Seeds that choice and the samples, so that runs with different seeds share them."""
    limit: PositiveInt | None = None
    """Use only this many held-out problems, chosen at random."""
    every: Annotated[PositiveInt | None, OnResume.FREE, Help.COMMON] = None
    """Steps between evaluations. There is always one at the start and one at the end."""
    points: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Or evaluate this many times, at even shares of the run; 3 under the default of eval.holdout."""
    half: Literal["validation", "test"] | None = None
    """Use one half of the held-out problems, so that tuning and reporting share none."""
    samples: Annotated[PositiveInt, Limit(GROUP)] = 1
    """Answers for each held-out problem."""
    temperature: Annotated[float, Decides.ACCURACY] = Field(0, ge=0)
    """Their temperature; 0 is greedy."""
    max_tokens: Annotated[PositiveInt | None, Limit(TOKENS), Decides.ACCURACY] = None
    """Their length limit; by default that of training."""
    protocol: Annotated[dict[str, Any], Decides.ACCURACY] = Field({})
    """What evaluation has in place of training's system, chat.args, sampling.stop or rewards.*, under those keys."""

    @field_validator("protocol")
    @classmethod
    def _under_dotted_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        try:
            values = OwnProtocol.read(given).values()
        except RollwiseError as error:
            raise ValueError(str(error)) from None
        protocol = dotted(OwnProtocol, given)
        if shared := [key for key in protocol if key not in OWN_PROTOCOL]:
            raise ValueError(f"{shared[0]} is the same for training and evaluation.")
        return {key: plain_value(values[key]) for key in protocol}

    @property
    def sets(self) -> dict[str, Any]:
        """The held-out sets by name, where eval.data names any."""
        return self.data if type(self.data) is dict else {}

    @property
    def is_asked_for(self) -> bool:
        """For settings without eval.data: whether any would be idle if nothing were held out."""
        return bool(self.model_dump(exclude_defaults=True, exclude={"seed"}))

    def of_set(self, name: str) -> Self:
        """The evaluation of one of them alone, or none if no set has that name."""
        return self.model_copy(update={"data": self.sets[name]}) if name in self.sets else type(self)()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data is not None and self.holdout:
            raise ValueError("give either eval.data or eval.holdout, not both.")
        if self.data is None and not self.holdout and "holdout" in self.model_fields_set and self.is_asked_for:
            raise ValueError(NOTHING_TO_EVALUATE)
        if self.data is None and (self.split or self.benchmark_dir):
            raise ValueError("eval.split and eval.benchmark_dir are for eval.data, not for eval.holdout.")
        if self.data is None and self.template:
            raise ValueError("eval.template is for eval.data. The problems of eval.holdout have dataset.template.")
        if self.samples > 1 and not self.temperature:
            raise ValueError("greedy samples are all the same. Raise eval.temperature, or take one sample.")
        return self


class RunSettings(Settings):
    """Those of a run that evaluation reads, besides the ones that it has itself. Early runs lack some."""

    mixture: dict[str, Any] = Field({})
    dataset: DataSettings = DataSettings()
    eval: HeldOutSettings = HeldOutSettings()
    lora: LoraSettings = LoraSettings()
    sampling: SamplingSettings = SamplingSettings()
    sandbox: SandboxSettings = SandboxSettings()


class EvalConfig(EnvironmentSettings):
    model: Place
    """A Hub name, a model or adapter folder, a run folder or a checkpoint. A run's settings replace the defaults."""
    data: Data
    """A file, a Hub data set, generated:TASK, or benchmarks and suites by name, separated by commas."""
    reward: Functions | None = None
    """A built-in's name or FILE.py:FUNCTION; repeat it for several. By default a benchmark's, the run's, or math."""
    samples: Annotated[PositiveInt | None, Limit(GROUP)] = None
    """Answers for each problem; by default 1, or a benchmark's own number."""
    temperature: float | None = Field(None, ge=0)
    """By default 0 (greedy) for one sample and 1 for several, or a benchmark's own."""
    top_p: float | None = Field(None, gt=0, le=1)
    """By default 1, or a benchmark's own."""
    max_tokens: Annotated[PositiveInt, Limit(TOKENS)] = 1024
    """The length limit of an answer."""
    system: Annotated[str | None, Text.PROSE] = None
    """A system prompt."""
    seed: Annotated[int, Limit(SEEDS)] = Field(0, ge=0)
    """Seeds the samples, and the choice that `limit` makes."""
    limit: PositiveInt | None = None
    """Use only this many problems of each set, chosen at random."""
    benchmark_dir: Place | None = None
    """A folder with local copies of the named benchmarks; by default they come from the Hub."""
    against: Place | None = None
    """A second model, to compare with on the same problems."""
    out: Place | None = None
    """A folder for the responses. With it, the same command continues an interrupted evaluation."""
    sampling: StopStrings = StopStrings()
    dataset: DataSettings = DataSettings()
    chat: ChatSettings = ChatSettings()
    vision: VisionSettings = VisionSettings()
    rewards: RewardSettings = RewardSettings()
    engine: EngineSettings = EngineSettings()
    vllm: ServerSettings = ServerSettings()

    @model_validator(mode="after")
    def _only_samples(self) -> Self:
        if idle := self.engine.model_dump(exclude_defaults=True).keys() & self.engine.marked(ReadBy):
            raise ValueError(f"engine.{min(idle)} is for learning, and an evaluation only samples.")
        check_limits(self)
        return self
