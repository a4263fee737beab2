"""The assistant's turns of a dialogue as text, each after the very prompt from which it would be sampled."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rollwise.data import probes
from rollwise.data.arrival import OTHER_TEMPLATE, loss, missing
from rollwise.data.chat import ChatTemplate
from rollwise.data.dialogues import Dialogue
from rollwise.data.messages import content_parts, content_text, is_picture, is_trained
from rollwise.data.multimodal import placed
from rollwise.data.pictures import Picture
from rollwise.data.problem import Message, Problem
from rollwise.data.prompts import Prompter
from rollwise.data.reasoning import empty_reasoning_at_end, starts_with_reasoning
from rollwise.data.toolcalls import as_results
from rollwise.errors import RollwiseError


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str
    text: str
    """The prompt and the turn, with whatever ends it."""
    pictures: tuple[Picture, ...]
    """Those in the prompt."""


def templated_turns(dialogue: Dialogue, prompter: Prompter) -> Iterator[Turn]:
    """Each turn is rendered anew, since a template may write earlier turns differently, as without their reasoning."""
    problem = dialogue.problem
    messages = list(problem.conversation.messages)
    if problem.pictures and not any(map(_picture_count, dialogue.completion)):
        messages = placed(messages, len(problem.pictures))
    for message in dialogue.completion:
        if is_trained(message):
            if messages[-1]["role"] == "assistant":
                raise RollwiseError("the assistant has two messages in a row. Join them.")
            before = replace(
                problem.with_messages(messages), pictures=problem.pictures[: sum(map(_picture_count, messages))]
            )
            yield _turn(before, message, prompter)
        messages = [*messages, message]


def running_turns(dialogue: Dialogue, prompter: Prompter, stop_token: str) -> Iterator[Turn]:
    """The completion's texts follow the prompt as they are, and the last of the assistant's gets the stop token."""
    messages = list(dialogue.completion)
    for message in messages:
        if message["role"] not in ("assistant", "tool") or message.keys() & {"tool_calls", "reasoning_content"}:
            raise RollwiseError(
                "this completion continues its prompt as running text, which has no place for a user's message, "
                "for tool_calls or for separate reasoning. Give the prompt as messages, with a --chat.template."
            )
    while messages[-1]["role"] != "assistant":
        messages.pop()
    text = prompter.rendered(dialogue.problem)
    for message in messages:
        prompt = text
        text += content_text(message)
        if message is messages[-1] and not text.endswith(stop_token):
            text += stop_token
        if is_trained(message):
            yield Turn(prompt, text, dialogue.problem.pictures)


def _picture_count(message: Message) -> int:
    return sum(map(is_picture, content_parts(message)))


def _turn(before: Problem, message: Message, prompter: Prompter) -> Turn:
    assert prompter.template is not None
    template = prompter.template
    earlier = list(before.conversation.messages)
    prompt = prompter.rendered(before)
    text = prompter.rendered(replace(before, prompt=[*earlier, message]), closed=True)
    if (shared := _shared_length(prompt, text, template)) is None:
        prompt, text, shared = _after_stand_ins(prompt, before, message, prompter)
    if empty := empty_reasoning_at_end(prompt):  # Gemma 4's template writes it for the sampler only
        start = len(prompt) - len(empty)
        if shared >= start and not starts_with_reasoning(text[start:]):
            text = prompt + text[start:]
    # A prompt may end inside what the turn's own text begins with, so look from before the template's closing.
    written = text[max(len(prompt) - len(template.closing), 0) :]
    if lost := missing(message, written, with_reasoning=True):
        raise loss(lost[0], message, len(earlier))
    end = template.call_end if "tool_calls" in message else template.answer_end
    return Turn(prompt, _ended(text, shared, end, template), before.pictures)


def _shared_length(prompt: str, text: str, template: ChatTemplate) -> int | None:
    """None if the two part before the template's opening of the assistant's turn."""
    shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (these are texts, not paths)
    return shared if len(prompt) - shared <= len(template.closing) else None


def _after_stand_ins(prompt: str, before: Problem, message: Message, prompter: Prompter) -> tuple[str, str, int]:
    """For a template that rewrites earlier messages once the assistant has answered, as gpt-oss's does.

    The turn is rendered after messages that have nothing to rewrite, and put behind the real prompt.
    """
    assert prompter.template is not None
    stand_ins = [probes.ASKING]
    if before.conversation.messages[-1]["role"] == "tool":
        stand_ins += [probes.CALLING, *as_results([probes.CALL.name], [probes.RESULT])]
    bare = Problem(stand_ins, template_args=before.template_args)
    opening = prompter.rendered(bare)
    whole = prompter.rendered(replace(bare, prompt=[*stand_ins, message]), closed=True)
    if not whole.startswith(opening):
        raise RollwiseError(
            f"the chat template rewrites earlier messages once the assistant has answered. {OTHER_TEMPLATE}"
        )
    return prompt, prompt + whole.removeprefix(opening), len(prompt)


def _ended(text: str, start: int, end: str, template: ChatTemplate) -> str:
    """Up to the token at which the model stops. That is the EOS if the template has none for this model."""
    _, _, header = template.closing.partition(end) if end else ("", "", "")
    if header.strip() and text.endswith(end + header):  # some templates always open the next turn
        text = text.removesuffix(header)
    if end not in template.trained_ends:
        end = template.tokenizer.eos_token or ""
    return text if end in text[start:] else text + end
