"""`rollwise eval` and `rollwise.evaluate`: one model or two, on data or on named benchmarks."""

import copy
import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from rollwise.backends.base import Policy
from rollwise.data.benchmarks import Benchmark, load_benchmark, named_benchmarks
from rollwise.data.gym import default_reward
from rollwise.data.load import Source
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.evaluation.evaluator import Weights, load_evaluator
from rollwise.evaluation.inherit import Plan, UnfitTemplateError, load_alike, plan_evaluation
from rollwise.evaluation.measure import FORMAT, Decoding, report, subset, units
from rollwise.evaluation.origin import Origin, count_trained_on
from rollwise.evaluation.protocol import stated
from rollwise.evaluation.settings import EvalConfig
from rollwise.evaluation.statistics import Outcomes, paired
from rollwise.learner.checkpoints import Checkpoint
from rollwise.models.loading import Pictures
from rollwise.models.saving import weights_fingerprint
from rollwise.models.settings import LoraSettings
from rollwise.models.sources import load_config
from rollwise.models.tokenizers import load_tokenizer
from rollwise.plugins import plain_value
from rollwise.rewards.decoding import Decoder
from rollwise.rewards.mixed import MixedScorer
from rollwise.rewards.scorer import Scorer
from rollwise.rollout.assembly import task_maker
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task, check_golds, check_tools
from rollwise.settings import Function
from rollwise.settings.backslashes import warn_of_backslashes
from rollwise.storage.files import Journal, locked
from rollwise.tree import stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Set:
    name: str
    problems: Sequence[Problem]
    scorer: MixedScorer
    decoding: Decoding
    protocol: dict[str, Any]
    trained_on: int


@dataclass(frozen=True)
class _Model:
    """One of the models, ready to load."""

    weights: Weights
    settings: TaskSettings
    pictures: Pictures
    tasks: list[Task]


def evaluate(
    model: str | os.PathLike[str], data: Source, reward: Function | Sequence[Function] | None = None, **settings: Any
) -> dict[str, Any]:
    """What `rollwise eval --json` prints. Settings are named as its flags; a group of them is a dict."""
    named = {"model": model, "data": data} | ({} if reward is None else {"reward": reward})
    return run_evaluation(plan_evaluation(settings | named))


def run_evaluation(
    plan: Plan, on_progress: Callable[[str, int, int], None] = lambda name, total, done: None
) -> dict[str, Any]:
    config = plan.config
    warn_of_backslashes(config.values())
    with ExitStack() as stack:
        with _naming_the_run(plan):  # every check comes before any model loads
            sets = list(_sets(plan, stack))
            models = [_model(plan, name, sets, stack) for name in filter(None, [config.model, config.against])]
        kept = [[task.problems for task in model.tasks] for model in models]
        if kept[0] != kept[-1]:
            raise RollwiseError("The two models drop different overlong prompts, so their results do not pair.")
        if config.out:
            stack.enter_context(locked(Path(config.out)))
        results = [_run(config, model, sets, on_progress) for model in models]

    reports = {each.name: summary for each, (_, summary) in zip(sets, results[0], strict=True)}
    if config.against:
        for each, task, (first, _), (second, other) in zip(sets, models[0].tasks, *results, strict=True):
            comparison = paired(first, second, units(task.problems))
            reports[each.name]["against"] = {"model": config.against, "accuracy": other["accuracy"], **comparison}
    source = {"protocol_of": str(plan.source.folder)} if plan.source else {}
    if len(sets) == 1:
        return {**reports[sets[0].name], "name": sets[0].name, **source}
    return {
        "accuracy": fmean(summary["accuracy"] for summary in reports.values()),
        "problems": sum(summary["problems"] for summary in reports.values()),
        "benchmarks": reports,
        **source,
    }


@contextmanager
def _naming_the_run(plan: Plan) -> Iterator[None]:
    """An error may be about a setting that the user never typed."""
    try:
        yield
    except RollwiseError as error:
        if plan.source is None:
            raise
        advice = "A flag replaces one, and null unsets it."
        if isinstance(error, UnfitTemplateError):
            advice = "Give these columns their own --dataset.template, or null for none."
        raise RollwiseError(f"{error}\nThe settings are those of {plan.source.folder}. {advice}") from error


def _sets(plan: Plan, stack: ExitStack) -> Iterator[_Set]:
    config = plan.config
    benchmarks: Sequence[Benchmark | None] = named_benchmarks(config.data)
    for benchmark in benchmarks or [None]:
        if benchmark:
            name = benchmark.name
            config.dataset.warn_unread(name)
            problems = load_benchmark(benchmark, Path(config.benchmark_dir) if config.benchmark_dir else None)
        else:
            name = Path(config.data).name if isinstance(config.data, str) else "data"
            optional = [key.removeprefix("dataset.") for key in plan.inherited]
            problems = load_alike(config.data, config.dataset, optional)
        problems = subset(problems, config.limit, config.seed)
        usual = "environment" if config.is_stateful else default_reward(config.data)
        rewards = config.reward or [benchmark.reward if benchmark else usual]
        scorer = stack.enter_context(
            MixedScorer({"": Scorer(rewards, config.rewards, config.max_tokens, config.sandbox)})
        )
        if config.reward or not config.agent.program:  # which may give all rewards itself
            check_golds(scorer, problems)
        protocol = stated(config.values() | {"reward": rewards})
        trained_on = count_trained_on(plan.source, config.data, problems) if plan.source else 0
        yield _Set(name, problems, scorer, _decoding(config, benchmark), protocol, trained_on)


