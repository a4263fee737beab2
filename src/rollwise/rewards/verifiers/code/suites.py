"""A problem's tests, from the layouts of HumanEval, MBPP, LiveCodeBench, APPS and verl."""

import base64
import itertools
import json
import pickletools
import re
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollwise.data.columns import find_path, is_blank, pick
from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.data.spelled import unpack
from rollwise.errors import RollwiseError
from rollwise.rewards.base import golds
from rollwise.rewards.verifiers.code.syntax import parse
from rollwise.rewards.verifiers.fences import fenced

_COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output", "reward_model.ground_truth")
_DEFINITION = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)
_OPENS_CODE = re.compile(r"^(?:import|from|def|class) ", re.MULTILINE)
_NEVER_RUN = re.compile(r"^(?:class +(?:Test\w*|\w+ *\([\w.]*TestCase\))|async +def +test\w*)", re.MULTILINE)
_INTEGER_KEY = re.compile(r'\{"-?[0-9]+": ')
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}
_AT_MARGIN = re.compile(r"^\S", re.MULTILINE)
_MOST_CUTS = 5
_MOST_UNPACKED = 2**31


@dataclass(frozen=True, slots=True)
class Assertions:
    source: str
    names: tuple[str, ...] = ()
    """What the program is known to define."""
    stub: str = ""
    """Code in the prompt that ends with the head of the wanted function."""


@dataclass(frozen=True, slots=True)
class Calls:
    function: str
    cases: Sequence[tuple[list[Any], list[Any]]]
    """The arguments, and the results that count as right."""
    integer_keys: bool = False
    """Whether a dict whose keys all spell integers is passed with those."""


@dataclass(frozen=True, slots=True)
class Streams:
    cases: Sequence[tuple[str, str]]
    """Standard input, and the expected output."""


Suite = Assertions | Calls | Streams


def read_suite(problem: Problem) -> Suite:
    try:
        if _cell(problem, "public_test_cases", "private_test_cases") is not None:
            return _livecodebench(problem)
        return _suite(unpack(_cell(problem, *_COLUMNS) or _gold(problem)), problem)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error) as error:
        raise RollwiseError(f"its tests cannot be read ({type(error).__name__}: {error!s:.200}).") from error


def readings(suite: Suite) -> list[Suite]:
    """JSON spells the key 1 as "1", and APPS does not say which was meant. A program may pass under either reading."""
    if isinstance(suite, Calls) and any(_INTEGER_KEY.search(json.dumps(arguments)) for arguments, _ in suite.cases):
        return [replace(suite, integer_keys=True), suite]
    return [suite]


def _cell(problem: Problem, *names: str) -> Any:
    """The first of these columns that holds something."""
    paths = filter(None, (find_path(name, problem.columns) for name in names))
    cells = (pick(problem.columns, path) for path in paths)
    return next((cell for cell in cells if not is_blank(cell)), None)


def _gold(problem: Problem) -> str:
    if not golds(problem):
        raise RollwiseError(
            f"the reward 'code' needs tests, in one of the columns {', '.join(_COLUMNS)}. "
            "Name another with --dataset.answer."
        )
    return "\n".join(golds(problem))


def _suite(tests: Any, problem: Problem) -> Suite:
    function = _cell(problem, "fn_name", "func_name", "entry_point")
    if isinstance(tests, Mapping):
        if script := tests.get("functional") or tests.get("assert_case"):
            return _assertions(script, problem)
        if "inputs" in tests:
            return _cases(tests["inputs"], tests["outputs"], tests.get("fn_name") or function)
        tests = [tests]
    if isinstance(tests, str) or all(isinstance(test, str) for test in tests):
        return _assertions(tests, problem)
    return _cases([test["input"] for test in tests], [test["output"] for test in tests], function)


