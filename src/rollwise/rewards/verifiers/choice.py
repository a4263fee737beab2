"""The `choice` reward: finding the one option that a response picks."""

import re
import string
import unicodedata
from collections.abc import Mapping
from itertools import takewhile

from rollwise.data.boxes import Span
from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.rewards.base import golds
from rollwise.rewards.verifiers.extract import ANY_MARKER, REVISION, closed_boxes, side_by_side, statements
from rollwise.rewards.verifiers.markup import TEXT_MACRO, answer_tags

# Chinese, Japanese and Korean put no space after a label.
_WORD_GOES_ON = r"(?![^\W\u3040-\ud7af]|')"
_LABEL = re.compile(
    rf"""(?i:(?:(?:the|die|la)\ )?(?:option|choice|opci[oó]n|opção|opzione|вариант)\ |选项\ ?)?
    (?!I\ [a-z] | A\ (?!or\ |and\ |is\ |because\ )[a-z] | [a-z]\.[a-z])
    (?P<label>[(\[【]?(?:[A-Z]|\d{{1,2}}(?![.,]\d)){_WORD_GOES_ON}[)\]】]? | \(?[a-z](?:\)|(?=\.|$)))""",
    re.VERBOSE,
)
_FORMULA = re.compile(r" ?[=+^_<>≈≠≤≥∝·\N{MULTIPLICATION SIGN}\\]|[(\[]|-\w|/\d| [-/] ?(?:\d|[A-Za-z]\b)")
_ANOTHER = re.compile(
    r"(?:(?:\b(?:or|and|maybe|perhaps|oder|und|ou|et|o|y|или|и) |(?:或者?|和|还是|または|또는) ?)(?i:option )?"
    r"|^ ?[,/&;、]? ?)"
    rf"(?:[(\[][A-Z\d][)\]]|(?![AI] [a-z])[A-Z]{_WORD_GOES_ON}|\d$)"
)
_RUN_OF_LABELS = re.compile(r"[A-Z]{2,10}")
_REJECTED = re.compile(r"\b(?:is|are) (?:wrong|incorrect|not (?:the )?(?:correct|right|answer))\b", re.IGNORECASE)
_ENDORSED = re.compile(r",? (?:is (?:the )?(?:correct|right|best|answer)|because|since)\b", re.IGNORECASE)
_WORKING = re.compile(
    r"(?:(?:first|next|now|then),|(?:(?:first|next|now|then|to) )?"
    r"(?:let|we|find|compute|calculate|determine|solve|start|begin|consider|using|given|step)\b)",
    re.IGNORECASE,
)
_DANGLING = re.compile(r"(?:\b(?:is|are|the|an?|and|or|we|which|that|of|to|so|then|by|with)|[,:=+])$")
_SENTENCE = re.compile(r"(.*?)[.!?。](?:\s|$)")
_OPTION_ON_A_LINE = re.compile(r"^[ *-]{0,4}\(?([A-Za-z]|\d\d?)[.:)]\** *(.*)", re.MULTILINE)
_OPTION_IN_A_LINE = re.compile(r"(?<!\S)\(?([A-Z])[.:)]()")
_INITIAL = re.compile(r"[A-Z]\. \w+")
_SPECIES = re.compile(r"\. (?!(?:the|an?|it|this|because|since|all|none|both)\b)[a-z]")  # after the E of "E. coli"
_VARIABLE = re.compile(r"[a-zK-Z]")
_DELIMITERS = ".:) -"
_LONGEST = 1000  # characters of a line that are read
_SHORT_OPTION = 4  # words


def choice(problem: Problem, text: str, cut: bool) -> float:
    chosen = chosen_option(problem, text, cut)
    return float(chosen is not None and chosen in map(option, golds(problem)))


def chosen_option(problem: Problem, text: str, cut: bool) -> str | None:
    text = unicodedata.normalize("NFKC", text)
    options = _listed_options(problem)
    for wording in options.values():
        if name := _INITIAL.match(wording):  # where an option is "E. coli", those words do not pick E
            text = text.replace(name[0], name[0].replace(". ", ""))
    if tags := answer_tags(text):
        answers = [answer for tag in side_by_side(text, tags) for answer in _marked(tag, options, cut=False) or [tag]]
    elif not (answers := _marked(text, options, cut)):
        return None if cut else _unmarked(text, problem, options)
    labels = set(map(option, answers))
    label = labels.pop() if len(labels) == 1 else None
    return label if label and _is_among(label, options) else None


def _listed_options(problem: Problem) -> dict[str, str]:
    """The text under each label that the prompt lists. Empty where no list that holds the gold is found."""
    prompt = prompt_text(problem.prompt)
    for pattern in (_OPTION_ON_A_LINE, _OPTION_IN_A_LINE):
        found = {label.upper(): wording for label, wording in pattern.findall(prompt)}
        for alphabet in (string.ascii_uppercase, map(str, range(1, 100))):
            labels = list(takewhile(found.__contains__, alphabet))
            if len(labels) > 1 and all(option(gold) in labels for gold in golds(problem)):
                return {label: found[label] for label in labels}
    return {}


