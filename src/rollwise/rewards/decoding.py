"""From the policy's tokens to the text that rewards read."""

from collections.abc import Iterable
from typing import Any

from rollwise.data import probes
from rollwise.data.chat import ChatTemplate, find_template, own_template
from rollwise.data.reasoning import is_reasoning_mark
from rollwise.data.reply_formats import reader_for, written_turn
from rollwise.data.settings import ChatSettings

_NAMED = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_ANSWER_TAGS = ("<answer>", "</answer>")


class Decoder:
    """Leaves out the tokens that frame a sequence or a turn. Those within a turn stay, for `reader` to split it by."""

    def __init__(self, tokenizer: Any, chat: ChatSettings) -> None:
        self._tokenizer = tokenizer
        template = find_template(tokenizer, chat) or own_template(tokenizer)
        self.reader = reader_for(template)
        frame = _frame(template) if template else ""
        within = _within_turns(template) if template else ""
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {index for index, token in special.items() if token in frame and not _is_markup(token, within)}
        self._hidden |= {getattr(tokenizer, f"{name}_token_id", None) for name in _NAMED}

    def __call__(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token not in self._hidden]))


def _is_markup(token: str, within_turns: str) -> bool:
    return token in within_turns or is_reasoning_mark(token) or token in _ANSWER_TAGS


def _frame(template: ChatTemplate) -> str:
    dialogue = [probes.ASKING, probes.ANSWERING, probes.ASKING]
    return template.tried(dialogue if template.system_fault else [probes.INSTRUCTING, *dialogue])


def _within_turns(template: ChatTemplate) -> str:
    """What a model that reasons writes up to its answer, such as gpt-oss's channels."""
    turn = written_turn(template, probes.REASONED)
    return turn.partition(probes.ANSWER)[0] if probes.REASONING in turn else ""
