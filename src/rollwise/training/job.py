"""Everything about a run that can be read and checked before the model loads."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollwise.algorithms.graphpo.algorithm import Graph
from rollwise.algorithms.grpo import Context
from rollwise.algorithms.method import Method
from rollwise.algorithms.own import overridden, warn_of_likely_mistakes
from rollwise.algorithms.registry import METHODS, assemble, check_combination, find
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.config.config import Config
from rollwise.config.idle import warn_of_idle_settings
from rollwise.data.benchmarks import BENCHMARKS
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError, import_extra
from rollwise.evaluation.measure import Decoding
from rollwise.evaluation.protocol import protocol_of
from rollwise.evaluation.settings import OWN_PROTOCOL
from rollwise.ledger import Ledger
from rollwise.models.loading import Pictures
from rollwise.models.lora_start import check_start
from rollwise.models.memory import choose_device
from rollwise.models.sources import load_config
from rollwise.plugins import plain_value
from rollwise.rewards.mixed import OWN_REWARD, MixedScorer, blamed_on_part
from rollwise.rewards.scorer import Scorer
from rollwise.rewards.settings import RewardSettings
from rollwise.rollout.assembly import context_length, task_maker
from rollwise.rollout.curriculum import Curriculum, Order
from rollwise.rollout.demonstrations import with_demonstrations
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task, check_golds, check_tools
from rollwise.settings.backslashes import warn_of_backslashes
from rollwise.training.aside import Aside
from rollwise.training.defaults import fitted_defaults, remarks_on
from rollwise.training.held_out import Split, read_parts, split_data, stored_run
from rollwise.training.outlook import replay_outlook
from rollwise.training.progress import Budget
from rollwise.training.teacher import checked_teacher, teacher_in_words
from rollwise.tree import stream


@dataclass(frozen=True)
class Job:
    config: Config
    """With the defaults that were fitted to this run."""
    model_config: Any
    task: Task
    held_out: Task | None
    aside: Aside | None
    curriculum: Curriculum
    budget: Budget
    method: Method
    ledger: Ledger
    split: Split
    remarks: Sequence[str]
    """On those defaults, where the summary would not show why the run is as it is."""
    teacher: Any = None
    """The outline of the model that it distils, if any."""

    @property
    def protocol(self) -> dict[str, Any]:
        """How its models are evaluated: by the run itself, and by whatever comes later."""
        return protocol_of(self.config.values())

    @property
    def decoding(self) -> Decoding:
        held = self.config.eval
        return Decoding(held.samples, held.temperature, 1, self.protocol["max_tokens"], held.seed)

    @property
    def failure_share(self) -> float:
        """Of held-out answers, as the most lenient part of a mixture has it."""
        return max(part.rewards.failure_share for part in _as_evaluated(self.config).parts.values())

    @property
    def template(self) -> str | None:
        """The chat template that the trained model is saved with."""
        template = self.task.prompter.template
        return template.source if template else None

    @property
    def pictures(self) -> Pictures:
        if self.task.prompter.image_processor is None:
            return "none"
        return "frozen" if self.config.vision.frozen else "trained"

    def without_review(self) -> Method:
        """A new method, which has neither review nor adaptive groups."""
        samples = max(self.config.samples, self.config.group_size)  # an adaptive group has two even where this is 1
        config = self.config.with_values({"review.enabled": False, "adaptive.enabled": False, "samples": samples})
        return assemble(Context(AlgorithmSettings.part_of(config), self.task, self.curriculum, self.ledger))

    def summary(self, where: str | None = None) -> Iterator[str]:
        """`where` names the machine, if that is not this one."""
        config = self.config
        steps = self.budget.most_steps(config.problems_per_step)
        held = f", {len(self.held_out.problems):,} held out" if self.held_out else ""
        longest = self.task.longest_prompt if config.supervised else config.max_tokens
        yield (
            f"{plain_value(config.method)} on {config.model}: {len(self.task.problems):,} problems{held}; "
            f"{f'up to {steps:,} ' if steps else ''}steps of {config.problems_per_step} {_describe_answers(config)} "
            f"of up to {longest:,} tokens, lr {format(config.lr, 'g') if config.lr else 'automatic'}, "
            f"on {where or choose_device(config.engine)}."
        )
        if config.method not in METHODS:
            yield f"Its own hooks are: {', '.join(overridden(find(config.method))) or 'none'}."
        if isinstance(self.method.growth, Graph):
            layers = self.method.growth.layers
            edge = layers.edge
            edges = f"{edge.tokens} tokens" if edge.tokens else f"text up to {''.join(edge.texts)!r}"
            edges = "one turn" if self.task.environment else edges
            yield f"Graphs branch by {', '.join(map(str, layers.schedule))}, with edges of {edges}."
        sizes = Counter(problem.part for problem in self.task.problems)
        for name, share in _shares(config).items():
            if name:
                yield f"{name}: {sizes[name]:,} problems, which make {float(share):.0%} of the prompts."
        if statement := self.task.scorer.statement():
            yield statement
        if self.teacher:
            yield teacher_in_words(config)
        if self.aside:
            yield f"Review is watched on {len(self.aside.stand_ins):,} problems that are kept aside."
        yield from self.remarks
        yield from replay_outlook(config, self.curriculum, self.budget)


@contextmanager
def prepare(given: Config) -> Iterator[Job]:
    _check_settings(given)
    read = read_parts(given)
    stored = stored_run(given)
    config = given.with_values(fitted_defaults(given, read, stored))
    warn_of_idle_settings(config)
    split = split_data(config, read)
    evaluated = _as_evaluated(config)
    scorer = MixedScorer({}) if config.teacher_only else _scorer(config)
    with scorer, _scorer(evaluated, split.held_out) as held_scorer, ExitStack() as stack:
        if not (config.supervised or config.may_need_no_reward):
            check_golds(scorer, split.training)
        if split.held_out and not evaluated.may_need_no_reward:
            held_scorer.check(split.held_out)
        model_config = load_config(config.model, config.engine.trust_remote_code)

        def tasks_under(own: Config) -> Callable[[Sequence[Problem], MixedScorer, int], Task]:
            problems = [*split.training, *split.held_out]
            return stack.enter_context(task_maker(own.model, model_config, TaskSettings.part_of(own), problems))

        task_of = tasks_under(config)
        task = task_of(split.training, scorer, config.max_tokens)
        if config.supervised:
            parts = {name: part.dataset for name, part in config.parts.items()}
            task = with_demonstrations(task, context_length(model_config), config.dataset, parts)
        else:
            check_tools(task)
        held_task_of = tasks_under(evaluated) if config.eval.protocol else task_of
        held_out = held_task_of(split.held_out, held_scorer, evaluated.max_tokens) if split.held_out else None
        if held_out:
            check_tools(held_out)
        teacher = checked_teacher(config, task)
        aside = Aside.of(config, task, held_scorer)
        curriculum = _curriculum(config, task.problems)
        ledger = Ledger()
        method = assemble(Context(AlgorithmSettings.part_of(config), task, curriculum, ledger))
        budget = Budget.of(config, curriculum)
        remarks = list(remarks_on(given, config, split.training, has_begun=stored is not None))
        yield Job(
            config, model_config, task, held_out, aside, curriculum, budget, method, ledger, split, remarks, teacher
        )


def _check_settings(config: Config) -> None:
    warn_of_backslashes(config.values())
    for part in config.mixture.values():
        warn_of_backslashes(part.given())
    check_combination(config)
    warn_of_likely_mistakes(find(config.method))
    for logger in config.log.to:
        import_extra(logger, logger)
    choose_device(config.engine)
    if config.lora.rank and config.vllm.used and Path(config.model, "adapter_config.json").exists():
        raise RollwiseError("vLLM takes one adapter, and the model is one already. Export its run without --adapter.")
    if config.lora.rank:
        import_extra("peft", "lora")
    if config.optim.state == "8bit" or (config.lora.rank and config.lora.four_bit):
        import_extra("bitsandbytes", "bitsandbytes")
    check_start(config.lora, config.loss.kl)


def _as_evaluated(config: Config) -> Config:
    """The run with its protocol's values in place of training's."""
    protocol = protocol_of(config.values())
    return config.with_values({key: protocol[key] for key in ("max_tokens", *OWN_PROTOCOL)})


def _scorer(config: Config, held_out: Sequence[Problem] = ()) -> MixedScorer:
    """With the rewards that benchmarks among the `held_out` problems bring."""
    parts = {}
    benchmarks = {}
    brought = {benchmark.reward for benchmark in BENCHMARKS} & {str(each.columns.get(OWN_REWARD)) for each in held_out}
    for name, part in config.parts.items():
        settings = part.rewards.model_copy(update={"overlong": 0}) if held_out else part.rewards
        with blamed_on_part(name):
            parts[name] = Scorer(part.reward, settings, part.max_tokens, part.sandbox)
        for reward in sorted(brought):
            alone = RewardSettings.checked(settings.model_dump(exclude={"weights", "correct_by"}))
            benchmarks[name, reward] = Scorer([reward], alone, part.max_tokens, part.sandbox)
    return MixedScorer(parts, benchmarks)


def _shares(config: Config) -> dict[str, Fraction]:
    weights = {name: Fraction(part.weight) for name, part in config.mixture.items()} or {"": Fraction(1)}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _curriculum(config: Config, problems: Sequence[Problem]) -> Curriculum:
    settings = config.order
    sizes = Counter(problem.part for problem in problems)
    orders = []
    for name, share in _shares(config).items():
        if not sizes[name]:
            raise RollwiseError(f"mixture.{name} has no problem left, since all its prompts are too long.")
        seed = stream(config.seed, name) if name else config.seed
        order = Order(sizes[name], seed, settings.shuffle, share=share)
        if settings.revisit:
            block = math.ceil(settings.revisit * config.problems_per_step * share)
            order = replace(order, block=block, visits=settings.visits)
        orders.append(order)
    return Curriculum(*orders)


def _describe_answers(config: Config) -> str:
    if config.supervised:
        return "rows"
    if config.adaptive.enabled:
        return f"x 1 to {config.group_size} answers"
    return "graphs of answers" if config.graph.enabled else f"x {config.samples} answers"
