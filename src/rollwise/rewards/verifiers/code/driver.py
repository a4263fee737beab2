"""Runs inside the sandbox, as text: a program as a script or one call of its function. It knows no expected result."""

import atexit
import builtins
import json
import os
import sys
import types
from typing import Any

# As on LeetCode, whose problems use `List` or `deque` without importing them. Later modules win.
_MODULES = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys json"
)
_RECURSION = 50_000


def run_script(source: str) -> None:
    _execute(source, "__main__")


def run_call(source: str, function: str, integer_keys: bool) -> None:
    """The arguments are JSON on standard input. Only the result goes to standard output."""
    arguments = json.load(sys.stdin, object_hook=_with_integer_keys if integer_keys else None)
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        names = _execute(source, "solution")
        solution = names.get("Solution")
        found = getattr(solution(), function) if solution and hasattr(solution, function) else names[function]
        output.write(json.dumps(found(*arguments), default=lambda value: value.tolist()))


def _with_integer_keys(record: dict[str, Any]) -> dict[Any, Any]:
    are_integers = all(key.removeprefix("-").isdecimal() for key in record)
    return {int(key): value for key, value in record.items()} if are_integers else record


def _execute(source: str, name: str) -> dict[str, Any]:
    """The program's own globals. What it gets for free are built-ins, so `operator.add` is no solution for `add`."""
    given = dict(vars(builtins))
    modules = _MODULES.split()
    stars = "".join(f"from {module} import *\n" for module in (*modules, "builtins", "typing"))
    exec(f"{stars}import {', '.join(modules)}", given)
    module = sys.modules[name] = types.ModuleType(name)  # where dataclasses and pickle look its names up
    names = vars(module)
    names["__builtins__"] = given
    atexit.register(names.clear)  # files that it left open are flushed
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(_RECURSION)
    exec(compile(source, "solution.py", "exec"), names)
    return names