def _assertions(tests: str | Sequence[str], problem: Problem) -> Assertions:
    setup = unpack(_cell(problem, "test_setup_code", "test_imports") or "")
    pieces = [piece for part in (setup, tests) for piece in ([part] if isinstance(part, str) else part)]
    source = "\n".join(textwrap.dedent(piece.replace("\r\n", "\n")) for piece in pieces)
    entry_point = _cell(problem, "entry_point")
    if "assert" not in source:
        raise RollwiseError(f"its tests are neither assertions nor inputs with outputs: {source.strip()!r:.60}.")
    if re.search(r"^def check\(", source, re.MULTILINE) and len(re.findall(r"\bcheck\(", source)) == 1:
        if not entry_point:
            raise RollwiseError("its tests define check(), and no column 'entry_point' names the function to check.")
        source += f"\ncheck({entry_point})"
    if error := _syntax_error(source):
        raise RollwiseError(f"its tests are not valid Python ({error}).")
    if test := _NEVER_RUN.search(source):
        raise RollwiseError(f"its tests have '{test[0]}', which nothing would run. Write plain assertions.")
    if entry_point:
        return Assertions(source, (entry_point,), _stub(problem, entry_point))
    return Assertions(source, tuple(_DEFINITION.findall(str(_cell(problem, "code")))))  # MBPP's reference solution


def _stub(problem: Problem, function: str) -> str:
    """It may stand in a fence, in a column that a template took, or among words."""
    prompt = prompt_text(problem.prompt, system=False)
    endings = (prompt[line.start() :] for line in _OPENS_CODE.finditer(prompt))
    places = (*fenced(prompt, "python", "py"), prompt, *problem.pieces[1::2], *endings)
    heads = (head for code in places if function in _DEFINITION.findall(code) for head in _beginnings(code, function))
    return next((head.rstrip() + "\n" for head in heads if not _syntax_error(f"{head.rstrip()}\n    pass")), "")


def _beginnings(text: str, function: str) -> list[str]:
    """The text, and then its parts up to the first few lines at the margin below the function's head."""
    head = next(found for found in _DEFINITION.finditer(text) if found[1] == function)
    lines = itertools.islice(_AT_MARGIN.finditer(text, head.end()), _MOST_CUTS)
    return [text, *(text[: line.start()] for line in lines)]


def _syntax_error(source: str) -> SyntaxError | None:
    try:
        parse(source)
    except SyntaxError as error:
        return error
    return None


def _cases(inputs: Sequence[Any], outputs: Sequence[Any], function: str | None) -> Calls | Streams:
    if not inputs or len(inputs) != len(outputs) or isinstance(inputs, str):
        raise RollwiseError("its tests need a list of inputs that is not empty, and an output for each.")
    pairs = list(zip(inputs, outputs, strict=True))
    if not function:
        return Streams([(_lines(given), _lines(expected)) for given, expected in pairs])
    if all(isinstance(given, str) for given in inputs):  # a line of JSON for each argument
        return Calls(function, [(list(map(json.loads, a.strip().split("\n"))), [json.loads(b)]) for a, b in pairs])
    if not all(isinstance(given, list) for given in inputs):
        raise RollwiseError(f"each input of its tests should be the list of the arguments of {function}.")
    is_wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)  # as in much of APPS
    return Calls(function, [(given, [expected, *expected] if is_wrapped else [expected]) for given, expected in pairs])


def _lines(text: Any) -> str:
    if text is None:
        raise ValueError("an input or an output is missing")
    return "\n".join(map(str, text)) if isinstance(text, list) else str(text)


def _livecodebench(problem: Problem) -> Calls | Streams:
    private = unpack(_cell(problem, "private_test_cases") or [])
    tests = [
        *unpack(_cell(problem, "public_test_cases") or []),
        *(_packed(private) if isinstance(private, str) else private),
    ]
    function = _cell(problem, "metadata.func_name")
    return _cases([test["input"] for test in tests], [test["output"] for test in tests], function)


def _packed(text: str) -> list[Any]:
    """JSON as a pickled string, compressed, in base64. The string is read out of the pickle, which is never run."""
    pickled = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED)
    contents = [
        (code.name, value) for code, value, _ in pickletools.genops(pickled) if code.name not in _PICKLE_FRAMING
    ]
    if len(contents) != 1 or "UNICODE" not in contents[0][0]:
        raise RollwiseError("its private tests are a pickle of more than one string, which could run code.")
    return list(json.loads(str(contents[0][1])))
