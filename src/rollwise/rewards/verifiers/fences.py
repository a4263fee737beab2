"""Code that a text marks as such: in Markdown's fences, or between tags such as `<sql>` and `[PYTHON]`."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

_FENCE = re.compile(
    r"""(?P<fence>```|^~~~)[`~]{0,3}+[ \t]*+(?P<language>[\w+\#-]*+)
    (?:[ :](?:\w++=[^`\n]*+|\{[^`\n]*+|[\w/-]++\.\w++))?[ \t]*+\r?\n  # a title, options or a file's name
    (?P<code>.*?)(?:(?P<end>^[ \t]*+(?P=fence)[`~]*+|```[ \t]*+\r?$)|\Z)""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_TAG = re.compile(r"<(/?)([A-Za-z_-]++)(?: [^<>\n]{0,80})?>|\[(/?)([A-Z_]++)\]")
_NAMES_ANSWER = re.compile("answer|solution|final")
_NAMES_CODE = re.compile("code|program|script|python|sql|query")


@dataclass(frozen=True, slots=True)
class Block:
    code: str
    start: int
    is_named: bool
    """Whether its fence names the language, or its tag says that it is code."""
    is_answer: bool = False
    """Whether it is within the last tag that names the answer."""

    @property
    def rank(self) -> tuple[bool, int]:
        """Of several blocks, the highest is the final one."""
        return self.is_answer, self.start


def fenced(text: str, *languages: str) -> list[str]:
    """The code of the fences in one of these languages, and of those that name none."""
    return [textwrap.dedent(block.code) for block in _fences(text, languages, cut=False)]


def code_blocks(text: str, *languages: str, cut: bool) -> list[Block]:
    """Fences and tags in their order, but with those of the last tag that names the answer at the end.

    The last fence may be left open, unless the text was `cut` off.
    """
    blocks = list(_fences(text, languages, cut))
    outside_fences = _FENCE.sub(lambda fence: " " * len(fence[0]) if fence["end"] else fence[0], text)
    answer = range(0)
    for name, span in _tagged(outside_fences):
        content = text[span.start : span.stop]
        if content.strip() and "```" not in content:
            blocks.append(Block(content, span.start, is_named=bool(_NAMES_CODE.search(name))))
        if _NAMES_ANSWER.search(name):
            answer = span
    blocks = [replace(block, is_answer=block.start in answer) for block in blocks]
    return sorted(blocks, key=lambda block: block.rank)


def _fences(text: str, languages: tuple[str, ...], cut: bool) -> Iterator[Block]:
    for fence in _FENCE.finditer(text):
        language = fence["language"].lower().rstrip("3")
        if language in ("", *languages) and fence["code"].strip() and (fence["end"] or not cut):
            yield Block(fence["code"], fence.start(), is_named=bool(language))


def _tagged(text: str) -> Iterator[tuple[str, range]]:
    """The name and the inside of each innermost pair of tags that names an answer or code."""
    opened = ""
    start = 0
    for tag in _TAG.finditer(text):
        name = (tag[2] or tag[4]).lower()
        if not (_NAMES_ANSWER.search(name) or _NAMES_CODE.search(name)):
            continue
        if not (tag[1] or tag[3]):
            opened = name
            start = tag.end()
        elif name == opened:
            yield name, range(start, tag.start())
            opened = ""
