"""What a program defines and uses. It is only parsed here, never run."""

import ast
import builtins
import functools
import warnings
from collections.abc import Iterator, Sequence

_LONGEST = 200_000  # characters; a longer program goes to the sandbox as it is
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_DECLARATIONS = (*_DEFINITIONS, *_IMPORTS, ast.Assign, ast.AnnAssign)


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
        return ast.parse(source)


def parsed(source: str) -> list[ast.stmt]:
    """A response's statements; none where it is not Python."""
    try:
        return parse(source).body if len(source) <= _LONGEST else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def up_to_stray_line(source: str) -> str:
    """The code before a first line at the margin that is not Python, such as `>>> add(1, 2)` or a sentence."""
    try:
        parse(source[:_LONGEST])
    except SyntaxError as error:
        lines = source.split("\n")
        stray = min(error.lineno or 1, len(lines)) - 1
        before = "\n".join(lines[:stray])
        if not lines[stray].startswith((" ", "\t", "def ", "class ")) and parsed(before):
            return before
    except (ValueError, RecursionError, MemoryError):
        pass  # the sandbox will meet the same fault
    return source


def only_defines(source: str) -> bool:
    return all(isinstance(statement, _DECLARATIONS) for statement in parsed(source))


def is_outline(source: str) -> bool:
    """Whether it has functions, and all are only heads, as in `def f(x): ...`."""
    nodes = (node for statement in parsed(source) for node in ast.walk(statement))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return bool(functions) and not any(map(_is_revision, functions))


@functools.lru_cache(maxsize=8)
def endings(source: str) -> set[tuple[str, str]]:
    """The name of each function and class, with its last line less any comment."""
    lines = source.encode(errors="replace").splitlines()  # as Python counts lines and columns
    nodes = (node for statement in parsed(source) for node in ast.walk(statement))
    ends = ((node.name, node.end_lineno or 1, node.end_col_offset) for node in nodes if isinstance(node, _DEFINITIONS))
    return {(name, lines[line - 1][:column].decode(errors="replace").strip()) for name, line, column in ends}


def uses(source: str, other: str) -> bool:
    """Whether it needs something that the other defines."""
    return not _lacking(parsed(source)).isdisjoint(_bound(parsed(other)))


def completed(program: str, blocks: Sequence[str], wanted: set[str]) -> str:
    """The program, after the imports, helpers and constants that it or its tests need from the other blocks."""
    own = parsed(program)
    others = [each for block in blocks if block not in program for each in parsed(block)]
    others = [statement for statement in others if isinstance(statement, _DECLARATIONS)]
    latest = {name: statement for statement in others for name in _declared(statement)}
    defined = {name for statement in own for name in _declared(statement)}
    # Of the words in the tests, only functions and classes are the program's to give.
    lacking = _lacking(own) | {name for name in wanted - defined if isinstance(latest.get(name), _DEFINITIONS)}
    taken: set[ast.stmt] = set()
    while found := {latest[name] for name in lacking if name in latest} - taken:
        taken |= found
        lacking = _lacking(list(found)) - defined
    if not own or not taken:
        return program
    futures = [each for each in own if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    rest = [each for each in own if each not in futures]
    return _spelled([*futures, *(each for each in others if each in taken), *rest]) or program


def revised(program: str, later: Sequence[str]) -> str:
    """The program, with each function or class as the last of the later blocks defines it again."""
    own = parsed(program)
    revisions = [statement for block in later for statement in parsed(block) if _is_revision(statement)]
    latest = {name: statement for statement in revisions for name in _declared(statement)}
    statements = [latest.get(each.name, each) if isinstance(each, _DEFINITIONS) else each for each in own]
    return program if statements == own else _spelled(statements) or program


def _is_revision(statement: ast.stmt) -> bool:
    """An outline such as `def f(x): ...` is none, and nor is a use such as `f = f(1)`."""
    if isinstance(statement, _DEFINITIONS):
        return not all(map(_does_nothing, statement.body))
    read = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return isinstance(statement, ast.Assign) and read.isdisjoint(_declared(statement))


def _does_nothing(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


def without_examples(program: str, wanted: set[str]) -> str:
    """The program for tests that call it. What only prints, reads or asserts outside its definitions is left out.

    Its other statements may fill a table that a function needs, so they run, and may fail.
    """
    statements = parsed(program)
    if all(isinstance(statement, _DEFINITIONS + _IMPORTS) for statement in statements):
        return program
    examples = set(filter(_looks_like_example, statements))
    shared = _shared_state([each for each in statements if each not in examples], wanted)
    kept = [each for each in statements if each not in examples or _may_change(each, shared)]
    return (
        _spelled([each if isinstance(each, _DEFINITIONS + _IMPORTS) else _optional(each) for each in kept]) or program
    )


def _looks_like_example(statement: ast.stmt) -> bool:
    nodes = list(ast.walk(statement))
    if any(isinstance(node, (*_DEFINITIONS, *_IMPORTS, ast.Lambda)) for node in nodes):
        return False
    return isinstance(statement, ast.Assert) or any(_calls(node, "print") or _calls(node, "input") for node in nodes)


def _shared_state(statements: Sequence[ast.stmt], wanted: set[str]) -> set[str]:
    """The global variables that these statements or the tests read, and the functions that use one."""
    fixed = {name for each in statements if isinstance(each, _DEFINITIONS + _IMPORTS) for name in _declared(each)}
    needs = {each: _lacking([each]) | _globals(each) for each in statements}
    variables = wanted.union(*needs.values()) - fixed - vars(builtins).keys()
    return variables | {each.name for each in statements if isinstance(each, _DEFINITIONS) and needs[each] & variables}


def _globals(statement: ast.stmt) -> set[str]:
    return {name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names}


def _may_change(statement: ast.stmt, shared: set[str]) -> bool:
    """Whether it has one of these names outside what it prints and asserts. With no input it could not run."""
    nodes = list(ast.walk(statement))
    if any(_calls(node, "input") for node in nodes):
        return False
    shown: set[ast.AST] = set()
    for node in nodes:  # parents come first
        if node in shown or isinstance(node, ast.Assert) or _calls(node, "print"):
            shown.update(ast.iter_child_nodes(node))
    return any(isinstance(node, ast.Name) and node.id in shared and node not in shown for node in nodes)


def _calls(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == function


def _optional(statement: ast.stmt) -> ast.stmt:
    return ast.Try([statement], [ast.ExceptHandler(None, None, [ast.Pass()])], [], [])


def _spelled(statements: list[ast.stmt]) -> str | None:
    try:
        return ast.unparse(ast.Module(statements, [])) or "pass"
    except (ValueError, RecursionError):  # an integer of thousands of digits, or a sum of thousands of terms
        return None


def _lacking(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that are read, and are neither built in nor given a value."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - _bound(statements) - vars(builtins).keys()


def _bound(statements: Sequence[ast.stmt]) -> set[str]:
    return {name for statement in statements for node in ast.walk(statement) for name in _names_given(node)}


def _declared(statement: ast.stmt) -> set[str]:
    return {statement.name} if isinstance(statement, _DEFINITIONS) else _bound([statement])


def _names_given(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.arg):
        yield node.arg
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
