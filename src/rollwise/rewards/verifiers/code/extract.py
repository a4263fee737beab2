"""The program in a response, which may also hold prose and examples of use."""

import functools
import re
import textwrap
from collections.abc import Sequence

from rollwise.rewards.verifiers.code import syntax
from rollwise.rewards.verifiers.code.suites import Assertions, Calls, Streams, Suite
from rollwise.rewards.verifiers.fences import Block, code_blocks

_DEFINITION = re.compile(r"^[ \t]*+(?:async +)?(?:def|class) +(\w+)|^(\w+) *= *lambda\b", re.MULTILINE)
_INDENTED = re.compile(r"[\r\n]*+[ \t]")
_OPENS_CODE = re.compile(r"^(?:(?:import|from|def|class) |@\w|\w++(?:, \w++)*+ = )", re.MULTILINE)
_READS_INPUT = re.compile(r"\b(?:raw_)?input *\(|= *input\b|\b_*stdin|\bfileinput\b|(?:open|read|FileIO)\( *0\b")
_FAKES_INPUT = re.compile(r"\bstdin *= *[\w.]*StringIO\(|\bpatch\(|\bsubprocess\.")
_PRINTS = re.compile(r"print|write|stdout|dump")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_GAP = re.compile(r"^[ \t]*+(?:#[ \t]*+)?(?:\.\.\.|…).*|(?<=:) *+\.\.\.$", re.MULTILINE)
_MOST_TRIED = 8  # blocks, each of which is compared with all others; a model that loops writes thousands


def extract_program(text: str, suite: Suite, cut: bool = False) -> str:
    """The last block that does the task, with what it needs from the others. The tests' verdict plays no part."""
    blocks = code_blocks(text, "python", "py", cut=cut)
    unfenced, fence, _ = text.partition("```")  # the prompt may have opened a fence, which this one closes
    if cut and (not fence or not text.startswith(("```\n", "```\r"), len(unfenced))):
        unfenced = ""
    if isinstance(suite, Streams):
        return _script(_without_quotes(blocks, None), _without_prose(unfenced))
    wanted = _wanted(suite)
    blocks = _without_quotes(blocks, wanted)
    codes = [textwrap.dedent(block.code) for block in blocks]
    program = next((code for code in reversed(codes) if _defines(code, wanted)), "")
    if not program and isinstance(suite, Assertions) and suite.stub:
        bodies = (unfenced, *(block.code for block in blocks[:1]))
        body = next((body for body in bodies if _INDENTED.match(body) and body.strip()), "")
        program = suite.stub + body if body and not _defines(body, wanted) else ""
    if not program and (_defines(unfenced, wanted) or not blocks):
        program = _without_prose(unfenced)
    program = program or _last(blocks)
    program = syntax.revised(syntax.up_to_stray_line(program), _after(program, codes))
    return syntax.without_examples(syntax.completed(program, codes, wanted), wanted)


def _without_quotes(blocks: Sequence[Block], wanted: set[str] | None) -> list[Block]:
    """An explanation goes through the latest program piece by piece. Those pieces are no new version of it.

    A program defines one of the `wanted` names. Without any it is a script, and reads the input.
    """
    kept = []
    program = ""
    in_answer = False
    for block in blocks:
        code = textwrap.dedent(block.code)
        if program and block.is_answer == in_answer and _is_piece(code, program, wanted):
            continue
        kept.append(block)
        if _reads_input(code) if wanted is None else _defines(code, wanted):
            program = code if syntax.parsed(code) else ""
            in_answer = block.is_answer
    return kept


def _is_piece(code: str, program: str, wanted: set[str] | None) -> bool:
    """Whether it only outlines the program or has some of its lines, and is not the program less a wrong line."""
    if wanted and _defines(code, wanted) and syntax.is_outline(code):
        return True
    if not _lines(code) < _lines(program):
        return False
    if not syntax.parsed(code) or _GAP.search(code) or not syntax.endings(code) <= syntax.endings(program):
        return True
    is_most = 2 * len(_lines(code)) >= len(_lines(program))
    return wanted is None and not (is_most and _reads_input(code) and _PRINTS.search(code))


def _reads_input(code: str) -> bool:
    return bool(_READS_INPUT.search(code)) and not _FAKES_INPUT.search(code)


def _script(blocks: Sequence[Block], unfenced: str) -> str:
    """The last block that reads the input and goes on from there. One that only defines gets the one that calls it."""
    codes = [textwrap.dedent(block.code) for block in blocks]
    candidates = [unfenced, *codes] if syntax.parsed(unfenced) else codes
    reading = list(filter(_reads_input, candidates))
    whole = [code for code in reading[-_MOST_TRIED:] if code in codes and not _only_reads(code, codes)]
    printing = [code for code in codes if _PRINTS.search(code)]
    program = (whole or reading or printing or [_last(blocks) or unfenced])[-1]
    later = _after(program, codes)
    if syntax.only_defines(program):
        program += next((f"\n{code}" for code in later if syntax.uses(code, program)), "")
    return syntax.completed(syntax.revised(program, later), codes, set())


def _only_reads(code: str, codes: Sequence[str]) -> bool:
    """Whether it only shows how the input is read: it prints nothing, and no later block goes on from it."""
    if _PRINTS.search(code) or not syntax.parsed(code) or not syntax.only_defines(code):
        return False
    return not any(syntax.uses(each, code) for each in _after(code, codes))


@functools.lru_cache(maxsize=8)  # a program is compared with each block after it
def _lines(code: str) -> set[str]:
    """Without comments and marks of omission, which an explanation adds."""
    return {_COMMENT.sub("", line).strip() for line in _GAP.sub("", code).splitlines()} - {""}


def _after(code: str, codes: Sequence[str]) -> Sequence[str]:
    """The blocks after the last one that has this code. None if it is in no block."""
    places = [place for place, each in enumerate(codes) if each == code]
    return codes[places[-1] + 1 :] if places else []


def _last(blocks: Sequence[Block]) -> str:
    """A bare block after one of Python shows its output."""
    named = [block for block in blocks if block.is_named]
    return textwrap.dedent((named or blocks)[-1].code) if blocks else ""


def _without_prose(text: str) -> str:
    text = textwrap.dedent(text)
    if syntax.parsed(text) or not (code := _OPENS_CODE.search(text)):
        return text
    return syntax.up_to_stray_line(text[code.start() :])


def _defines(code: str, names: set[str]) -> bool:
    return any(names.intersection(found) for found in _DEFINITION.findall(code))


def _wanted(suite: Assertions | Calls) -> set[str]:
    if isinstance(suite, Calls):
        return {suite.function}
    used = set(re.findall(r"\w+", suite.source))
    return used.intersection(suite.names) or used
