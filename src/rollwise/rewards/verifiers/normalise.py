"""The forms in which short answers are compared."""

import functools
import re
import string
import unicodedata

from rollwise.rewards.verifiers.markup import VULGAR

_ARTICLES = ("a", "an", "the")
# The end and the start of a formula's term. A sign between the two is an operator; between words it is punctuation.
_LETTER = r"[^\W\d_]"
_TERM_END = rf"(?:(?<=[\d)|!π∞])|(?<=[a-z])(?<!{_LETTER}[a-z]))"
_TERM = (
    rf"(?![ai] {_LETTER}{{2}})(?:\.?\d|[(|\\√π∞]|(?:[a-z]|sqrt|pi|(?:arc)?(?:sin|cos|tan)h?|log|ln|exp)(?!{_LETTER}|'))"
)
_SHORT_PRODUCT = rf"(?<!{_LETTER})[a-z]{{2}}(?!{_LETTER})"  # xy; beside a word it is a syllable, as in "hi-fi"
_SIGN_MAY_FOLLOW = r"(?<![^\s(\[=<>^,+*/|])"
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        r"[\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}]": "-",
        r"[\N{FRACTION SLASH}\N{DIVISION SLASH}]": "/",
        r"\\(?:left|right)\b|\\[()\[\]]|\\?\$": "",
        r"\\[dt]?frac(\{[^{}]*\})(\{[^{}]*\})": r"\1/\2",
        r"\{([^{}+-]+[+-][^{}]*)\}": r"(\1)",
        r"(?<=\d)(?:,|\{,\})(?=\d{3}(?!\d))": "",
        r"[{}]": "",
        rf"{_TERM_END} ?([-+*/^]|[<>]?=|[<>]) ?(?=-?{_TERM})": r"\1",
        r"(?<=[\w)|!]) ([+^]|[<>]?=|[<>]) (?=[-\w(|\\√])": r"\1",
        rf"({_SHORT_PRODUCT}) ([-/]) (?=[\d(])": r"\1\2",
        rf"(?:^|(?<=[(\[=<>^,]))- (?={_TERM})": "-",
        r"(?<!\S)\+(?=\d)": "",
    }.items()
]
_MEANINGFUL = re.compile(
    rf"""(?<=\d)[^\w\s()]{{1,3}}(?=\d)              # 3.14, 1/2, 10:30, 2-3
    | (?<=\d)[()](?=\d)                             # 2(3), which is not 23
    | (?<![\w.])(?:-\.?|\.)(?=\d)                   # -5, .5
    | {_SIGN_MAY_FOLLOW}-(?=\w)                     # -x, -ab, -sin x
    | (?<!\w)-(?=[a-z]\b|[(|\\€£¥√∞])               # -(5)
    | {_TERM_END}[-/](?=-?{_TERM})                  # x-1, 1/x, x-y
    | (?<=[a-z]{{2}})(?<!{_LETTER}{{3}})-(?=[\d(])  # xy-1
    | (?<=\d)-(?={_SHORT_PRODUCT})                  # 1-xy
    | (?<=\w)/(?=[\d(]) | (?<=[\d)])/(?=\w)         # theta/2, 1/theta
    | {_TERM_END}\*\*?(?=\d)                        # x*2
    | (?<=[a-z])\#                                  # C#
    | (?:(?<=\b[a-z])|(?<=\bab))-(?!\w)             # a grade or a blood group
    | [+<>=^]                                       # C++, x<5
    """,
    re.VERBOSE,
)
# The groups of these patterns hold signs that count.
_SIGNS_IN_CONTEXT = [
    re.compile(r"(\|)[^|\s](?:[^|]{0,40}[^|\s])?(\|)"),  # |x|, but not a table's | cell |
    re.compile(rf"(?<!{_LETTER}{{2}} )(?<![\w.-])(?:\d{{1,2}}|\d?[a-z])(!+)(?![a-z]{{2}})"),  # n!, but not "Plan B!"
    re.compile(r"(?:(?<![a-z]{2})[-/]\w|[(+-]\w\))(!+)(?!\w)"),  # 1/n!, (n-1)!
    re.compile(r"(?<=[\w)/^-])(\()[^()\s+-]+[+-][^()\s]+(\))"),  # 2(x+1)
    re.compile(r"(\()[^()\s+-]+[+-][^()\s]+(\))(?=[\w(/^!]|\*\w)"),  # (x+1)/2
]
_COORDINATE = r"(?:-?[\d./]+[a-z]?|-?[a-z])"
_TUPLE = re.compile(rf"[(\[] ?{_COORDINATE}(?: ?,(?!0\d\d) ?{_COORDINATE})+ ?[)\]]")
_TUPLE_COMMA = "\N{SINGLE LOW-9 QUOTATION MARK}"  # stands in for a comma that separates no thousands
_DESIGNATION = re.compile(r"\b([A-Z][A-Za-z]?(?=-?\d)|\d+(?=-?[A-Z]\b))-?")
_NUMBER_LIST = re.compile(r"\(?(-?[\d.]+(?:, ?(?!\d{3})-?[\d.]+)+)\)?")
_POWER = re.compile("(?:(?<=[0-9)])|(?<=[a-ln-z])(?<![A-Za-z]{2}))[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]")  # x², but m² is m2
_NESTED_LIST = re.compile(r"`*+\[(?=[^[]*+\[)[][\d\s,.-]*\][`.]*+")
_AROUND_SIGNS = re.compile(r"""\A(\*\*|[`"'$])(?!\1)(.+)\1\Z""")
_STOP_AFTER_SIGNS = re.compile(r"""(?<=[])}>`"'$*])\.\Z""")


