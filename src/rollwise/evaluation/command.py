"""`rollwise eval` and `rollwise.evaluate`: one model or two, on data or on named benchmarks."""

import functools
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pydantic
import torch

from rollwise.data.benchmarks import Benchmark, load_benchmark, named_benchmarks
from rollwise.data.gym import default_reward
from rollwise.data.load import Source, load_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import VisionSettings
from rollwise.environments.settings import ENVIRONMENTS
from rollwise.errors import RollwiseError
from rollwise.evaluation.measure import FORMAT, Protocol, measure, report, subset, units
from rollwise.evaluation.settings import EvalConfig
from rollwise.evaluation.statistics import Outcomes, paired
from rollwise.inference.sampler import Samplers
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.inference.vllm.check import text_logits
from rollwise.inference.vllm.server_pool import ServerPool, connected
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.migrations import read_run
from rollwise.models.policy import Policy
from rollwise.models.saving import save_for_servers, weights_fingerprint
from rollwise.models.settings import StopStrings
from rollwise.models.sources import load_config
from rollwise.plugins import plain_value
from rollwise.rewards.scorer import Scorer
from rollwise.rollout.assembly import task_maker
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task, check_golds
from rollwise.settings import Function
from rollwise.settings.backslashes import warn_of_backslashes
from rollwise.storage.files import Journal, locked
from rollwise.storage.records import damage_in
from rollwise.tree import stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Set:
    name: str
    problems: Sequence[Problem]
    scorer: Scorer
    protocol: Protocol


class _RunSettings(pydantic.BaseModel):
    system: str | None
    chat_args: dict[str, Any] = pydantic.Field(alias="chat.args")
    template: str | None = pydantic.Field(alias="dataset.template")


class _RunRecord(pydantic.BaseModel):
    """What evaluation expects of a whole `run.json`."""

    config: _RunSettings
    content: dict[str, str] = pydantic.Field(min_length=1)


def evaluate(
    model: str | os.PathLike[str], data: Source, reward: Function | Sequence[Function] | None = None, **settings: Any
) -> dict[str, Any]:
    """What `rollwise eval --json` prints. Settings are named as its flags; a group of them is a dict."""
    return run_evaluation(EvalConfig.read(settings, {"model": model, "data": data, "reward": reward}))


def run_evaluation(
    config: EvalConfig, on_progress: Callable[[str, int, int], None] = lambda name, total, done: None
) -> dict[str, Any]:
    config = _prompted_as_trained(config)
    warn_of_backslashes(config.values())
    with ExitStack() as stack:
        sets = list(_sets(config, stack))
        models = [config.model, *filter(None, [config.against])]
        tasks = [_tasks(config, model, sets, stack) for model in models]  # every check comes before any model loads
        if any([task.problems for task in other] != [task.problems for task in tasks[0]] for other in tasks):
            raise RollwiseError("The two models drop different overlong prompts, so their results do not pair.")
        if config.out:
            stack.enter_context(locked(Path(config.out)))
        results = [_run(config, model, sets, own, on_progress) for model, own in zip(models, tasks, strict=True)]

    reports = {each.name: summary for each, (_, summary) in zip(sets, results[0], strict=True)}
    if config.against:
        for each, task, (first, _), (second, other) in zip(sets, tasks[0], *results, strict=True):
            comparison = paired(first, second, units(task.problems))
            reports[each.name]["against"] = {"model": config.against, "accuracy": other["accuracy"], **comparison}
    if len(sets) == 1:
        return {**reports[sets[0].name], "name": sets[0].name}
    return {
        "accuracy": fmean(summary["accuracy"] for summary in reports.values()),
        "problems": sum(summary["problems"] for summary in reports.values()),
        "benchmarks": reports,
    }


def _prompted_as_trained(config: EvalConfig) -> EvalConfig:
    """A run's model gets the run's system prompt, template arguments, stop strings and picture sizes, by default."""
    folders = [Path(model) for model in (config.model, config.against) if model]
    records = [(folder.parent if folder.name == "model" else folder) / "run.json" for folder in folders]
    if (record := next(filter(os.path.isfile, records), None)) is None:
        return config
    stored = read_run(record)
    with damage_in(record):
        _RunRecord.model_validate(stored)
    trained = stored["config"]
    chat = config.chat.model_copy(update={"args": trained["chat.args"] | config.chat.args})
    system = config.system if "system" in config.model_fields_set else trained["system"]
    vision = {key: trained[f"vision.{key}"] for key in VisionSettings.model_fields if f"vision.{key}" in trained}
    vision |= config.vision.model_dump(exclude_unset=True)
    used = [key for key in ENVIRONMENTS if trained.get(key)]
    if used and not config.environments:
        log.warning("%s was trained as an agent, and is evaluated without its --%s.", record.parent, used[0])
    if trained["dataset.template"] and not (config.dataset.template or config.dataset.prompt):
        asked = trained["dataset.template"]
        log.warning("%s was trained with --dataset.template %r, and is evaluated without it.", record.parent, asked)
    sampling = config.sampling if config.sampling.model_fields_set else StopStrings(stop=trained.get("sampling.stop"))
    return config.model_copy(
        update={"system": system, "chat": chat, "vision": VisionSettings(**vision), "sampling": sampling}
    )


