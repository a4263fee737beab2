"""Symbolic comparison by Math-Verify. Only workers import this, since any call may never return."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

from rollwise.rewards.verifiers.numeric import DECIMALS, RELATIVE_ERROR

# LaTeX alone: Math-Verify's other extractor hands text to `eval`. Its unit rule reads `2m` as 2.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=dataclasses.replace(LatexExtractionConfig().normalization_config, units=False),
)
_OPTIONS: dict[str, Any] = {"allow_set_relation_comp": True, "timeout_seconds": None, "raise_on_error": True}
_UNIT = re.compile(r"(?<=[\w})])(?:\\[,; ]|[ ~])*\\(?:text|mbox) ?\{[A-Za-z ./]+\}(?:\^\{?\d\}?)?$")
_REWRITES = [
    (re.compile(r",? ?(?:\\q?quad ?)?(?:\\text ?\{ ?(?:or|and) ?\}|\b(?:or|and)\b)(?: ?\\q?quad)?"), ","),
    (re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)\b"), r"(\1\\times 10^{\2})"),
    (re.compile(r"(?<!\\)\bsqrt\(([^()]*)\)"), r"\\sqrt{\1}"),
    (re.compile(r"(?<![\\A-Za-z])pi\b"), r"\\pi"),
    (re.compile(r"\^ ?(?:\\circ|\{\\circ\})"), ""),
    (_UNIT, ""),
]


def readable(gold: str) -> bool:
    return any(not isinstance(reading, str) for reading in _parse(gold))


def matches(gold: str, answers: Sequence[str]) -> bool:
    """Whether each answer is the gold, or all of them together are, as the roots of an equation may be."""
    if all(_equal(gold, answer) for answer in answers):
        return True
    return len(answers) > 1 and _equal(gold, ", ".join(answers))


def normal_forms(answer: str) -> list[str]:
    """A spelling that equal answers share, for each member of a list such as `1, -2`. Empty for what is no formula."""
    readings = [reading for reading in _parse(answer) if not isinstance(reading, str)]
    if not readings:
        return []
    members = readings[0].args if isinstance(readings[0], sympy.FiniteSet) else readings[:1]
    return [_normal_form(member) for member in members]


def _normal_form(value: Any) -> str:
    if isinstance(value, sympy.MatrixBase):
        return str([[_normal_form(entry) for entry in row] for row in value.tolist()])
    if isinstance(value, sympy.Expr):
        exact = sympy.nsimplify(value.doit(), rational=True)
        return str(sympy.cancel(sympy.radsimp(exact)))
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        return _normal_form(value.rhs)
    if isinstance(value, sympy.Rel):
        return str(value.func(sympy.expand(value.lhs.doit() - value.rhs.doit()), 0, evaluate=False).canonical)
    members = [_normal_form(member) for member in value.args]
    if isinstance(value, sympy.Interval):
        return f"{'(' if value.left_open else '['}{members[0]}, {members[1]}{')' if value.right_open else ']'}"
    if isinstance(value, sympy.Tuple):
        return f"({', '.join(members)})"
    return f"{type(value).__name__}({', '.join(sorted(members))})" if members else str(value)


def _equal(gold: str, answer: str) -> bool:
    for expected in _parse(gold):
        for given in _parse(answer):
            try:
                if verify(expected, given, DECIMALS, **_OPTIONS):
                    return True
            except MemoryError:
                raise
            except Exception:  # SymPy raises on things that cannot be compared, and those differ
                continue
    return False


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    return list(parse(rf"\boxed{{{latex}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None))


def _numerically_equal(a: Any, b: Any, *precision: int) -> bool:
    """Math-Verify's test, which is absolute and so finds all tiny values equal, and then a relative one."""
    if not _absolutely_equal(a, b, *precision):
        return False
    if not isinstance(a, sympy.Expr) or not isinstance(b, sympy.Expr) or a.is_Matrix:
        return True
    if grader.get_pct_val(a) is not None or grader.get_pct_val(b) is not None:
        return True
    symbols = sorted(a.free_symbols | b.free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 3 * i, 11) for i, symbol in enumerate(symbols)}
    x, y = (side.doit().evalf(30, subs=point) for side in (a, b))
    if not (x.is_number and y.is_number and x.is_finite and y.is_finite):
        return True
    tolerance = RELATIVE_ERROR if a.has(sympy.Float) or b.has(sympy.Float) else 1e-20
    return bool(abs(x - y) <= tolerance * max(abs(x), abs(y)))


# Replaced at its source, so that the members of tuples, intervals and equations are held to it too.
_absolutely_equal = grader.sympy_numeric_eq
grader.sympy_numeric_eq = _numerically_equal
