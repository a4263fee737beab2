"""Settings of the built-in algorithms. A user's own keeps its settings in its class."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from rollwise.algorithms.retrieval import STRATEGIES
from rollwise.algorithms.rules import RULES
from rollwise.data.generated import tasks_with
from rollwise.errors import suggest
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.models.settings import EngineSettings, SamplingSettings
from rollwise.settings import Function, Place, Settings
from rollwise.settings.limits import (
    AMOUNT,
    GROUP,
    PROCESSES,
    PROMPTS,
    SEEDS,
    STEP,
    TOKENS,
    Limit,
    check_limit,
    check_limits,
)
from rollwise.settings.marks import ByContent, IdleWith, Needs, OnResume, Text

_IF_SUMMARISED = Needs("graph.state", "summary")
_IF_EMBEDDED = Needs("graph.state", "path", "summary")
_IF_MERGED = IdleWith("graph.state", "none")


def _named_or_own(*names: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if callable(value) or value in names or ":" in value:
            return value
        raise ValueError(f"'{value}' is none of {', '.join(names)} or FILE.py:FUNCTION.{suggest(value, names)}")

    return AfterValidator(check)


class Switchable(Settings):
    enabled: bool = False
    """Switch this stage on or off, whatever the method."""


class CreditSettings(Settings):
    """From rewards to advantages, and how the loss is averaged."""

    rule: Annotated[Function, _named_or_own(*RULES), IdleWith("method", "sft", "distill")] = "standard"
    """From a group's rewards to advantages: standard (z-score), centred, leave-one-out, relative (centred, over
    the mean), or FILE.py:FUNCTION."""
    average: Literal["sequence", "token", "constant", "sum"] = "sequence"
    """The loss is a mean over segments of their token means, over all tokens, of their sums over max_tokens, or
    of their plain sums."""


class ResampleSettings(Switchable):
    """DAPO's dynamic sampling."""

    limit: Annotated[float, Limit(PROMPTS)] = Field(4, gt=1)
    """Draw new prompts in place of those without signal, up to this many times `prompts` in all."""


class ReplaySettings(Switchable):
    """RePO's replay of stored answers."""

    strategy: Annotated[Function, _named_or_own(*STRATEGIES)] = "recency"
    """Which records come back: full, recency, reward, variance, random, or FILE.py:FUNCTION."""
    samples: PositiveInt | None = None
    """Records to retrieve for each prompt; by default `samples` answers, or one whole graph."""
    capacity: PositiveInt | None = None
    """Records kept for each prompt; by default two visits' worth."""
    advantages: Literal["split", "mixed"] = "split"
    """Normalise fresh and retrieved rewards apart, or together."""
    start_epoch: PositiveInt = 1
    """Replay from this visit to a prompt on. Earlier visits only fill the buffer."""
    max_gb: Annotated[float, Limit(AMOUNT)] = Field(2, gt=0)
    """The bound on a buffer's memory in GiB, also for rehearse, imitate and review. The oldest records go first."""


class ExploreSettings(Switchable):
    """EFRame's extra answers to prompts with no correct one."""

    samples: Annotated[int | None, Limit(GROUP)] = Field(None, ge=2)
    """More answers for a prompt with no correct one; by default four times `samples`."""
    temperature: float = Field(1.2, gt=0)
    """Their temperature."""


class FilterSettings(Switchable):
    """EFRame's choice of the samples to learn from."""

    rule: Literal["paper", "code"] = "paper"
    """Which samples are kept and stored: by EFRame's paper, or by its code (|advantage| > 1)."""


class RehearseSettings(Switchable):
    """EFRame's updates on stored samples."""

    every: PositiveInt = 5
    """Steps between separate updates on the stored high-quality samples."""
    capacity: PositiveInt | None = None
    """Samples stored; by default twice prompts x samples."""
    limit: PositiveInt | None = None
    """The most samples in one rehearsal; by default all."""


class ImitateSettings(Switchable):
    """A supervised loss on stored right answers."""

    answers: PositiveInt | None = None
    """Stored right answers in each step, one for a problem; by default six times `prompts`."""
    capacity: PositiveInt = 16
    """Different right answers kept for each problem."""


class AdaptiveSettings(Switchable):
    """Groups that grow only where their first answer fails."""

    breadth: Annotated[PositiveInt, Limit(PROCESSES)] = 2
    """A step draws this many times `prompts`, and a group has at most `samples` over this, but at least 2."""


class ReviewSettings(Switchable):
    """Updates on the stored right answers that need them most."""

    rate: float = Field(20, gt=0)
    """Reviews that a right answer earns, times its need, which is from 0 to 1."""
    answers: PositiveInt | None = None
    """Stored answers in one update; by default `prompts`."""
    updates: Annotated[PositiveInt, Limit(PROCESSES)] = 4
    """The most updates on stored answers in one step."""
    watch: int | None = Field(None, ge=0)
    """Training problems that are kept aside, at most a quarter of all. Review ends, and is undone, unless it gains on
    them. By default `prompts` x `samples`, and at least 64. With 0, review is not watched."""


