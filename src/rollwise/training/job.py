"""Everything about a run that can be read and checked before the model loads."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollwise.algorithms.base import Algorithm, Context
from rollwise.algorithms.graphpo.algorithm import GraphPO
from rollwise.algorithms.own import StateWatch, overridden, warn_of_likely_mistakes
from rollwise.algorithms.registry import METHODS, compose, without_stages
from rollwise.algorithms.settings import AlgorithmSettings
from rollwise.data.benchmarks import named_benchmarks
from rollwise.data.chat import find_template
from rollwise.data.load import load_problems, overlap, split_problems
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError, import_extra
from rollwise.evaluation.measure import Protocol, subset
from rollwise.ledger import Ledger
from rollwise.models.loading import Pictures
from rollwise.models.lora_start import check_start
from rollwise.models.memory import choose_device
from rollwise.models.sources import load_config
from rollwise.plugins import plain_value
from rollwise.rewards.mixed import AnyScorer
from rollwise.rewards.scorer import Scorer
from rollwise.rollout.assembly import context_length, task_maker
from rollwise.rollout.curriculum import Curriculum, Order
from rollwise.rollout.demonstrations import with_demonstrations
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task, check_golds
from rollwise.settings.backslashes import warn_of_backslashes
from rollwise.training.advice import replay_outlook, warn_of_endless_turns
from rollwise.training.config import Config
from rollwise.training.held_out import load_held_out
from rollwise.training.idle_settings import warn_of_idle_settings
from rollwise.training.loggers import check_loggers
from rollwise.training.mixture.parts import describe_parts, mixed_order, mixed_problems, mixed_scorer
from rollwise.training.progress import Budget

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    model_config: Any
    task: Task
    held_out: Task | None
    curriculum: Curriculum
    budget: Budget
    algorithm: Algorithm
    watch: StateWatch
    ledger: Ledger
    taken_out: Sequence[int] = ()
    """The places, among the problems as they were read, of those that left training because they are held out."""

    @property
    def protocol(self) -> Protocol:
        held = self.config.eval
        return Protocol(held.samples, held.temperature, 1, held.max_tokens or self.config.max_tokens, held.seed)

    @property
    def held_out_sets(self) -> list[str]:
        problems = self.held_out.problems if self.held_out else ()
        return list(dict.fromkeys(problem.part for problem in problems if problem.part))

    @property
    def template(self) -> str | None:
        """The chat template that the trained model is saved with."""
        template = find_template(self.task.tokenizer, self.config.chat)
        return template.source if template else None

    @property
    def pictures(self) -> Pictures:
        if self.task.prompter.image_processor is None:
            return "none"
        return "frozen" if self.config.vision.frozen else "trained"

    def summary(self, where: str | None = None) -> Iterator[str]:
        """`where` names the machine, if that is not this one."""
        config = self.config
        steps = self.budget.most_steps(config.problems_per_step)
        held = f", {len(self.held_out.problems):,} held out" if self.held_out else ""
        answers = "graphs of answers" if config.graph.enabled else f"x {config.samples} answers"
        answers = f"x 1 to {config.group_size} answers" if config.adaptive.enabled else answers
        answers = "rows" if config.supervised else answers
        longest = self.task.longest_prompt if config.supervised else config.max_tokens
        yield (
            f"{plain_value(config.method)} on {config.model}: {len(self.task.problems):,} problems{held}; "
            f"{f'up to {steps:,} ' if steps else ''}steps of {config.problems_per_step} {answers} "
            f"of up to {longest:,} tokens, lr {config.learning_rate:g}, "
            f"on {where or choose_device(config.engine)}."
        )
        if config.method not in METHODS:
            yield f"Its own hooks are: {', '.join(overridden(without_stages(config.method))) or 'none'}."
        if isinstance(self.algorithm, GraphPO):
            layers = self.algorithm.layers
            edges = f"{layers.edge.tokens} tokens" if layers.edge.tokens else f"text up to {config.graph.delimiter!r}"
            edges = "one turn" if self.task.environment else edges
            yield f"Graphs branch by {', '.join(map(str, layers.schedule))}, with edges of {edges}."
        yield from describe_parts(config, self.task.problems)
        if statement := self.task.scorer.statement():
            yield statement
        yield from replay_outlook(config, self.curriculum.order, self.budget)


@contextmanager
def prepare(config: Config) -> Iterator[Job]:
    warn_of_idle_settings(config)
    warn_of_backslashes(config.values())
    kind = compose(config)
    warn_of_likely_mistakes(without_stages(config.method))
    check_loggers(config.log.to)
    choose_device(config.engine)
    if config.lora.rank and config.vllm.used and Path(config.model, "adapter_config.json").exists():
        raise RollwiseError("vLLM takes one adapter, and the model is one already. Export its run without --adapter.")
    if config.lora.rank:
        import_extra("peft", "lora")
    if config.optim.state == "8bit" or (config.lora.rank and config.lora.four_bit):
        import_extra("bitsandbytes", "bitsandbytes")
    check_start(config.lora, config.loss.kl)
    problems, held = mixed_problems(config, _problems) if config.mixture else _problems(config)
    held_tokens = config.eval.max_tokens or config.max_tokens
    with _scorer(config, config.max_tokens) as scorer, _scorer(config, held_tokens, overlong=0) as held_scorer:
        if not config.supervised:
            check_golds(scorer, problems)
        if held:
            held_scorer.check(held)
        model_config = load_config(config.model, config.engine.trust_remote_code)
        with task_maker(config.model, model_config, TaskSettings.part_of(config), [*problems, *held]) as task_of:
            task = task_of(problems, scorer, config.max_tokens)
            if config.supervised:
                parts = {name: config.of_part(name).dataset for name in config.mixture}
                task = with_demonstrations(task, context_length(model_config), config.dataset, parts)
            held_out = task_of(held, held_scorer, held_tokens) if held else None
            curriculum = Curriculum(_order(config, task.problems))
            ledger = Ledger()
            algorithm = kind(Context(AlgorithmSettings.part_of(config), task, curriculum, ledger))
            watch = StateWatch(algorithm, without_stages(config.method))
            budget = Budget.of(config, curriculum.order)
            job = Job(config, model_config, task, held_out, curriculum, budget, algorithm, watch, ledger)
            warn_of_endless_turns(config, task.tokenizer, job.template)
            yield job


def _problems(config: Config) -> tuple[list[Problem], list[Problem]]:
    assert config.data is not None
    if benchmarks := named_benchmarks(config.data):
        raise RollwiseError(
            f"{config.data} names a benchmark, which is for eval.data. To train on its source, give a file or a Hub "
            f"data set, such as {benchmarks[0].hub_id}."
        )
    problems = load_problems(config.data, config.dataset)
    settings = config.eval
    if settings.data is None:
        problems, held = split_problems(problems, settings.holdout or 0, settings.seed, settings.by_wording)
    else:
        held = load_held_out(config)
        if shared := overlap(problems, held):
            log.warning("%d of the %d held-out problems are in the training data too.", shared, len(held))
    if settings.half:
        held = split_problems(held, 0.5, settings.seed + 1, settings.by_wording)[settings.half == "test"]
    return problems, subset(held, settings.limit, settings.seed)


def _scorer(config: Config, max_tokens: int, **changes: float) -> AnyScorer:
    def make(own: Config) -> Scorer:
        return Scorer(own.reward, own.rewards.model_copy(update=changes), max_tokens, own.sandbox)

    return mixed_scorer(config, make) if config.mixture else make(config)


def _order(config: Config, problems: Sequence[Problem]) -> Order:
    settings = config.order
    order = Order(len(problems), config.seed, settings.shuffle)
    if settings.revisit:
        order = replace(order, block=settings.revisit * config.problems_per_step, visits=settings.visits)
    return mixed_order(config, problems, order) if config.mixture else order
