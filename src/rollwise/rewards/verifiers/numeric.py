"""Plain numbers, read and compared exactly and without SymPy."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from rollwise.rewards.verifiers.markup import TEXT_MACRO

DECIMALS = 6
"""A decimal stands for any value that rounds to it at this many places, as in Math-Verify."""
RELATIVE_ERROR = 1e-3
"""But never for one further off than this, or all tiny values would be equal."""

_LONGEST = 400  # characters; keeps the arithmetic on a response's digits instant
_SEPARATOR = re.compile(r"(?<=\d)(?:,\\!\s?|\{,\}|\\,)(?=\d{3})")
_DECORATION = re.compile(r"\\?\$|[€£¥₹]|\\(?:left|right|displaystyle|!)|\^\s*\{?\\circ\}?|\\degree")
_SPACE = re.compile(r"(?:\\[,;: ]|\\q?quad|~|\s)+")
_NOT_A_UNIT = r"(?!(?:pi|sqrt|squared|cubed|factorial|or|not|plus|minus|times|percent|[ie])\b)"
_BRACKETED_UNIT = re.compile(
    r"""(?<=[\d}%])(?:\ ?\^\\circ)?(?:\\[,;\ ]|[~\ ]){0,3}(?:\\text\ ?\{\ ?)?[(\[]\ ?
    (?!(?:pi|sqrt|squared|cubed|factorial|or|not|plus|minus|times\ \w+|sin|cos|tan|log|ln|exp|mod)\b)
    (?: (?:[^\W\d_]{2}|[^\W\d_][./]|[A-Z]-[a-z]{2}|[^\W\d_a-zA-Z\u0370-\u03ff])
        (?:[^\W\d_]|['./\ -]|\^\{?-?\d\}?|(?<=m)[23])*
      | (?<=[\ ~][(\[])[mgshlLJNWVK](?:\^\{?[23]\}?|[23])?
      | (?:\^\\circ\ ?|°)[CF]? | \\?[$%] | [€£¥₹¢] | \\text\{[A-Za-z\ ./]+\} )
    [)\]](?:\}(?=\ ?(?:$|[;,])))?(?=\ ?(?:$|[;,]|and\b))""",
    re.VERBOSE,
)
_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?
    (?: (?:(?P<whole>\d+)(?:\ |(?=\\)))?
        (?: (?P<top>\d+)\.?\ ?/\ ?(?P<bottom>\d+)
          | \\[dt]?frac\ ?(?P<over>\d|\{{-?\d+\}})\ ?(?P<under>\d|\{{\d+\}}) )
      | (?P<decimal>{_DECIMAL})
        (?: [eE](?P<exponent>[-+]?\d{{1,3}})
          | \ ?(?:\\times|\\cdot|[x*])\ ?10\^(?P<power>-?\d{{1,3}}|\{{[-+]?\d{{1,3}}\}}) )? )
    \ ?(?P<percent>\\?%|percent\b)?
    (?P<unit>(?:\ ?§{_NOT_A_UNIT}[A-Za-z][A-Za-z./]*(?:\^\{{?-?\d\}}?)?
      | \ {_NOT_A_UNIT}[A-Za-z][A-Za-z./]+(?:\^\{{?-?\d\}}?)?)*)""",
    re.VERBOSE | re.ASCII,
)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(
    rf"""(?<![\w.,/^])(?<![}}^]\{{)(?P<number>\d{{1,3}}(?:,\d{{3}}){{1,9}}|\d{{1,30}})(?P<decimals>\.\d{{1,30}})?
    (?P<between>(?:[ ~$*}}]|\\[,;\ )]|\\(?:text|mathrm)\ ?\{{){{0,6}})(?P<scale>{"|".join(_SCALES)})s?\b""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Number:
    value: Fraction
    rounded: bool = False
    percent: bool = False

    def __str__(self) -> str:
        """The same text for equal values."""
        return str(self.value)


def read_number(text: str) -> Number | None:
    r"""The value of `1,250`, `\$4.50`, `3 2/5`, `\frac{1}{2}`, `6e-3`, `65\%` or `12 \text{ cm}`."""
    if len(text) > _LONGEST:
        return None
    if text.isascii() and text.isdigit():
        return Number(Fraction(int(text)))
    text = _DECORATION.sub("", _SEPARATOR.sub(",", without_bracketed_units(text)))
    text = _SPACE.sub(" ", TEXT_MACRO.sub(_mark_unit, text)).strip()
    if not (match := _NUMBER.fullmatch(text)):
        return None
    if decimal := match["decimal"]:
        exponent = int((match["exponent"] or match["power"] or "0").strip("{}"))
        value = Fraction(re.sub("[, ]", "", decimal)) * Fraction(10) ** exponent
    else:
        top = match["top"] or match["over"]
        bottom = match["bottom"] or match["under"]
        if not (denominator := int(bottom.strip("{}"))) or (match["whole"] and "-" in top):
            return None
        value = int(match["whole"] or 0) + Fraction(int(top.strip("{}")), denominator)
    return Number(-value if match["sign"] == "-" else value, "." in (decimal or ""), bool(match["percent"]))


def scale_words(text: str) -> set[str]:
    lower = text.lower()
    return {word for word in _SCALES if word in lower}


def with_scales_in_digits(text: str) -> str:
    """`2.5 million` as `2500000`."""

    def in_digits(found: re.Match[str]) -> str:
        digits = found["number"].replace(",", "") + (found["decimals"] or "")
        value = Decimal(f"{digits}e{_SCALES[found['scale'].lower()]}")
        return f"{value:f}{found['between']}"

    return _SCALED.sub(in_digits, text) if scale_words(text) else text


def without_bracketed_units(text: str) -> str:
    """`7 (kites)` as `7`, and `2 (cats); 3 (dogs)` as `2; 3`. The algebra in `2(x)` or `3 (x + 1)` stays."""
    return _BRACKETED_UNIT.sub(_unit_dropped, text)


def _unit_dropped(unit: re.Match[str]) -> str:
    """Letters right after a number are a product, as in `2(ab)`, unless there are enough of them for a word."""
    if re.fullmatch(r"[(\[][a-z/]{2,3}[)\]]", unit[0]):
        return unit[0]
    return "}" * (unit[0].count("}") - unit[0].count("{"))


def _mark_unit(text: re.Match[str]) -> str:
    """Unwrap `\\text{...}`, marking a word in it as a unit: `5\\text{m}` is a length, `5m` is algebra."""
    content = text[1].strip()
    return f" §{content}" if content[:1].isalpha() and content != "percent" else f" {content}"


def same_number(a: Number, b: Number) -> bool:
    """Whether the two agree. `65%` agrees with both `65` and `0.65`."""
    rounded = a.rounded or b.rounded
    if _close(a.value, b.value, rounded):
        return True
    if a.percent == b.percent:
        return False
    percent, plain = (a, b) if a.percent else (b, a)
    return _close(percent.value / 100, plain.value, rounded)


def _close(a: Fraction, b: Fraction, rounded: bool) -> bool:
    return a == b or (
        rounded and round(a, DECIMALS) == round(b, DECIMALS) and abs(a - b) / max(abs(a), abs(b)) <= RELATIVE_ERROR
    )
