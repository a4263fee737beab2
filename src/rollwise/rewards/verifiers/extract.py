"""Finding the answer that a response commits to.

The gold plays no part in it, so a response cannot gain by mentioning many values. Answers offered side
by side are all returned, and must then be right together. A response that was `cut` off at the length limit commits
only to an answer that it marked and finished: its last number may be any step of its working.
"""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from rollwise.data.boxes import Span
from rollwise.rewards.verifiers.abbreviations import without_abbreviations_before_numbers
from rollwise.rewards.verifiers.markup import answer_tags, boxes, to_latex

_WINDOW = 1000  # characters that one statement may take; bounds the work of the patterns below
_LEAD_IN = 48  # characters before a marker that may deny it, or make it a supposition
_MARKER = re.compile(
    r"(?=[acf\#])(?:"  # rejects most positions at their first letter
    r"\b(?:answer|correct\ option|correct\ choice)\b\**\ {0,2}"
    r"(?:(?:is|would\ be|should\ be|must\ be)\b\**:?|[:=])\**"
    r"| \bfinal\ answer\b\**(?=\ ?\n) | (?-i:^A:) | \#{4}(?=\ ?[-$\\.]{0,3}\d)(?!\ ?\d{1,2}[.)]\ \S))",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
ANY_MARKER = re.compile(
    _MARKER.pattern
    + r"""| \b(?:best|right)\ (?:option|choice)\ is\b\**:? | ^[\#*\ ]{0,8}answer\**(?=\ ?\n)
    | \b(?:antwort|antwoord|réponse|respuesta|resposta|risposta|odpowiedź|odpověď|cevap|jawaban(?:nya)?|jibu|svar
        |đáp\ án|ответ|відповідь|الإجابة|الجواب|उत्तर|উত্তর|คำตอบ)
      (?:\ (?:correcte?|correcta|correta|corretta|finale?|đúng))?\**\ ?
      (?:(?:ist|lautet|is|est|es|é|è|adalah|là|ni|är|هي|هو|คือ)\b\**\ ?:?|[:\N{FULLWIDTH COLON}])\**
    | (?:答案|答え|回答|解答|正解|정답|답변|답|正确选项)[*】]{0,2}\ ?
      (?:(?:应该是|应为|[是为為选は은])\ ?[:\N{FULLWIDTH COLON}]?|[:\N{FULLWIDTH COLON}]|(?<=】))\**
    | 故选\ ?[:\N{FULLWIDTH COLON}]?""",
    _MARKER.flags,
)
"""With other languages' markers. The prose after these cannot be read, so only a bare value counts there."""
REVISION = re.compile(r"\b(?:wait|actually|correction|mistake|wrong|incorrect|instead)\b", re.IGNORECASE)
_JOINER = re.compile(
    r"(?:\W|\\[a-z]+\b|\b(?:or|and|maybe|perhaps|possibly|probably|alternatively|else|also|it|is|could|might"
    r"|may|be|[a-z](?:_\d)?)\b)*+",
    re.IGNORECASE,
)
_MATH = re.compile(
    r"\$\$([^$]+)\$\$ | \\\((.+?)\\\) | \\\[(.+?)\\\]"
    r"| (?<!\\)\$(?!\s)((?:\\\$|[^$\n])+?)(?<![\s\\])\$(?!\d)",  # but not "$5 and $7"
    re.DOTALL | re.VERBOSE,
)
_NUMBER = re.compile(
    r"""(?:(?<![\w)}\]-])-)?(?:\\?\$)?(?<![A-Za-z\d_])
    (?: (?:\d+\ {1,2})?\d+/\d+(?![.,]?\d)
      | (?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\.)(?=\.\d))(?:\.\d+)?
        (?:[eE][-+]?\d+|\ ?(?:\\times|[x*])\ {0,2}10\^(?:-?\d+|\{-?\d+\}))? )
    (?:\ ?\\?%)?""",
    re.VERBOSE,
)
_OR = re.compile(r"(?: [a-z]+)?[ ,.(]*\bor\b", re.IGNORECASE)
_OPERATOR = re.compile(r"\)? *(?:[-+*/x^]|\\times|\\cdot|\\div) *\(?")
_STEP = re.compile(r"(?:[-+*/=]|\bx|\\times|\\cdot|\\div) *\(?$")
_SQUARED_UNIT = re.compile(r"(?<=\d )(?:[ck]?m|mm|in|ft|units?|m/s)\^\{?[23]\}?(?![\w^]| ?[-+=])")
_PROSE = re.compile(r"(?<![\\A-Za-z{])(?!(?:sqrt|sin|cos|tan|log|exp|and)\b)[A-Za-z]{3,}|\b(?:is|of|in|to|so)\b")
_NEGATION = re.compile(r"(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)? *$", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[\n。]|\.(?=\s|$)(?! +[Oo]r\b)")
_OPEN_DECIMAL = re.compile(r"\d\.")
_SUPPOSITION = re.compile(
    r"\b(?:if|unless|whether|maybe|perhaps|suppose|assum(?:e|ing)"
    r"|(?:to|let's|let me|let us|must|should|will) (?:get|find|check|verify|confirm|prove|show))\b[\w ]*\Z",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    r"""(?: (?:\bnot|n['\N{RIGHT SINGLE QUOTATION MARK}]t|\bcannot|\bnever|\bno\ longer)\ (?:\w+\ )?
            (?:think|believe|say|mean|conclude|sure|certain|convinced|clear|true|the\ case)
          | \b(?:I|we)\ (?:\w+ly\ )?doubt | \b(?:unlikely|unsure|doubtful|impossible|no\ way) )
    (?:\ (?:that|the|our|my|final|correct|right))*\ \Z""",
    re.IGNORECASE | re.VERBOSE,
)
_UNIT_WORD = re.compile(r"[*$ ]*(?:[^\W\d]{0,3}|(?<= )[^\W\d]+)")  # `19 Äpfel`, `19个`, `19です`
_ALTERNATIVE = re.compile(r"[\s$,]*+(?:or\b|\\text\{ ?or\b)[^.\n]*+\Z")
_UNKNOWN_IS = re.compile(r"\$?[A-Za-z] ?=[^=]*")
_WORKING = re.compile(r"^[A-Za-z]+,? [A-Za-z]+ |=")
_AFTERTHOUGHT = re.compile(r"(?<=\d)(?: \([\d +*/=.-]*\)?)?[^\w)\]}%|]*$")  # `19!`, `19 (12 + 7)`
_LATEX = re.compile(r"\\(?![$%,])|\^")


def final_answers(text: str, cut: bool = False) -> tuple[str, ...]:
    """The last box, or else the last stated answer, or else the last number."""
    text = to_latex(text)
    if tags := answer_tags(text):
        return _distinct([answer for tag in side_by_side(text, tags) for answer in _find(tag, bare=True)])
    return _distinct(_find(text, bare=False, cut=cut))


def closed_boxes(text: str, cut: bool) -> list[Span]:
    """Before a cut, `\\boxed 19` may have been on its way to 190, and `\\boxed{19} or` to a second answer."""
    found = [box for box in boxes(text) if not cut or box.end < len(text) or text.endswith("}")]
    return [] if cut and found and _ALTERNATIVE.match(text, found[-1].end) else found


def side_by_side(text: str, spans: Sequence[Span]) -> list[str]:
    """The last span, after those that only `or`, a comma or the like sets apart from it."""
    first = len(spans) - 1
    while first and _JOINER.fullmatch(text, spans[first - 1].end, spans[first].start):
        first -= 1
    return [span.content for span in spans[first:]]


def statements(text: str, markers: re.Pattern[str] = _MARKER, *, cut: bool = False) -> list[Span]:
    """The rest of the sentence after `The answer is`, `Answer:` or `####`: the last three, latest first."""
    found = []
    for marker in reversed(list(markers.finditer(text))[-3:]):
        rest = text[marker.end() : marker.end() + _WINDOW]
        start = len(rest) - len(rest.lstrip())
        formula = _MATH.match(rest, start)
        stop = _SENTENCE_END.search(rest, formula.end() if formula else start)
        end = stop.start() if stop else len(rest)
        is_finished = stop and not _OPEN_DECIMAL.fullmatch(rest, max(0, end - 1))
        lead_in = text[max(0, marker.start() - _LEAD_IN) : marker.start()]
        if _DENIAL.search(lead_in) or (cut and (not is_finished or _SUPPOSITION.search(lead_in))):
            continue
        written = rest[start:end].strip()
        if sentence := written.replace("**", "").strip(' *_`"') or written.removeprefix("**").removesuffix("**"):
            found.append(Span(sentence, marker.start(), marker.end() + end))
    return found


def _find(text: str, bare: bool, cut: bool = False) -> list[str]:
    if found := closed_boxes(text, cut):
        revision = REVISION.search(text, found[-1].end)
        return (revision and _stated(text[revision.end() :], cut)) or side_by_side(text, found)
    text = _SQUARED_UNIT.sub("", text)  # the 2 of `19 cm^2` is not the last number
    if stated := _stated(text, cut):
        return stated
    if cut:
        return _stated_in_any_language(text)
    text = text.strip()
    if bare and len(text) <= _WINDOW and not _PROSE.search(text):
        return _read_statement(text)
    if "\\boxed" in text[-_WINDOW:].replace("\\boxed{}", ""):
        return []  # cut off inside its box: `\boxed{19` may have been on its way to 190
    return _last_value(text) or ([text] if re.fullmatch(r"[A-Za-z]+\.?", text) else [])


def _stated(text: str, cut: bool) -> list[str]:
    text = without_abbreviations_before_numbers(text)
    for statement in statements(text, cut=cut):
        if not _opens_working(text, statement, cut) and (answers := _read_statement(statement.content)):
            return answers
    return []


def _stated_in_any_language(text: str) -> list[str]:
    """The value that is all of a cut-off response's last statement, but for its unit."""
    for statement in statements(text, ANY_MARKER, cut=True)[:1]:
        values = _values(statement.content)
        if len(values) == 1 and values[0].start == 0 and _UNIT_WORD.fullmatch(statement.content, values[0].end):
            return [values[0].content]
    return []


def _opens_working(text: str, statement: Span, cut: bool) -> bool:
    """Whether `Answer:` heads a whole solution, as in `Answer: We add 12 and 7. That makes 19.`"""
    before = text[max(0, statement.start - 6) : statement.start]
    seems_to_go_on = cut and not _UNKNOWN_IS.fullmatch(statement.content)
    return (
        text.startswith(("Answer:", "A:"), statement.start)
        and before.lower() != "final "
        and bool(_WORKING.search(statement.content))
        and (seems_to_go_on or any(map(str.isdigit, text[statement.end :])))
    )


def _read_statement(text: str) -> list[str]:
    """The value in `19 apples for 3 days`, `12 + 7 = 19`, `$x^2$, as shown` or `yes`."""
    if not _PROSE.search(_MATH.sub("", text)) and not _MATH.search(text):
        return [_AFTERTHOUGHT.sub("", text)]
    values = _values(text)
    if not values:
        word = re.match(r"(?:yes|no|true|false)\b(?! or)", text, re.IGNORECASE)
        return [word[0]] if word else [text] if len(text.split()) <= 4 else []
    gaps = [text[a.end : b.start] for a, b in pairwise(values)]
    steps = takewhile(_STEP.search, gaps)  # a calculation that opens the statement, not one that checks it
    first = max((i + 1 for i, gap in enumerate(steps) if "=" in gap), default=0)
    if _NEGATION.search(text, 0, values[first].start):
        return [text]
    last = first
    while last < len(gaps) and _joined(gaps[last]):
        last += 1
    return [value.content for value in values[first : last + 1]]


def _last_value(text: str) -> list[str]:
    digit = re.search(r"[0-9]", text[::-1])
    end = len(text) - digit.start() if digit else len(text)
    text = text[max(0, end - _WINDOW) : end + _WINDOW // 4]
    if not (values := _values(text)) or _NEGATION.search(text, 0, values[-1].start):
        return []
    gaps = [text[a.end : b.start] for a, b in pairwise(values)]
    if gaps and (_OPERATOR.fullmatch(gaps[-1]) or gaps[-1] == ":"):
        return []  # `12 + 7` is a sum still to be done, and does not say 7
    count = 0
    while count < len(gaps) and _joined(gaps[-1 - count]):
        count += 1
    if count == 1 and not _OR.match(gaps[-1]):
        count = 0  # "On day 3, 19 are left" is no list
    return [value.content for value in values[-1 - count :]]


def _values(text: str) -> list[Span]:
    """The formulas and the numbers outside them, in order. A lone variable is no value."""
    found = []
    position = 0
    for formula in _MATH.finditer(text):
        found += _loose_values(text, position, formula.start())
        content = formula[formula.lastindex or 0].strip()
        if len(content) > 1 or content.isdigit():
            found.append(Span(content, *formula.span()))
        position = formula.end()
    return found + _loose_values(text, position, len(text))


def _loose_values(text: str, start: int, end: int) -> list[Span]:
    """Numbers in prose. One inside `2\\sqrt{3}` or `x^2` stands for that whole word."""
    found: list[Span] = []
    for number in _NUMBER.finditer(text, start, end):
        left, right = number.span()
        if found and left < found[-1].end:
            continue
        while left > start and not text[left - 1].isspace() and text[left - 1] != "=":
            left -= 1
        while right < end and not text[right].isspace() and text[right] != "=":
            right += 1
        if _LATEX.search(text[left : number.start()] + text[number.end() : right]):
            found.append(Span(text[left:right].strip(".,*"), left, right))
        else:
            found.append(Span(number[0], *number.span()))
    return found


def _joined(gap: str) -> bool:
    """Whether the values on either side are offered together."""
    if alternative := _OR.match(gap):
        return bool(_JOINER.fullmatch(gap, alternative.end()))
    return gap.strip() in (",", ";", "and", ", and")


def _distinct(answers: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(tidy, answers))))


def tidy(answer: str) -> str:
    """An answer without the delimiters, emphasis and full stop around it."""
    answer = answer.replace("($)", r"(\$)")  # a unit, and no delimiter
    answer = re.sub(r"(?<!\\)\$|(?<!\\)\\[()\[\]]|^\s*\*\*|\*\*\.?\s*$", "", answer)
    return " ".join(answer.split()).removesuffix(".").strip()
