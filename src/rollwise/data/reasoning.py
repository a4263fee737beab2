"""The marks with which models set their reasoning apart from their answer.

Every scan here is linear in the text, since it runs in the trainer's process on whatever a policy wrote.
"""

import re

_TAG = r"(?:think|thinking|thought|reasoning|seed:think)>"
_OPENINGS = (
    rf"<{_TAG}",
    r"\[THINK\]",
    "◁think▷",
    r"<\|(?:begin_of_thought|START_THINKING)\|>",
    r"<\|channel>(?:thought)?",  # Gemma 4
    r"<\|channel\|>analysis<\|message\|>",  # gpt-oss
)
_CLOSINGS = (
    rf"</{_TAG}",
    r"\[/THINK\]",
    "◁/think▷",
    r"<\|(?:end_of_thought|END_THINKING)\|>(?:\s*+<\|begin_of_solution\|>)?",
    r"<channel\|>",
    # gpt-oss starts its final channel, or another message. A server that drops control tokens leaves the last form.
    r"(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>",
    r"<\|end\|><\|start\|>assistant",
    "assistantfinal",
)
_UNQUOTED = r"""(?<![\s(=\[,]["'`])"""  # code and prose may name a mark
_OPEN = re.compile(f"{_UNQUOTED}(?:{'|'.join(_OPENINGS)})")
_CLOSE = re.compile(f"{_UNQUOTED}(?:{'|'.join(_CLOSINGS)})")
_EMPTY_AT_END = re.compile(rf"(?:{_OPEN.pattern})\s*(?:{_CLOSE.pattern})\s*\Z")
_REPLY_HEADER = re.compile(r"(?:assistant|<\|turn>model)(?:<\|\w+\|>|\W){0,8}\Z", re.IGNORECASE)
_NEXT_TURN = re.compile(r"(?:^|<\W?|>)(?:user|assistant)\b", re.IGNORECASE | re.MULTILINE)


def split_reasoning(text: str, in_reasoning: bool = False) -> tuple[str, str]:
    """The reasoning, and what follows it. Nothing does while it is open, as it is at first if `in_reasoning`."""
    *closed, rest = _CLOSE.split(text)  # a chat template may have written the opening mark
    if len(closed) == 1 and not (rest.strip() or in_reasoning) and (opening := _OPEN.search(closed[0])):
        return closed[0][opening.end() :], closed[0][: opening.start()]  # the answer came first
    if _OPEN.search(rest) or (in_reasoning and not closed):
        closed.append(rest)
        rest = ""
    return "".join(_OPEN.sub("", block) for block in closed), rest


def leading_reasoning(text: str) -> tuple[str, str, str]:
    """Its opening mark and the same two, for a text that starts with its one block of reasoning. Else no mark."""
    opening = _OPEN.match(text.lstrip())
    return (opening[0], *split_reasoning(text)) if opening and reasoning_marks(text) == (1, 1) else ("", "", text)


def starts_with_reasoning(text: str) -> bool:
    return bool(_OPEN.match(text.lstrip()))


def has_channels(text: str) -> bool:
    """Gemma 4's and gpt-oss's, whose marks are no text that a user's function would expect."""
    return any(mark in text for mark in ("<|channel>", "<channel|>", "<|channel|>"))


def without_marks(text: str) -> str:
    return _OPEN.sub(" ", _CLOSE.sub(" ", text))


def empty_reasoning_at_end(prompt: str) -> str:
    """The empty block with which a template tells the model to answer at once, if the prompt ends in one."""
    found = _EMPTY_AT_END.search(prompt)
    return found[0] if found else ""


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt leaves the model inside its reasoning. An instruction that only names the tag does not."""
    *before, after = _OPEN.split(prompt)
    if not before or _CLOSE.search(after):
        return False
    return not after.strip() or bool(_REPLY_HEADER.search(before[-1][-100:]) and not _NEXT_TURN.search(after))


def is_reasoning_mark(token: str) -> bool:
    return bool(_OPEN.fullmatch(token) or _CLOSE.fullmatch(token))


def reasoning_marks(text: str) -> tuple[int, int]:
    """How many blocks are opened, and how many closed."""
    return len(_OPEN.findall(text)), len(_CLOSE.findall(text))