def _is_among(label: str, options: Mapping[str, str]) -> bool:
    """Whether a label, or each of a run such as `BC`, is an option's. Any may be where the options are unknown."""
    return not options or label.upper() in options or (label.isalpha() and set(label) <= options.keys())


def option(text: str) -> str | None:
    """The label in `B`, `(b)`, `\\text{B}` or `B. Mars`. None for `B or C`, and for `B = 2`."""
    label, rest = _split(text)
    if not label or _ANOTHER.search(rest) or _REJECTED.match(rest.strip()):
        return None
    return label.upper()


def _plain(text: str) -> str:
    text = TEXT_MACRO.sub(r"\1", unicodedata.normalize("NFKC", text[:_LONGEST]))
    return re.sub(r"[*$`]|\\[()\[\]]", "", re.sub(r"\\[ ,;]|\\q?quad\b", " ", text)).strip()


def _split(text: str) -> tuple[str, str]:
    """The label that opens a text, if one does, and the rest with the label's closing bracket."""
    text = _plain(text)
    if not (match := _LABEL.match(text)):
        return "", text
    label = match["label"].strip("()[]【】")
    rest = text[match.end() :]
    if not match["label"].endswith(label):
        return label, f"){rest}"
    return ("", text) if _FORMULA.match(rest) else (label, rest)


def _marked(text: str, options: Mapping[str, str], cut: bool) -> list[str]:
    """The last box or the last statement, of those that offer a label. A boxed formula offers none."""
    last = statements(text, ANY_MARKER, cut=cut)[:1]
    # A number may be an option's label, but is more often its value.
    for is_label in (str.isalpha, str.isdigit):
        boxed = [box for box in closed_boxes(text, cut) if is_label(_offered(box.content, options))]
        stated = [each for each in last if is_label(_offered(each.content, options))]
        if stated and (not boxed or _overrules(text, stated[0], boxed[-1], options)):
            return [stated[0].content]
        if boxed:
            return side_by_side(text, boxed)
    return []


def _offered(text: str, options: Mapping[str, str]) -> str:
    """The label that a box or statement offers, or "". `BC` offers two, and is not passed over as a formula is."""
    label, rest = _split(text)
    if label.islower() and _WORKING.match(rest.lstrip(_DELIMITERS)):
        return ""
    offered = rest if not label and _RUN_OF_LABELS.fullmatch(rest) else label
    return offered if _is_among(offered, options) else ""


def _overrules(text: str, statement: Span, box: Span, options: Mapping[str, str]) -> bool:
    """Whether a statement counts in place of a box.

    `Answer: C` after a box does, and the aside `the answer is C if we ignore friction` does not. Before a box, it
    counts only where the box holds what looks like a variable: `Answer: B. Check: \\boxed{v}`.
    """
    label, rest = _split(statement.content)
    if statement.start < box.end:
        is_variable = bool(_VARIABLE.fullmatch(box.content)) and box.content not in options
        is_usual_label = label.isupper() and not _VARIABLE.fullmatch(label)
        return is_variable and is_usual_label and not REVISION.search(text, statement.end, box.start)
    if not rest.startswith(" ") or _ENDORSED.match(rest):
        return True
    return bool(_ANOTHER.search(rest) or REVISION.search(text, box.end, statement.start))


def _unmarked(text: str, problem: Problem, options: Mapping[str, str]) -> str | None:
    """A first or last line that picks an option, in a response that names no other."""
    lines = text.strip().splitlines()
    listed = {label for line in lines if (label := option(line)) and _is_among(label, options)}
    if len(set(filter(str.isalpha, listed)) or listed) != 1:
        return None
    if option(lines[0]) in listed and _picks(lines[0], problem, heads=len(lines) > 1):
        return option(lines[0])
    if option(lines[-1]) in listed and _picks(lines[-1], problem, heads=False):
        return option(lines[-1])
    return None


def _picks(line: str, problem: Problem, *, heads: bool) -> bool:
    """Whether a line gives an option, and is not a part of a solution: `(a) First find the mass`."""
    label, rest = _split(line)
    if not label:
        return False
    if not (said := rest.lstrip(_DELIMITERS).strip()):
        return label.isupper() or not heads
    sentence = _SENTENCE.match(said)
    said = sentence[1] if sentence else said
    if _REJECTED.search(said):
        return False
    if _quotes_option(label, said, problem) or _ENDORSED.match(rest.removeprefix(")")):
        return True
    if not rest.startswith((".", ":", ")", "。", " - ", " (")) or _WORKING.match(said):
        return False
    if _SPECIES.match(rest) and len(said.split()) > (2 if sentence else _SHORT_OPTION):
        return False
    if not sentence and _DANGLING.search(said):
        return False
    return label.isupper() or (len(said.split()) <= _SHORT_OPTION and not heads)


def _quotes_option(label: str, said: str, problem: Problem) -> bool:
    """Whether it opens with the text that the prompt lists under that label."""
    listed = re.search(rf"(?im)^\(?{label}[.:)] +(.+)$", prompt_text(problem.prompt))
    return bool(listed and said.lower().startswith(_plain(listed[1]).lower().rstrip(".")))
