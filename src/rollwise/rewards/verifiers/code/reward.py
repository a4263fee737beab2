"""1 for a program that passes all of its problem's tests, and 0 for any other."""

import functools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.errors import RollwiseError
from rollwise.execution.sandbox.base import Run, Sandbox, SandboxUnavailable
from rollwise.rewards.base import Failed, Outcome, Response, Reward, TrainerState
from rollwise.rewards.verifiers.code import bridge, driver
from rollwise.rewards.verifiers.code.extract import extract_program
from rollwise.rewards.verifiers.code.suites import Assertions, Calls, Suite, read_suite, readings

log = logging.getLogger(__name__)


class Code(Reward):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._bridge = sandbox.embedded(bridge)
        self._driver = sandbox.embedded(driver)

    def check(self, problems: Sequence[Problem]) -> None:
        """Tests are read one problem at a time, since those of a whole set may not fit into memory."""
        untested = []
        unfair = []
        headless = []
        for problem in problems:
            suite = _suite(problem)
            if isinstance(suite, Failed):
                untested.append(suite)
            elif _hides_name(problem, suite):
                unfair.append(problem)
            elif _loses_stub(problem, suite):
                headless.append(problem)
        if untested and len(untested) == len(problems):
            raise RollwiseError(untested[0].detail)
        if untested:
            log.warning(
                "%d of %d problems have no tests that can be run, so their answers are left out. The first is %s",
                *(len(untested), len(problems), untested[0].detail),
            )
        if unfair:
            log.warning(
                "%d of %d prompts do not name the function that their tests call (first: %s). Show a test or the "
                "name, as with --dataset.template '{prompt}\\n{test_list}'.",
                *(len(unfair), len(problems), unfair[0].where),
            )
        if headless:
            log.warning(
                "%d of %d prompts define the function in text that is not valid Python (first: %s), so a body alone "
                "scores 0, and the program must bring the prompt's imports and helpers. Put the code into a fence.",
                *(len(headless), len(problems), headless[0].where),
            )
        self._sandbox.check()

    def unreadable(self, problems: Sequence[Problem]) -> list[bool]:
        return [isinstance(_suite(problem), Failed) for problem in problems]

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        """Equal programs for one problem are run once."""
        problems = {id(response.problem): response.problem for response in responses}
        suites = {key: _suite(problem) for key, problem in problems.items()}
        asked = [(id(response.problem), _program(response, suites[id(response.problem)])) for response in responses]
        outcomes = self._sandbox.map_distinct(lambda pair: self._judge(suites[pair[0]], pair[1]), asked)
        return [outcomes[pair] for pair in asked]

    def _judge(self, suite: Suite | Failed, program: str) -> Outcome:
        if isinstance(suite, Failed):
            return suite.outcome()
        if not program.strip():
            return Outcome(0.0)
        for reading in readings(suite):
            if (outcome := self._test(reading, program)).value != 0:
                break
        return outcome

    def _test(self, suite: Suite, program: str) -> Outcome:
        try:
            for run, is_right in self._runs(suite, program):
                if run.limit == "time":
                    seconds = self._sandbox.settings.seconds
                    return Failed("timeout", f"A program took over {seconds:g} s (--sandbox.seconds).").outcome()
                if isinstance(suite, Assertions) and run.status == bridge.UNFIT:
                    return Failed("error", run.stderr.strip().rpartition("\n")[2]).outcome()
                if not (run.ok and is_right(run.stdout)):
                    return Outcome(0.0)
        except SandboxUnavailable as error:
            return Failed("error", str(error), by_response=False).outcome()
        return Outcome(1.0)

    def _runs(self, suite: Suite, program: str) -> Iterator[tuple[Run, Callable[[str], bool]]]:
        """Each test's run, with the judge of its output. No expected result enters the program's process."""
        run = self._sandbox.run
        if isinstance(suite, Assertions):
            stub = suite.stub and f"{suite.stub}    pass"
            tests = json.dumps({"source": suite.source, "names": suite.names, "stub": stub})
            peer = f"{self._bridge}\nserve({stub!r}, {program!r})"
            yield run(f"{self._bridge}\ncheck()", tests, peer), lambda text: text.endswith(f"\n{bridge.PASSED}\n")
        elif isinstance(suite, Calls):
            code = f"{self._driver}\nrun_call({program!r}, {suite.function!r}, {suite.integer_keys})"
            for arguments, results in suite.cases:
                yield run(code, json.dumps(arguments)), functools.partial(_is_among, results)
        else:
            code = f"{self._driver}\nrun_script({program!r})"
            for given, expected in suite.cases:
                yield run(code, given), functools.partial(_same_output, expected)


def _suite(problem: Problem) -> Suite | Failed:
    try:
        return read_suite(problem)
    except RollwiseError as error:
        return Failed("error", f"{problem.where or 'A problem'}: {error}", by_response=False)


def _program(response: Response, suite: Suite | Failed) -> str:
    return "" if isinstance(suite, Failed) else extract_program(response.answering, suite, response.truncated)


def _hides_name(problem: Problem, suite: Suite) -> bool:
    if isinstance(suite, Assertions):
        names = set(suite.names).intersection(re.findall(r"\w+", suite.source))
    else:
        names = {suite.function} if isinstance(suite, Calls) else set()
    return bool(names) and names.isdisjoint(re.findall(r"\w+", prompt_text(problem.prompt)))


def _loses_stub(problem: Problem, suite: Suite) -> bool:
    if not isinstance(suite, Assertions) or suite.stub or "entry_point" not in problem.columns:
        return False
    return any(f"def {name}(" in prompt_text(problem.prompt) for name in suite.names)


def _is_among(results: Sequence[Any], printed: str) -> bool:
    """As JSON, where a tuple is a list and every key is text."""
    try:
        return json.loads(printed) in json.loads(json.dumps(results))
    except (ValueError, RecursionError):
        return False


def _same_output(expected: str, printed: str) -> bool:
    """LiveCodeBench's rule: line by line without the space around, or as exactly equal numbers."""
    ours, theirs = (text.strip().split("\n") for text in (expected, printed))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def _same_line(expected: str, printed: str) -> bool:
    if expected.strip() == printed.strip():
        return True
    ours = expected.split()
    theirs = printed.split(maxsplit=len(ours))
    try:
        return len(ours) == len(theirs) and all(Decimal(a) == Decimal(b) for a, b in zip(ours, theirs, strict=True))
    except InvalidOperation:
        return False
