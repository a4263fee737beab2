"""Which reader a model's replies need, found by reading back what its chat template writes."""

import os
import re
from collections.abc import Iterator

from rollwise.data import probes
from rollwise.data.chat import ChatTemplate
from rollwise.data.problem import Message
from rollwise.data.reasoning import opens_reasoning, split_reasoning
from rollwise.data.replies import ANY_FAMILY, ReplyReader
from rollwise.data.toolcalls import SPELLINGS, json_between
from rollwise.errors import RollwiseError

_OWN_TEMPLATE = "Give the tokenizer a `response_template`, or another template in --chat.template."


def reader_for(template: ChatTemplate | None, *, with_calls: bool = False) -> ReplyReader:
    """It raises where reasoning would be taken for the answer, or if `with_calls`, where a call would be missed."""
    if template is None:
        return ANY_FAMILY
    readers = [reader for reader in _candidates(template) if _reads_answer(reader, template)]
    if not readers:
        raise RollwiseError(f"The chat template marks reasoning in a form that rollwise cannot read. {_OWN_TEMPLATE}")
    able = [reader for reader in readers if _reads_call(reader, template)]
    if with_calls and not able:
        raise RollwiseError(f"The chat template spells calls in a form that rollwise cannot read. {_OWN_TEMPLATE}")
    return (able or readers)[0]


def written_turn(template: ChatTemplate, message: Message) -> str:
    """What a model would write for this message, without the token that ends its turn."""
    prompt = template.tried([probes.ASKING], [probes.TOOL]).partition(probes.QUESTION)[2]
    text = template.tried([probes.ASKING, message], [probes.TOOL], closed=True).partition(probes.QUESTION)[2]
    shared = os.path.commonprefix([prompt, text])  # noqa: RUF071 (these are texts, not paths)
    if shared != prompt:
        shared = re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)  # they may part within a mark
    end = template.call_end if "tool_calls" in message else template.answer_end
    text = text.removeprefix(shared)
    return text.rpartition(end)[0] if end and end in text else text


def _candidates(template: ChatTemplate) -> Iterator[ReplyReader]:
    yield ANY_FAMILY
    if own := getattr(template.tokenizer, "response_template", None):
        yield ReplyReader(response_template=own, prompt=template.closing)
    opening, found_reasoning, rest = written_turn(template, probes.REASONED).partition(probes.REASONING)
    if found_reasoning and opening.strip() and (closing := rest.partition(probes.ANSWER)[0].strip()):
        fields = {"reasoning_content": {"open": opening.strip(), "close": closing}, "content": {}}
        yield ReplyReader(response_template={"start_anchor": "\0", "fields": fields})
    call = split_reasoning(written_turn(template, probes.CALLING))[1]
    if found := re.search(r"(?s)(\[\s*)?\{.*\}(?(1)\s*\])", call):  # JSON, between marks of this template's own
        opening = call[: found.start()].strip()
        closing = call[found.end() :].strip()
        if opening:
            yield ReplyReader((*SPELLINGS, json_between(opening, closing)))


def _reads_answer(reader: ReplyReader, template: ChatTemplate) -> bool:
    turn = written_turn(template, probes.REASONED)
    if probes.REASONING not in turn:
        return True
    answer = reader.read(turn, opens_reasoning(template.closing)).answer
    return probes.ANSWER in answer and probes.REASONING not in answer


def _reads_call(reader: ReplyReader, template: ChatTemplate) -> bool:
    return list(reader.read(written_turn(template, probes.CALLING)).calls) == [probes.CALL]
