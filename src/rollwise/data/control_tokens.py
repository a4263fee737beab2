"""Control tokens: those that frame a chat template's turns, and the same characters within a user's text."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MARK = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_FRAMING = re.compile(r"<\W.*\W>|\[.*\]")  # <|user|> and [INST], which some tokenizers spell in pieces
# Prompts name these on purpose, to tell the model what to write.
_ANSWER_TAGS = re.compile(r"(?i)[<\[]/?(?:think|thinking|reasoning|answer|search|information|tool_call)[>\]]")


class ControlTokens:
    def __init__(self, tokenizer: Any, opening: str = "", closing: str = "") -> None:
        """`opening` and `closing` are what a chat template writes before and after the user's words."""
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        framing = [mark for mark in re.findall(MARK, opening + closing) if mark in added or _FRAMING.fullmatch(mark)]
        marks = [*framing, *(token for token, special in added.items() if special and len(token.strip()) > 1)]
        self._marks = re.compile(_any_of(mark for mark in marks if not _ANSWER_TAGS.fullmatch(mark)))
        closers = set(_with_roles(closing))
        headers = set(_with_roles(opening)) - closers
        bos = tokenizer.bos_token
        if bos and not any(header.startswith(bos) for header in headers):
            headers.add(bos)
        self._closer = re.compile(_any_of(closers))
        start = rf"\s*(?:{_any_of([bos] if bos else [])})*?"
        self._header = re.compile(rf"{start}(?:(?:{_any_of(headers)})(?!\B\w)(?:\s*(?=[<\[]))?)+")
        before_roles = re.findall(rf"({MARK})\w", opening)
        self._other_role = re.compile(rf"{start}(?:{_any_of(before_roles)}) ?\w+\r?\n")

    def is_templated(self, text: str) -> bool:
        """Whether a text is already templated: it opens a turn, and does not merely begin with a token's name."""
        if self._other_role.match(text):
            return True
        if not (header := self._header.match(text)):
            return False
        rest = text[header.end() :]
        if self._closer.search(rest):
            return True
        return bool(re.match(r"[\n\w]", rest)) and not self._marks.search(rest)

    def escape(self, value: Any, kept: Callable[[str], bool] = lambda mark: False) -> Any:
        """Put a space into each control token, as for tool results, so that no text can end its turn or open one."""
        if isinstance(value, str):
            return self._marks.sub(lambda mark: mark[0] if kept(mark[0]) else f"{mark[0][0]} {mark[0][1:]}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item, kept) for key, item in value.items()}
        return [self.escape(item, kept) for item in value] if isinstance(value, list | tuple) else value


def _with_roles(frame: str) -> list[str]:
    """The marks, each with the word that is joined to it, as in `<|im_start|>user`."""
    return re.findall(rf"(?:{MARK})\w*", frame)


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))) or "(?!)"
