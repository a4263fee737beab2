"""From settings to tasks, with all of a model that they need short of its weights."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from rollwise.data.image_processor import ImageProcessor
from rollwise.data.problem import Problem
from rollwise.data.prompts import Prompter, fit_prompts
from rollwise.data.settings import VisionSettings
from rollwise.environments.base import Environment
from rollwise.environments.choice import open_environment
from rollwise.environments.stateful import Stateful
from rollwise.errors import RollwiseError
from rollwise.models.tokenizers import load_readers
from rollwise.rewards.decoding import Decoder
from rollwise.rewards.mixed import MixedScorer
from rollwise.rollout.settings import TaskSettings
from rollwise.rollout.task import Task

log = logging.getLogger(__name__)


@contextmanager
def task_maker(
    model: str, model_config: Any, config: TaskSettings, problems: Sequence[Problem]
) -> Iterator[Callable[[Sequence[Problem], MixedScorer, int], Task]]:
    """A function from some of `problems`, a scorer and a length limit to the task of those whose prompts fit."""
    context = context_length(model_config)
    tokenizer, image_processor = load_reader(
        model, model_config, problems, config.vision, config.engine.trust_remote_code
    )
    if image_processor and config.vllm.used:
        raise RollwiseError("rollwise does not send pictures to vLLM. Unset vllm.* for the built-in sampler.")
    if config.system and config.agent.program:
        raise RollwiseError("agent.program writes its own messages, so --system has no place in them. Unset it.")
    with open_environment(config, tokenizer, config.chat) as environment:
        prompter = Prompter(
            tokenizer, config.system, config.chat, environment.tools if environment else (), image_processor
        )
        decode = Decoder(tokenizer, config.chat)

        def make(own: Sequence[Problem], scorer: MixedScorer, max_tokens: int) -> Task:
            scorer.join_environment(isinstance(environment, Stateful) and environment.has_reward)
            own = [_introduced(problem, environment, prompter) for problem in own] if environment else own
            prompt_limit = _prompt_limit(context, max_tokens, config.observed_tokens)
            kept, _, longest = fit_prompts(own, prompter, prompt_limit, config.dataset)
            stop = config.sampling.stop
            limit = context if context and context > 0 else None
            return Task(kept, tokenizer, config.chat, prompter, decode, scorer, longest, environment, stop, limit)

        yield make


def load_reader(
    name: str, config: Any, problems: Sequence[Problem], settings: VisionSettings, trust_remote_code: bool = False
) -> tuple[Any, ImageProcessor | None]:
    """The tokenizer; and where any of the problems has pictures, what shows them to the model."""
    first = next((problem for problem in problems if problem.pictures), None)
    if first and type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise RollwiseError(
            f"{first.where} has a picture, and {name} reads only text. "
            "Choose a vision model, or leave the pictures out with --dataset.pictures none."
        )
    if not first and (idle := settings.model_dump(exclude_defaults=True)):
        log.warning("vision.%s will have no effect, since no problem has a picture.", next(iter(idle)))
    tokenizer, processor = load_readers(name, bool(first), trust_remote_code)
    return tokenizer, ImageProcessor(processor, settings) if first else None


def _introduced(problem: Problem, environment: Environment, prompter: Prompter) -> Problem:
    if (introduced := environment.introduce(problem)) is not problem and prompter.is_templated(problem):
        raise RollwiseError(f"{problem.where}: the prompt is already templated, and does not explain <search>.")
    return introduced


def context_length(model_config: Any) -> int | None:
    """LongRoPE changes the frequencies of a whole batch once one row is long, so runs stay below that length."""
    text_config = model_config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(text_config, "max_position_embeddings", None)


def _prompt_limit(context: int | None, max_tokens: int, observed: int) -> int | None:
    """How long a prompt may be, if the model has a limit."""
    if not context or context < 0:
        return None
    if context <= max_tokens + observed:
        more = f", and agent.turns with agent.observation_tokens add {observed}" if observed else ""
        raise RollwiseError(f"max_tokens is {max_tokens}{more}, but the model's whole context is {context} tokens.")
    return context - max_tokens - observed
