"""From a problem to the token ids that the model sees."""

import contextlib
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rollwise.data.chat import find_template
from rollwise.data.control_tokens import ControlTokens
from rollwise.data.image_processor import ImageProcessor, Images
from rollwise.data.messages import content_text
from rollwise.data.multimodal import placed
from rollwise.data.pictures import Picture
from rollwise.data.problem import Conversation, Message, Problem
from rollwise.data.reasoning import is_reasoning_mark
from rollwise.data.settings import ANY_UNKNOWN, ChatSettings, DataSettings
from rollwise.data.toolcalls import CALL_MARKS
from rollwise.errors import RollwiseError, blamed

log = logging.getLogger(__name__)

Content = TypeVar("Content")

_BATCH = 1024
_AWAITS_REPLY = re.compile(r"(?:(?:assistant|model)(?:<\|\w+\|>|\W|<think>){0,8}|\[/INST\]\s*)\Z", re.IGNORECASE)
_ANY_TEMPLATE = re.compile(r"\s*(<\|\w+\|>|<s>|<bos>|<start_of_turn>|\[INST\])")


class Prompter:
    def __init__(
        self,
        tokenizer: Any,
        system: str | None,
        settings: ChatSettings,
        tools: Sequence[Any] = (),
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._system = system or None
        self.image_processor = image_processor
        self.template = find_template(tokenizer, settings, tools)
        self._control_tokens = self.template.control_tokens if self.template else ControlTokens(tokenizer)
        self._tools = tools
        self._warned: set[str] = set()
        # Having a BOS token does not mean wanting one: what counts is whether the tokenizer adds it.
        self._bos: str = tokenizer.bos_token or ""
        self._wants_bos = bool(self._bos) and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        if self._system:
            self._check_system_is_kept()

    def text(self, problem: Problem) -> str:
        """The prompt as the model sees it, special tokens included."""
        text = self._rendered_or_blamed(problem)
        return self._bos + text if self._added_bos(text) else text

    def encode(self, problem: Problem) -> list[int]:
        return self.present(problem)[0]

    def present(self, problem: Problem) -> tuple[list[int], Images | None]:
        """The prompt's tokens, and the pictures that some of them stand for."""
        text = self._rendered_or_blamed(problem)
        with blamed(_place(problem)):
            return self.present_text(text, problem.pictures)

    def present_text(self, text: str, pictures: Sequence[Picture] = ()) -> tuple[list[int], Images | None]:
        bos = self._added_bos(text)
        if not (pictures and self.image_processor):
            return [*bos, *self._tokenize([text])[0]], None
        tokens, images = self.image_processor.encode(text, pictures)
        return [*bos, *tokens], images

    def lengths(self, problems: Sequence[Problem]) -> Iterator[int]:
        """`len(encode(problem))` for each, tokenised in batches."""
        for start in range(0, len(problems), _BATCH):
            batch = problems[start : start + _BATCH]
            texts = [self._rendered_or_blamed(problem) for problem in batch]
            for problem, text, ids in zip(batch, texts, self._tokenize(texts), strict=True):
                with blamed(_place(problem)):
                    pictured = self.picture_tokens(text, problem.pictures)
                yield len(self._added_bos(text)) + len(ids) + pictured

    def picture_tokens(self, text: str, pictures: Sequence[Picture]) -> int:
        """How many tokens the pictures add to those of the text."""
        return self.image_processor.extra_tokens(text, pictures) if self.image_processor else 0

    def showable(self, problem: Problem) -> Problem:
        """Without what other columns add to its prompt, as far as the template has no place for that."""
        if not (problem.preamble or problem.tools or problem.template_args):
            return problem
        without_tools = replace(problem, tools=(), template_args={})
        for each in (problem, without_tools):
            with contextlib.suppress(RollwiseError):
                self.rendered(each)
                return each
        return replace(without_tools, preamble=())

    def is_templated(self, problem: Problem) -> bool:
        return isinstance(problem.prompt, str) and self._opens_turn(problem.prompt)

    def _opens_turn(self, text: str) -> bool:
        return self._control_tokens.is_templated(text) if self.template else bool(_ANY_TEMPLATE.match(text))

    def _added_bos(self, text: str) -> list[int]:
        """As an id: SentencePiece reads the first word differently when it follows a written `<s>`."""
        return [self.tokenizer.bos_token_id] if self._wants_bos and not text.startswith(self._bos) else []

    def _rendered_or_blamed(self, problem: Problem) -> str:
        with blamed(_place(problem)):
            return self.rendered(problem)

    def rendered(self, problem: Problem, *, closed: bool = False) -> str:
        """If `closed`, a last message of the assistant's is a finished turn."""
        text = self._render(problem, closed)
        while self._bos and text.startswith(self._bos * 2):
            text = text.removeprefix(self._bos)
        return text

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is not None and not backend.truncation and not backend.padding:
            # Skips the character offsets, which take a third of the time.
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(batch["input_ids"])

    def _render(self, problem: Problem, closed: bool) -> str:
        prompt = problem.prompt
        if isinstance(prompt, str) and self.is_templated(problem):
            self._check_nothing_is_added(problem, prompt)
            return self._without_template(problem, prompt)
        messages = list(problem.conversation.messages)
        if (text := self._templated_text(problem)) is not None:
            if self.template:
                raise RollwiseError(
                    f"the prompt is already in a chat template ({text!r:.40}), and would be put into the model's "
                    "a second time. Give --chat.template none to pass it as it stands, or take the template off."
                )
            self._check_nothing_is_added(problem, text)
            return text
        if self.template is None and isinstance(prompt, str):
            messages[-1] = {"role": "user", "content": self._without_template(problem, prompt)}
        else:
            messages = [self._escaped(problem, message) for message in messages]
        if self._system:
            if messages[0]["role"] == "system" and messages.pop(0)["content"] != self._system:
                self.warn(problem, "--system replaces the row's own system prompt")
            system = self._escaped(problem, self._system) if self.template else self._system
            messages.insert(0, {"role": "system", "content": system})
        if self.template is None:
            _check_needs_no_template(problem)
            return _plain(messages)
        if messages[0]["role"] == "system":
            self._check_system_is_kept()
        if problem.pictures:
            messages = placed(messages, len(problem.pictures))
        tools = self._escaped(problem, list(problem.tools))
        return self.template.render(Conversation(messages, tools, problem.template_args), closed=closed)

    def _templated_text(self, problem: Problem) -> str | None:
        """The prompt's last message, if that is a whole prompt in some model's template, as verl's data may be."""
        *earlier, last = problem.conversation.messages
        text = content_text(last)
        if not (self._opens_turn(text) or _ANY_TEMPLATE.match(text)) or not _AWAITS_REPLY.search(text[-200:]):
            return None
        if earlier and not self.template:
            raise RollwiseError("the last message is already templated, so those before it have no place in it.")
        return text

    def _check_nothing_is_added(self, problem: Problem, text: str) -> None:
        if self._tools:
            raise RollwiseError("the prompt is already templated, so agent.tools cannot be shown in it.")
        if self._system:
            raise RollwiseError("the prompt is already templated, so --system has no place in it.")
        if any(content_text(message).strip() not in text for message in problem.preamble):
            raise RollwiseError("the prompt is already templated, and lacks the row's system prompt or history.")
        if any(tool["function"]["name"] not in text for tool in problem.tools):
            raise RollwiseError("the prompt is already templated, and lacks the row's tools. Give it as messages.")

    def _without_template(self, problem: Problem, text: str) -> str:
        """The text keeps its control tokens. But if dataset.template has its own, those from columns are escaped."""
        pieces = list(problem.pieces)
        if "".join(pieces) != text or not any(self._control_tokens.escape(piece) != piece for piece in pieces[::2]):
            return text
        pieces[1::2] = [cell if self._opens_turn(cell) else self._escaped(problem, cell) for cell in pieces[1::2]]
        return "".join(pieces)

    def _escaped(self, problem: Problem, content: Content) -> Content:
        """The assistant's own text keeps the marks of its reasoning and its calls."""
        is_own = isinstance(content, dict) and content["role"] == "assistant"
        escaped: Content = self._control_tokens.escape(content, lambda mark: is_own and _is_own_mark(mark))
        if escaped != content:
            self.warn(problem, "a control token within the text gets a space, so that it stays text")
        return escaped

    def _check_system_is_kept(self) -> None:
        if self.template and self.template.system_fault:
            raise RollwiseError(
                f"The model's chat template {self.template.system_fault} system prompts. Put the text into "
                "the user's message (--dataset.template can), or give another template in --chat.template. "
                "--dataset.ignore leaves out a column of them."
            )

    def warn(self, problem: Problem, message: str) -> None:
        """Only of the first problem to which it applies."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s (and any like it): %s.", _place(problem), message)


def _place(problem: Problem) -> str:
    return problem.where or "A prompt"


def as_shown(problems: Sequence[Problem], prompter: Prompter, settings: DataSettings) -> list[Problem]:
    """Under `dataset.ignore *` they lose what the template has no place for. Otherwise that is refused later."""
    return list(map(prompter.showable, problems) if ANY_UNKNOWN in settings.ignore else problems)


def fit_prompts(
    problems: Sequence[Problem], prompter: Prompter, limit: int | None, settings: DataSettings
) -> tuple[list[Problem], int, int]:
    """The problems whose prompts fit, the number dropped, and the longest kept prompt in tokens."""
    problems = as_shown(problems, prompter, settings)
    lengths = list(prompter.lengths(problems))
    kept = fit_lengths(problems, lengths, limit, settings, "prompts", "Lower --max-tokens to leave more of the context")
    longest = max((lengths[index] for index in kept), default=0)
    return [problems[index] for index in kept], len(problems) - len(kept), longest


def fit_lengths(
    problems: Sequence[Problem], lengths: Sequence[int], limit: int | None, settings: DataSettings, what: str, fix: str
) -> list[int]:
    """The indices of the problems that fit. `limit` is the room in the model's context, and `fix` what makes more."""
    allowed = min(value for value in (limit, settings.max_prompt_tokens, math.inf) if value is not None)
    kept = [index for index, length in enumerate(lengths) if length <= allowed]
    over = [index for index, length in enumerate(lengths) if length > allowed]
    if not over:
        return kept
    finding = (
        f"{len(over):,} of {len(problems):,} {what} are longer than {allowed:,} tokens (first: "
        f"{problems[over[0]].where or f'problem {over[0] + 1}'}, with {lengths[over[0]]:,}; "
        f"longest: {max(lengths):,})."
    )
    fix = fix if allowed == limit else "Raise --dataset.max-prompt-tokens"
    if not kept:
        raise RollwiseError(f"{finding} {fix}.")
    if settings.overlong == "error":
        raise RollwiseError(f"{finding} {fix}, or leave them out with --dataset.overlong drop.")
    log.warning("%s They are left out.", finding)
    return kept


def _is_own_mark(mark: str) -> bool:
    return mark in CALL_MARKS or is_reasoning_mark(mark)


def _check_needs_no_template(problem: Problem) -> None:
    needs = {
        "pictures": problem.pictures,
        "the row's tools": problem.tools,
        "chat_template_kwargs": problem.template_args,
        "tool calls": any("tool_calls" in message for message in problem.conversation.messages),
    }
    for what, given in needs.items():
        if given:
            raise RollwiseError(f"{what} need a chat template to place them. Give one in --chat.template.")


def _plain(messages: list[Message]) -> str:
    """Messages for a model without a template. Only a dialogue needs its speakers named."""
    if all(message["role"] in ("system", "user") for message in messages):
        return "\n\n".join(map(content_text, messages))
    turns = [f"{message['role'].capitalize()}: {content_text(message)}" for message in messages]
    return "\n\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])