@functools.lru_cache(maxsize=256)  # an answer is read twice, and a gold for every answer
def normalise(text: str) -> str:
    """Lower case, single spaces, no articles, and no punctuation but that which changes a number, formula or name."""
    if not any(map(str.isalnum, text)) or _NESTED_LIST.fullmatch(text.strip()):
        return _as_signs(text)
    # NFKC alone would turn 2³ into 23, and 1½ into 11/2.
    text = VULGAR.sub(r" \g<0>", _POWER.sub(r"^\g<0>", text))
    text = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    text = _TUPLE.sub(lambda found: found[0].replace(" ", "").replace(",", _TUPLE_COMMA), text)
    for spelling, plain in _SPELLINGS:
        text = spelling.sub(plain, text)
    text = text.replace(_TUPLE_COMMA, ",")
    kept = _meaningful_positions(text)
    words = "".join(c for at, c in enumerate(text) if at in kept or not _is_punctuation(c)).split()
    content = [word for word in words if word not in _ARTICLES]
    if content and words[-1] == "a":  # vitamin A
        content.append("a")
    return " ".join(content or words)


def _as_signs(text: str) -> str:
    """For an answer such as `] ) >`, `.-` or `[[1], [2, 3]]`, whose punctuation is all that it says."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = _AROUND_SIGNS.sub(r"\2", _STOP_AFTER_SIGNS.sub("", text))
    text = re.sub(r"\\(?=[{}%#&$_])", "", text)
    return re.sub(r" ?([][(){}<>,]) ?", r"\1", text)


def other_spellings(gold: str) -> list[str]:
    """What `normalise` cannot equate, since it has lost the case: `F-16` and `F16`. Also `1,2` and `1, 2`."""
    spellings = [_DESIGNATION.sub(r"\1", gold), _DESIGNATION.sub(r"\1-", gold)]
    if listed := _NUMBER_LIST.fullmatch(gold):
        spellings += [re.sub(", ?", comma, listed[1]) for comma in (",", ", ")]
    return spellings


def normalise_as_squad(text: str) -> str:
    """The rule behind the published scores on SQuAD, HotpotQA and Search-R1's sets. To it, -5 is 5."""
    text = "".join(c for c in text.lower() if c not in string.punctuation)
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text).split())


def _meaningful_positions(text: str) -> set[int]:
    """Where punctuation changes the meaning."""
    spans = [match.span() for match in _MEANINGFUL.finditer(text)]
    for pattern in _SIGNS_IN_CONTEXT:
        spans += [match.span(group + 1) for match in pattern.finditer(text) for group in range(pattern.groups)]
    kept = {at for span in spans for at in range(*span)}
    for found in _TUPLE.finditer(text):  # square brackets close an interval
        kept.update(at for at in range(*found.span()) if text[at] in "[,]")
    return kept


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"