def _decoding(config: EvalConfig, benchmark: Benchmark | None) -> Decoding:
    temperature = config.temperature
    samples = config.samples or (benchmark.samples if benchmark and temperature != 0 else 1)
    if temperature is None:
        temperature = benchmark.temperature if benchmark else float(samples > 1)
    if samples > 1 and not temperature:
        log.warning("At temperature 0 all %d samples of a problem are the same.", samples)
    top_p = config.top_p or (benchmark.top_p if benchmark and temperature else 1)
    return Decoding(samples, temperature, top_p, config.max_tokens, config.seed)


def _model(plan: Plan, model: str, sets: Sequence[_Set], stack: ExitStack) -> _Model:
    config = plan.config
    weights = _weights(plan, model)
    problems = [problem for each in sets for problem in each.problems]
    model_config = load_config(weights.model, config.engine.trust_remote_code)
    settings = TaskSettings.part_of(config)
    if template := _runs_template(plan, model):
        settings = settings.model_copy(update={"chat": config.chat.model_copy(update={"template": template})})
    task_of = stack.enter_context(task_maker(weights.model, model_config, settings, problems))
    tasks = [task_of(each.problems, each.scorer, config.max_tokens) for each in sets]
    for task in tasks:
        check_tools(task)
    if (origin := plan.origins.get(model)) and not (origin.record["template"] or tasks[0].tokenizer.chat_template):
        decode = _initial_decoder(origin, tasks[0], config.engine.trust_remote_code)
        tasks = [replace(task, decode=decode) for task in tasks]
    pictures: Pictures = "frozen" if tasks[0].prompter.image_processor else "none"
    if weights.checkpoint:  # it has the weights that were trained, and no others
        pictures = plan.origins[model].record.get("pictures", "none")
    return _Model(weights, settings, pictures, tasks)


def _weights(plan: Plan, model: str) -> Weights:
    origin = plan.origins.get(model)
    if origin is None or not origin.is_checkpoint:
        return Weights(model)
    lora = LoraSettings.read({key: origin.config[f"lora.{key}"] for key in LoraSettings.model_fields})
    fingerprint = origin.record["content"]["model"]
    return Weights.of_checkpoint(Checkpoint.open(origin.folder), origin.config["model"], lora, fingerprint)


def _initial_decoder(origin: Origin, task: Task, trust_remote_code: bool) -> Decoder:
    """A run on raw text reads answers by its initial model's template, which an older run's models lack."""
    tokenizer = copy.copy(task.tokenizer)
    with suppress(RollwiseError):  # that model may be gone
        tokenizer.chat_template = load_tokenizer(origin.config["model"], trust_remote_code).chat_template
    return Decoder(tokenizer, task.chat)


def _runs_template(plan: Plan, model: str) -> str | None:
    """A run may have had its template from a tokenizer that it was given. Its base model is then asked alike.

    A model with other tokens keeps its own.
    """
    if plan.config.chat.template or plan.source is None or model in plan.origins:
        return None
    trained = next(name for name, origin in plan.origins.items() if origin is plan.source)
    trust = plan.config.engine.trust_remote_code
    ours, theirs = (load_tokenizer(name, trust).get_vocab() for name in (_weights(plan, trained).model, model))
    template: str | None = plan.source.record["template"]
    return template if ours == theirs else None


def _run(
    config: EvalConfig, model: _Model, sets: Sequence[_Set], on_progress: Callable[..., None]
) -> list[tuple[Outcomes, dict[str, Any]]]:
    results = []
    out = Path(config.out) if config.out else None
    share = config.rewards.failure_share
    with load_evaluator(model.weights, model.settings, model.pictures, share, out) as evaluator:
        for each, task in zip(sets, model.tasks, strict=True):
            journal = Journal(out / _file_name(config, evaluator.policy, each, task)) if out else None
            progress = functools.partial(on_progress, each.name, len(task.problems))
            outcomes = evaluator.evaluate(task, each.decoding, journal, on_progress=progress)
            for doubt in task.scorer.doubts():
                log.warning("%s: %s", each.name, doubt)
            extras = asdict(each.decoding) | {"protocol": each.protocol}
            if each.trained_on:
                extras["trained_on"] = each.trained_on
            if journal:
                extras["responses"] = str(journal.path)
            if statement := task.scorer.statement():
                extras["correctness"] = statement
            results.append((outcomes, report(task, outcomes) | extras))
    return results


def _file_name(config: EvalConfig, policy: Policy, each: _Set, task: Task) -> str:
    """It follows from all that decides the responses, so saved ones are never taken for another model's."""
    prompts = stream(*(task.prompter.text(problem) for problem in task.problems))
    if task.prompter.image_processor:
        prompts = stream(prompts, config.vision.model_dump_json(), *units(task.problems))
    if task.environment:
        own = {key: value for key, value in config.values().items() if key.startswith(("agent.", "search."))}
        if not config.agent.program:
            del own["agent.program"]  # responses that were saved without this setting keep their names
        prompts = stream(
            prompts, str(task.environment.fingerprint), *(str(plain_value(value)) for value in own.values())
        )
    shape = policy.model.config.to_diff_dict() | {"transformers_version": None}
    weights = weights_fingerprint(policy, torch.float32) + json.dumps(shape, sort_keys=True)
    if config.vllm.used:
        weights += "vllm"
    if policy.adapter:  # a checkpoint's, which is not merged
        weights += _adapter_fingerprint(policy)
    stops = str([*sorted(policy.stop_ids), *sorted(task.stop)])
    decoding = ", ".join(f"{name}={value!r}" for name, value in asdict(each.decoding).items())
    key = stream(FORMAT, weights, str(policy.dtype), stops, prompts, f"Protocol({decoding})")
    return re.sub(r"[^\w-]", "_", each.name) + f"-{key:016x}.jsonl"


def _adapter_fingerprint(policy: Policy) -> str:
    digest = hashlib.sha256()
    for weight in policy.trainable().values():
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()
