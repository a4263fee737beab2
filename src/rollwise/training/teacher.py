"""Whether a teacher can read what the policy will write, which is known before either of them loads."""

import logging
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from rollwise.config.config import Config
from rollwise.data.chat import ChatTemplate, own_template
from rollwise.errors import RollwiseError, blamed
from rollwise.models.loading import outline
from rollwise.models.sources import load_config, model_in
from rollwise.models.tokenizers import load_processor, load_tokenizer
from rollwise.rollout.assembly import context_length
from rollwise.rollout.task import Task

log = logging.getLogger(__name__)


def checked_teacher(config: Config, task: Task) -> Any:
    """The teacher's outline, or None if the run has no teacher."""
    name = config.distill.teacher
    if not (name and config.distill.enabled):
        return None
    trusted = config.engine.trust_remote_code
    has_pictures = task.prompter.image_processor is not None
    with blamed("distill.teacher"):
        shape = load_config(name, trusted)
        if config.teacher_only and not config.lora.start and _place(name) == _place(config.model):
            raise RollwiseError(f"{name} is the model itself, which has nothing to teach it. Give a stronger one.")
        tokenizer = load_tokenizer(name, trusted)
        _check_tokens(name, tokenizer, task.tokenizer)
        _check_context(name, context_length(shape), task.longest_prompt + config.max_tokens + config.observed_tokens)
        if has_pictures and _way_of_seeing(name, trusted) != _way_of_seeing(config.model, trusted):
            raise RollwiseError(
                f"the problems have pictures, and {name} does not read them as the model does. "
                "Choose a teacher of the model's family, with the same image processor."
            )
    _warn_of_another_template(name, own_template(tokenizer), task.prompter.template)
    return outline(shape, has_pictures, trusted)


def teacher_in_words(config: Config) -> str:
    distill = config.distill
    if not config.teacher_only:
        return f"The teacher {distill.teacher} adds to the reward's advantages, with a weight of {distill.weight:g}."
    return (
        f"The teacher {distill.teacher} gives all advantages, and the reward judges only held-out problems. "
        "To train on both, give --method grpo --distill.enabled."
    )


def _check_tokens(name: str, teachers: Any, own: Any) -> None:
    """The teacher may know more tokens. It need not know a padding token that was added, which nobody writes."""
    known = teachers.get_vocab()
    vocabulary = own.get_vocab()
    if own.pad_token != own.eos_token and vocabulary.get(own.pad_token, 0) >= len(known):
        del vocabulary[own.pad_token]
    if strays := sorted((index, token) for token, index in vocabulary.items() if known.get(token) != index):
        index, token = strays[0]
        raise RollwiseError(
            f"{name} has another vocabulary than the model: {len(strays):,} of {len(vocabulary):,} tokens are missing "
            f"or have other ids, first {token!r} ({index}). A teacher grades the model's own tokens, so choose one of "
            "the same family, or train on its answers with --method sft."
        )


def _check_context(name: str, context: int | None, longest: int) -> None:
    if context and 0 < context < longest:
        raise RollwiseError(
            f"{name} reads at most {context:,} tokens, and a prompt with its answer may have {longest:,}. "
            "Lower --max-tokens or --dataset.max-prompt-tokens."
        )


def _warn_of_another_template(name: str, teachers: ChatTemplate | None, used: ChatTemplate | None) -> None:
    """It goes by what follows a question, so that templates with other system prompts or tools pass."""
    if teachers and used and teachers.closing != used.closing:
        log.warning(
            "%s reads the prompts as the model does, where %r opens an answer, but its own chat template has %r. "
            "It may grade worse for that. To train in its template, give that as --chat.template.",
            name,
            used.closing,
            teachers.closing,
        )


def _way_of_seeing(name: str, trusted: bool) -> Any:
    """What decides a picture's placeholders and pixels, which the teacher gets as the policy does."""
    shape = load_config(name, trusted)
    if type(shape) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    processor = load_processor(name, trusted)
    return shape.model_type, processor.image_processor.to_dict(), getattr(processor, "image_seq_len", None)


def _place(name: str) -> Path:
    return Path(model_in(name)).resolve()
