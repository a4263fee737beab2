"""The markup of a response: answer tags, boxes and Unicode signs.

Every scan here is linear in the text, since it runs in the trainer's process on whatever a policy wrote.
"""

import re
import unicodedata
from dataclasses import replace

from rollwise.data.boxes import RESPONSE_BOX, Span, read_box

TEXT_MACRO = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
_ANSWER = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL)
_POWER = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
VULGAR = re.compile("[¼-¾⅐-⅞]")
_ROOT = re.compile(r"√\s?(?:(\d+(?:\.\d+)?|[A-Za-z])|\(([^()]*)\))")
_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}", "-")
    | dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}", "/")
    | dict.fromkeys("\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}", "")
    | dict.fromkeys("\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\cdot ")
    | {"\N{MULTIPLICATION SIGN}": r"\times ", "\N{UNION}": r"\cup ", "÷": r"\div ", "±": r"\pm "}
    | {"π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "}
    | {"≈": r"\approx ", "°": r"^\circ ", "。": ". "}
)


def answer_tags(text: str) -> list[Span]:
    return [Span(tag[1].strip(), *tag.span()) for tag in _ANSWER.finditer(text) if tag[1].strip()]


def boxes(text: str) -> list[Span]:
    """The boxes that are closed and hold something. Of nested boxes, the inner ones."""
    openings = list(RESPONSE_BOX.finditer(text))
    limits = [opening.start() for opening in openings[1:]] + [len(text)]
    found = []
    for opening, limit in zip(openings, limits, strict=False):
        if box := read_box(opening, limit):
            found.append(replace(box, content=box.content.rstrip(".,")) if opening[1] else box)
    return [box for box in found if box.content]


def to_latex(text: str) -> str:
    """Spell Unicode signs, powers and fractions as LaTeX does."""
    if text.isascii():
        return text
    # Powers and fractions go first: NFKC alone would turn 2³ into 23, and 1½ into 11/2.
    text = _POWER.sub(lambda power: "^{" + unicodedata.normalize("NFKC", power[0]) + "}", text)
    text = VULGAR.sub(r" \g<0>", text)
    text = _ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    return unicodedata.normalize("NFKC", text).translate(_SIGNS)