def _sets(config: EvalConfig, stack: ExitStack) -> Iterator[_Set]:
    benchmarks: Sequence[Benchmark | None] = named_benchmarks(config.data)
    for benchmark in benchmarks or [None]:
        if benchmark:
            name = benchmark.name
            config.dataset.warn_unread(name)
            problems = load_benchmark(benchmark, Path(config.benchmark_dir) if config.benchmark_dir else None)
        else:
            name = Path(config.data).name if isinstance(config.data, str) else "data"
            problems = load_problems(config.data, config.dataset, default_split="test")
        problems = subset(problems, config.limit, config.seed)
        usual = "environment" if config.is_stateful else default_reward(config.data)
        rewards = config.reward or [benchmark.reward if benchmark else usual]
        scorer = stack.enter_context(Scorer(rewards, config.rewards, config.max_tokens, config.sandbox))
        check_golds(scorer, problems)
        yield _Set(name, problems, scorer, _protocol(config, benchmark))


def _protocol(config: EvalConfig, benchmark: Benchmark | None) -> Protocol:
    temperature = config.temperature
    samples = config.samples or (benchmark.samples if benchmark and temperature != 0 else 1)
    if temperature is None:
        temperature = benchmark.temperature if benchmark else float(samples > 1)
    if samples > 1 and not temperature:
        log.warning("At temperature 0 all %d samples of a problem are the same.", samples)
    top_p = config.top_p or (benchmark.top_p if benchmark and temperature else 1)
    return Protocol(samples, temperature, top_p, config.max_tokens, config.seed)


def _tasks(config: EvalConfig, model: str, sets: Sequence[_Set], stack: ExitStack) -> list[Task]:
    problems = [problem for each in sets for problem in each.problems]
    model_config = load_config(model, config.engine.trust_remote_code)
    task_of = stack.enter_context(task_maker(model, model_config, TaskSettings.part_of(config), problems))
    return [task_of(each.problems, each.scorer, config.max_tokens) for each in sets]


def _run(
    config: EvalConfig, model: str, sets: Sequence[_Set], tasks: Sequence[Task], on_progress: Callable[..., None]
) -> list[tuple[Outcomes, dict[str, Any]]]:
    results = []
    with _loaded(config, model, pictures=bool(tasks[0].prompter.image_processor)) as (policy, samplers):
        for each, task in zip(sets, tasks, strict=True):
            journal = Journal(Path(config.out, _file_name(config, policy, each, task))) if config.out else None
            progress = functools.partial(on_progress, each.name, len(task.problems))
            outcomes = measure(samplers, task, each.protocol, journal, on_progress=progress)
            for doubt in task.scorer.doubts():
                log.warning("%s: %s", each.name, doubt)
            extras = asdict(each.protocol) | ({"responses": str(journal.path)} if journal else {})
            if statement := task.scorer.statement():
                extras["correctness"] = statement
            results.append((outcomes, report(task, outcomes) | extras))
    return results


@contextmanager
def _loaded(config: EvalConfig, model: str, pictures: bool) -> Iterator[tuple[Policy, Samplers]]:
    """With vLLM the model loads here too, since the servers are given its weights and are checked against it."""
    with ExitStack() as stack:
        if config.vllm.used:
            out = Path(config.out or stack.enter_context(tempfile.TemporaryDirectory()))
            settings = VllmSettings(**config.vllm.model_dump())
            connection = stack.enter_context(connected(settings, model, config.engine, 0, out))
        policy = load_policy(model, config.engine, None, config.stop_tokens, pictures="frozen" if pictures else "none")
        if config.vllm.used:
            save = functools.partial(save_for_servers, policy, template=policy.tokenizer.chat_template)
            yield policy, ServerPool(connection, policy, save, functools.partial(text_logits, policy)).sampler
        else:
            yield policy, functools.partial(sampler_for, policy)


def _file_name(config: EvalConfig, policy: Policy, each: _Set, task: Task) -> str:
    """It follows from all that decides the responses, so saved ones are never taken for another model's."""
    prompts = stream(*(task.prompter.text(problem) for problem in task.problems))
    if task.prompter.image_processor:
        prompts = stream(prompts, config.vision.model_dump_json(), *units(task.problems))
    if task.environment:
        own = {key: value for key, value in config.values().items() if key.startswith(("agent.", "search."))}
        prompts = stream(
            prompts, str(task.environment.fingerprint), *(str(plain_value(value)) for value in own.values())
        )
    shape = policy.model.config.to_diff_dict() | {"transformers_version": None}
    weights = weights_fingerprint(policy, torch.float32) + json.dumps(shape, sort_keys=True) + "vllm" * config.vllm.used
    stops = str([*sorted(policy.stop_ids), *sorted(task.stop)])
    key = stream(FORMAT, weights, str(policy.dtype), stops, prompts, str(each.protocol))
    return re.sub(r"[^\w-]", "_", each.name) + f"-{key:016x}.jsonl"
