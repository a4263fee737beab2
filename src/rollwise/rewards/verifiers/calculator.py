"""The `calculator` reward: the model writes an arithmetic expression, and its value is compared with the gold.

The expression is parsed and then worked out here, in exact fractions of bounded size. It is never executed.
"""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from rollwise.data.problem import Problem
from rollwise.rewards.base import golds
from rollwise.rewards.verifiers.extract import closed_boxes, side_by_side
from rollwise.rewards.verifiers.markup import answer_tags
from rollwise.rewards.verifiers.numeric import read_number

MAX_CHARACTERS = 400
MAX_BRACKETS = 20  # within each other
MAX_BITS = 2048  # of any numerator or denominator on the way
_MOST_PLACES = 9  # further decimals of a gold are a float's noise, as in 0.30000000000000004

_SPELLINGS = {
    r"\\times|\\cdot|[\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}]|(?<=[\d)]) *x *(?=[\d(])": "*",
    r"\\div|\N{DIVISION SIGN}": "/",
    r"[\N{MINUS SIGN}\N{EN DASH}]": "-",
    r"\\?\$|\\left|\\right|\\[,;! ]|`": "",
    r"\{,\}": ",",
    r"\\%": "%",
    r"% *of\b": "% *",
    r"(?:(?<=[\d)}]) *|(?<=\d%))(?=\()": "*",  # 2(3+3); before \frac, since 2\frac{1}{2} is no product
    r"\^ *\{([^{}]*)\}": r"^(\1)",
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\^\{([^{}]*)\}": r"^(\1)",  # an exponent that held a fraction
    r"\^": "**",
}
_PERCENT = re.compile(r"%(?! *[n(])")  # before another number, by then a name, it is the remainder: 7 % 4
_FENCED = re.compile(r"```(?:[a-z]*\n)?(.*?)```", re.DOTALL)
_DELIMITER = re.compile(r"\\[()\[\]]|\$\$|^```[a-z]*$", re.MULTILINE)
_BOLD = re.compile(r"(?<![\d)} ]) ?\*\*(?=\S)(.+?)(?:(?<=:)\*\*|\*\*(?! *[\d(]))")  # and not the power in 2**3
_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+", re.ASCII)
_ARITHMETIC = re.compile(r"[\d.,+\-*/%() ]+", re.ASCII)
_LABEL = re.compile(r"[^\W\d][\w ]*[=:]")


def calculator(problem: Problem, text: str, cut: bool = False) -> float:
    value = calculated(text, cut)
    return float(value is not None and any(_agrees(value, gold) for gold in golds(problem)))


def gold_value(gold: str) -> str | None:
    number = read_number(gold)
    return None if number is None else str(number)


def answer_value(problem: Problem, text: str, cut: bool) -> str | None:
    value = calculated(text, cut)
    return None if value is None else str(value)


def calculated(text: str, cut: bool) -> Fraction | None:
    """The value of the answer tag or box, else of the first line, else of a fenced block. None if not arithmetic."""
    if marked := answer_tags(text) or closed_boxes(text, cut):
        values = {evaluate(_expression(answer)) for answer in side_by_side(text, marked)}
        return values.pop() if len(values) == 1 else None
    value = None if cut else evaluate(_expression(text))
    if value is None and len(blocks := _FENCED.findall(text)) == 1:
        return evaluate(_expression(blocks[0]))
    return value


def evaluate(expression: str) -> Fraction | None:
    """None where it is not arithmetic, has no value, or passes one of the limits."""
    if len(expression) > MAX_CHARACTERS:
        return None
    for spelling, plain in _SPELLINGS.items():
        expression = re.sub(spelling, plain, expression)
    expression = " ".join(expression.split())
    if not _ARITHMETIC.fullmatch(expression) or _deepest_bracket(expression) > MAX_BRACKETS:
        return None
    numbers: list[Fraction] = []

    def name_number(match: re.Match[str]) -> str:
        """Python's parser would round 0.1 and refuse 07, so it gets names in their place."""
        numbers.append(Fraction(match[0].replace(",", "")))
        return f" n{len(numbers) - 1} "

    expression = _NUMBER.sub(name_number, expression)
    expression = _PERCENT.sub(".percent ", expression)  # an attribute binds as tightly as % should
    try:
        return _value(ast.parse(expression.strip(), mode="eval").body, numbers)
    except (SyntaxError, ArithmeticError):
        return None


def _expression(answer: str) -> str:
    """`70 - 27` in `answer = 70 - 27 = 43  # shells`: the calculator works out the result, not the model."""
    line = _DELIMITER.sub("", answer).strip().partition("\n")[0]
    line = line[: 2 * MAX_CHARACTERS].partition("#")[0]
    line = _BOLD.sub(r" \1", line).strip()
    if label := _LABEL.match(line):
        line = line[label.end() :]
    return line.partition("=")[0].rstrip().rstrip(".;")


def _deepest_bracket(expression: str) -> int:
    steps = ({"(": 1, ")": -1}.get(character, 0) for character in expression)
    return max(itertools.accumulate(steps, initial=0))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if abs(exponent) * _bits(base) > MAX_BITS:
        raise OverflowError
    if base < 0 and exponent.denominator != 1:
        raise ArithmeticError  # a complex number
    return Fraction(base**exponent)


_OPERATORS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}


def _value(node: ast.expr, numbers: Sequence[Fraction]) -> Fraction:
    match node:
        case ast.Name(name):
            return numbers[int(name[1:])]
        case ast.Attribute(operand, "percent"):
            return _value(operand, numbers) / 100
        case ast.UnaryOp(sign, operand):
            return _value(operand, numbers) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, operation, right):
            value = Fraction(_OPERATORS[type(operation)](_value(left, numbers), _value(right, numbers)))
            if _bits(value) > MAX_BITS:
                raise OverflowError
            return value
    raise SyntaxError


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _agrees(value: Fraction, gold: str) -> bool:
    """A gold with two decimals or more stands for all that rounds to it: 0.33 for 1/3. Others are exact."""
    if (number := read_number(gold)) is None:
        return False
    if number.percent and value * 100 == number.value:
        return True
    places = next((n for n in range(_MOST_PLACES) if 10**n % number.value.denominator == 0), _MOST_PLACES)
    if not number.rounded or places < 2:
        return value == number.value
    # Were it not for the second bound, 0.014 would pass for 0.01.
    return abs(value - number.value) <= min(Fraction(1, 2 * 10**places), abs(number.value) / 50)