class DistillSettings(Switchable):
    """On-policy distillation from a teacher."""

    teacher: Annotated[Place | None, ByContent("the teacher's files")] = None
    """A frozen model with the policy's tokens: a Hub name, a folder, a run or an adapter."""
    weight: Annotated[float, Limit(AMOUNT)] = Field(1, gt=0)
    """Each token's advantage gains this times the teacher's log-prob less the policy's."""


class EntropySettings(Settings):
    """A controller that holds the policy's entropy."""

    target: float | None = Field(None, gt=0)
    """Hold this entropy, in nats a token, by exploration temperature and rehearsal volume."""
    temperatures: tuple[float, float] = (0.5, 1.5)
    """The bounds on the exploration temperature. Much hotter, it finds nothing correct to learn from."""
    max_volume: Annotated[float, Limit(PROCESSES)] = Field(4, ge=1)
    """The most that a rehearsal is scaled up by."""
    gain: float = Field(5, gt=0)
    """The controller goes to a bound at once when the relative error is 1 / gain."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not 0 < self.temperatures[0] <= self.temperatures[1]:
            raise ValueError("temperatures must be a low and a high one, above 0.")
        return self


class GraphSettings(Switchable):
    """GraphPO's trees, and how their states merge."""

    schedule: list[PositiveInt] | None = Field(None, min_length=1)
    """Children of each node, layer by layer; by default what `samples` chains would cost."""
    edge_tokens: Annotated[PositiveInt | None, Limit(TOKENS)] = None
    """Tokens in an edge; by default max_tokens over the layers, unless there is a delimiter."""
    delimiter: Annotated[str | None, Text.PROSE] = Field(None, min_length=1)
    r"""An edge ends where this text does; \n is a line break."""
    state: Annotated[Function, _named_or_own("summary", "path", "none", "observations", *tasks_with("state"))] = "path"
    """A node's state: summary or path (embedded); an exact key (observations, which is an agent's default,
    a generated task's name, such as maze, or FILE.py:FUNCTION); none."""
    embedder: Annotated[Place, ByContent("the embedder's files"), _IF_EMBEDDED] = (
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    """The sentence-transformers model."""
    threshold: Annotated[float, _IF_EMBEDDED] = Field(0.98, ge=-1, le=1)
    """States with this cosine merge, if their numbers agree. It belongs to the embedder: see rollwise probe."""
    summariser: Annotated[Place | None, ByContent("the summariser's files"), _IF_SUMMARISED] = None
    """A frozen model that writes the summaries; by default the policy does."""
    summary_prompt: Annotated[str, Text.PROSE, _IF_SUMMARISED] = (
        "State in one short sentence where this unfinished solution has got to.\n\n{path}"
    )
    """The request for a summary, with {path} in it."""
    summary_tokens: Annotated[PositiveInt, Limit(TOKENS), _IF_SUMMARISED] = 48
    """The length limit of a summary."""
    pooling: Annotated[float, _IF_MERGED] = Field(0.7, ge=0, le=1)
    """The weight of other members of a class in a node's value."""
    efficiency: Annotated[float, _IF_MERGED] = Field(0.1, ge=0)
    """The weight of the advantage for reaching a state sooner."""
    value: Literal["leaves", "children"] = "leaves"
    """A node's value is the mean over its leaves, or over its children."""
    normalise: bool = True
    """Divide advantages by their standard deviation; false only centres them."""

    @model_validator(mode="after")
    def _has_path(self) -> Self:
        if "{path}" not in self.summary_prompt:
            raise ValueError("summary_prompt must contain {path}.")
        return self


class AlgorithmSettings(Settings):
    """All that a method reads. The run's configuration extends it."""

    method: Function = "grpo"
    """The algorithm: grpo, dr-grpo, dapo, gspo, cispo, rloo, maxrl, repo, eframe, graphpo, tree, auto, distill, sft, or
    your own as FILE.py:CLASS."""
    algorithm: dict[str, Any] = Field({})
    """The settings that your own method declares, each given as algorithm.NAME."""
    seed: Annotated[int, Limit(SEEDS)] = Field(0, ge=0)
    """Seeds the order of problems, the samples and the adapter."""
    prompts: Annotated[PositiveInt, Limit(PROMPTS)] = 8
    """Prompts in a step."""
    samples: Annotated[PositiveInt, Limit(GROUP), IdleWith("method", "sft")] = 8
    """Answers for each prompt."""
    max_tokens: Annotated[PositiveInt, Limit(TOKENS)] = 512
    """The length limit of an answer. By default it is at most half of the model's context."""
    sampling: SamplingSettings = SamplingSettings()
    loss: LossSettings = LossSettings()
    optim: Annotated[OptimSettings, OnResume.NOTED] = OptimSettings()
    engine: Annotated[EngineSettings, OnResume.FREE] = EngineSettings()
    credit: CreditSettings = CreditSettings()
    resample: ResampleSettings = ResampleSettings()
    replay: ReplaySettings = ReplaySettings()
    explore: ExploreSettings = ExploreSettings()
    filter: FilterSettings = FilterSettings()
    rehearse: RehearseSettings = RehearseSettings()
    imitate: ImitateSettings = ImitateSettings()
    adaptive: AdaptiveSettings = AdaptiveSettings()
    review: ReviewSettings = ReviewSettings()
    distill: DistillSettings = DistillSettings()
    entropy: Annotated[EntropySettings, Needs("entropy.target")] = EntropySettings()
    graph: GraphSettings = GraphSettings()

    @property
    def supervised(self) -> bool:
        """Whether the answers come with the data, so that a step samples and scores none."""
        return self.method == "sft"

    @property
    def teacher_only(self) -> bool:
        """Whether a teacher gives all advantages, so that a step asks no reward."""
        return self.method == "distill"

    @property
    def problems_per_step(self) -> int:
        return self.prompts * self.adaptive.breadth if self.adaptive.enabled else self.prompts

    @property
    def group_size(self) -> int:
        """Of a full group. Adaptive groups share `samples` among `breadth` problems, down to two each."""
        return max(self.samples // self.adaptive.breadth, 2) if self.adaptive.enabled else self.samples

    @property
    def most_answers(self) -> int:
        """To one prompt in one step."""
        if self.graph.enabled and self.graph.schedule:
            return math.prod(self.graph.schedule)
        if self.explore.enabled:
            return self.group_size + (self.explore.samples or 4 * self.samples)
        return self.group_size

    def within_limits(self) -> Self:
        """For a run that is to start. Stored settings are read whatever their size."""
        check_limits(self)
        check_limit("The product of graph.schedule", math.prod(self.graph.schedule or ()), GROUP)
        answers = self.problems_per_step * self.most_answers
        check_limit("The number of answers in a step, prompts times samples,", answers, STEP)
        return self

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        conflicts = list(self._conflicts())
        if self.supervised:
            conflicts += self._conflicts_with_sft()
        if self.teacher_only:
            conflicts += self._conflicts_with_distill()
        if self.graph.enabled:
            conflicts += self._conflicts_with_graphs()
        if conflicts:
            raise ValueError(" ".join(conflicts))
        return self

    def _conflicts(self) -> Iterator[str]:
        replay = self.replay
        if self.optim.mini_batches > self.prompts:
            yield "optim.mini_batches cannot exceed prompts, since a mini-batch holds whole groups."
        if self.adaptive.enabled and (self.graph.enabled or self.explore.enabled):
            yield "adaptive groups do not combine with explore or graph, which grow their own. Unset adaptive.enabled."
        if self.adaptive.enabled and replay.enabled and replay.advantages == "mixed":
            yield "replay.advantages cannot be mixed for adaptive groups, whose first round is one answer."
        brings_one = replay.capacity == 1 or (replay.samples == 1 and replay.strategy != "full")
        if replay.enabled and replay.advantages == "split" and brings_one and not self.graph.enabled:
            yield "replay would do nothing: one record has no advantage among split groups. Raise replay.samples."
        if self.entropy.target and not (self.explore.enabled or self.rehearse.enabled):
            yield "entropy.target needs explore.enabled or rehearse.enabled, which are its only levers."

    def _enabled_stages(self) -> list[str]:
        return [name for name, stage in self if isinstance(stage, Switchable) and stage.enabled]

    def _conflicts_with_distill(self) -> Iterator[str]:
        if not self.distill.enabled:
            yield "distill learns only from its teacher, so distill.enabled cannot be false. Choose another method."
        if stages := [name for name in self._enabled_stages() if name != "distill"]:
            yield (
                f"distill asks no reward for {' and '.join(stages)} to go by. "
                "Choose another method, and add the teacher to it with distill.enabled."
            )

    def _conflicts_with_sft(self) -> Iterator[str]:
        if stages := self._enabled_stages():
            yield f"sft samples no answers for {' and '.join(stages)} to work on. Unset that."
        if self.sampling.top_k or self.sampling.top_p < 1:
            yield "sft learns its rows' likelihood, which sampling.top_k and sampling.top_p would bend. Unset them."
        if self.loss.ratio != "token":
            yield "sft has no importance ratio. Unset loss.ratio."

    def _conflicts_with_graphs(self) -> Iterator[str]:
        if self.explore.enabled:
            yield "explore does not combine with graph growth, which spends its own budget on novel states."
        if self.rehearse.enabled:
            yield "rehearse stores single answers, and a graph's have no advantage. Use replay.enabled."
        if self.credit.rule != "standard":
            yield "credit.rule does not apply to graphs, which have their own credit: see graph.normalise."
        if self.loss.ratio != "token":
            yield "loss.ratio must be token for graphs, whose answers share their edges."
        if self.replay.enabled and self.replay.advantages == "mixed":
            yield "replay.advantages cannot be mixed for graphs: a stored graph's advantages are frozen."
        if self.filter.rule == "code":
            yield "filter.rule code is about groups of answers, and does not apply to graphs."
