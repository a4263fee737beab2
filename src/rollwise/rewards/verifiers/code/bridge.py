"""Runs inside the sandbox, as text: assertions in one process, which call the program in another.

Plain data crosses by value, as JSON, its types by name, and any other object stays where it is, behind a `Remote`. So
all that the program can do to the tests is to return values and raise errors. The tests are trusted, so they may also
send a pickle, and never read one.
"""

import ast
import builtins
import collections
import contextlib
import datetime
import decimal
import fractions
import importlib
import json
import operator
import os
import pickle
import random
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

PASSED = "passed"
UNFIT = 3
"""The exit status where the tests themselves are at fault. Standard error ends with the reason."""

_SOCKET = 3
_MAPPINGS: dict[str, Any] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, bytes, bytearray, collections.deque)
}
_NUMBERS: dict[str, Any] = {kind.__name__: kind for kind in (complex, decimal.Decimal, fractions.Fraction)}
_TIMES: dict[str, Any] = {kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}
_ERRORS = [kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, Exception)]
# The program can have the tests' side call any of these, so `type` and `getattr` must never be among them.
_SHARED_TYPES: list[Any] = [
    *(_MAPPINGS | _CONTAINERS | _NUMBERS | _TIMES).values(),
    *(bool, int, float, str, list, range, object, types.NoneType, collections.defaultdict, datetime.timedelta),
    *(types.GeneratorType, map, filter, zip, re.Match, re.Pattern, json.JSONDecodeError, *_ERRORS),
]
_TYPES = {kind.__name__: kind for kind in _SHARED_TYPES}


def _mutables(value: Any) -> Iterator[Any]:
    """The lists, dicts and sets within a value, outer ones first. Both sides find them in one order."""
    if isinstance(value, list | dict | set):
        yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mutables(item)


def _call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[Any], int | None]:
    """The result, what has become of the mutable arguments, and which of them the result is, if any."""
    given = list(_mutables((*arguments, *keywords.values())))
    result = function(*arguments, **keywords)
    return result, given, next((index for index, each in enumerate(given) if each is result), None)


# What the program may do with the tests' functions and iterators: it never gets at their attributes.
_ON_TESTS: dict[str, Callable[..., Any]] = {"call": _call, "iter": iter, "next": next}
_INSPECTIONS: list[Any] = [getattr, setattr, len, bool, str, repr, isinstance, type]
_INSPECTIONS += [operator.getitem, operator.setitem, operator.eq]
_ON_PROGRAM = _ON_TESTS | {function.__name__: function for function in _INSPECTIONS}


class Link:
    def __init__(self, operations: dict[str, Callable[..., Any]], is_tests: bool) -> None:
        self._operations = operations
        self._is_tests = is_tests
        self._reader = os.fdopen(_SOCKET, "rb")
        self._writer = os.fdopen(os.dup(_SOCKET), "wb")
        self._own: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}
        self._copies: dict[int, Any] = {}
        """By the other side's handle, what stands here for its classes of errors and its pickled objects."""
        self._originals: dict[int, int] = {}
        """The way back: that handle, by the copy's id."""
        self.was_used = False

    def ask(self, operation: str, *operands: Any) -> Any:
        self._send(operation, operands)
        return self.wait()

    def wait(self) -> Any:
        """Answer the other side's questions until it answers ours."""
        while True:
            line = self._reader.readline()
            if not line:
                os._exit(1)  # not an exception, which a test may be expecting
            kind, packed = json.loads(line)
            content = self._unpack(packed)
            if kind == "return":
                return content
            if kind == "raise":
                raise _error(*content)
            self._answer(kind, content)

    def has_copied(self, value: Any) -> bool:
        return id(value) in self._originals

    def _answer(self, operation: str, operands: tuple[Any, ...]) -> None:
        try:
            self._send("return", self._operations[operation](*operands))
        except Exception as error:
            self._send("raise", (type(error), str(error)))

    def _send(self, kind: str, content: Any) -> None:
        line = json.dumps([kind, self._pack(content)])
        try:
            self._writer.write(line.encode() + b"\n")
            self._writer.flush()
        except OSError:
            os._exit(1)

    def _pack(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return {"yours": value._handle}
        if value is None or isinstance(value, int | float | str):
            return value
        if self.has_copied(value):
            return {"yours": self._originals[id(value)]}
        if isinstance(value, type) and value in _SHARED_TYPES:
            return {"type": value.__name__}
        if isinstance(value, collections.defaultdict):
            return {"defaultdict": self._pack([value.default_factory, dict(value)])}
        if isinstance(value, datetime.timedelta):
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        if isinstance(value, list):
            return [self._pack(item) for item in value]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": self._pack([list(value._fields), list(value)])}
        for name, kind in (_MAPPINGS | _CONTAINERS).items():
            if isinstance(value, kind):
                return {name: [self._pack(item) for item in (value.items() if name in _MAPPINGS else value)]}
        for name, kind in (_NUMBERS | _TIMES).items():
            if isinstance(value, kind):
                return {name: str(value)}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return {"ndarray": self._pack(value.tolist())} if value.ndim else self._pack(value.tolist())
        return self._pack_object(value)

    def _pack_object(self, value: Any) -> Any:
        self._own[id(value)] = value
        if self._is_tests and (pickled := _pickled(value)):
            return {"pickle": [id(value), pickled.hex()]}
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [base for base in value.__bases__ if issubclass(base, Exception)]
            return {"error": self._pack([id(value), value.__name__, bases])}
        if self._is_tests and not (callable(value) or hasattr(value, "__next__")):
            _give_up(f"The tests pass an object of their own class {type(value).__name__}, which cannot leave them.")
        return {"mine": id(value)}

    def _copy(self, handle: int, made: Any) -> Any:
        copy = self._copies.setdefault(handle, made)
        self._originals[id(copy)] = handle
        return copy

    def _unpack(self, packed: Any) -> Any:
        if isinstance(packed, list):
            return [self._unpack(item) for item in packed]
        if not isinstance(packed, dict):
            return packed
        ((name, inner),) = packed.items()
        content = self._unpack(inner)
        if name == "yours":
            return self._own[content]
        if name == "mine":
            return self._remotes.setdefault(content, Remote(self, content))
        if name == "type":
            return _TYPES[content]
        if name == "pickle" and not self._is_tests:
            return self._copy(content[0], pickle.loads(bytes.fromhex(content[1])))
        if name == "error" and all(isinstance(base, type) and issubclass(base, Exception) for base in content[2]):
            return self._copy(content[0], type(content[1], tuple(content[2]), {}))
        if name == "defaultdict":
            return collections.defaultdict(*content)
        if name == "timedelta":
            return datetime.timedelta(*content)
        if name == "range":
            return range(*content)
        if name == "namedtuple":
            return collections.namedtuple("Fields", content[0], rename=True)(*content[1])
        if name in _TIMES:
            return _TIMES[name].fromisoformat(content)
        if name == "ndarray":
            return importlib.import_module("numpy").array(content)
        return _MAPPINGS[name](dict(content)) if name in _MAPPINGS else (_CONTAINERS | _NUMBERS)[name](content)


def _pickled(value: Any) -> bytes | None:
    """For a class or an unchanging object of a library: `Iterable`, a compiled pattern or a path."""
    is_class = isinstance(value, type)
    module = (value if is_class else type(value)).__module__
    is_value = isinstance(value, Hashable) and not callable(value) and not hasattr(value, "__next__")
    if module in ("__main__", "stub") or not (is_class or is_value or module == "typing"):
        return None
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError):
        return None


def _error(kind: Any, message: str) -> Exception:
    """Made without `__init__`, which may ask for more than a message."""
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        return RuntimeError(message)
    return kind.__new__(kind, message)


class Remote:
    """An object of the other process. It never equals plain data, so an `__eq__` that always agrees gains nothing."""

    _link: Link
    _handle: int

    def __init__(self, link: Link, handle: int) -> None:
        vars(self).update(_link=link, _handle=handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._link.was_used = True
        given = list(_mutables((*arguments, *keywords.values())))
        result, afterwards, returned = self._link.ask("call", self, arguments, keywords)
        changes = [(own, changed) for own, changed in zip(given, afterwards, strict=True) if changed != own]
        for own, changed in reversed(changes):
            if changed != own:  # and not only within, which is copied back by now
                own.clear()
                (own.extend if isinstance(own, list) else own.update)(changed)
        return result if returned is None else given[returned]

    def __getattr__(self, name: str) -> Any:
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._link.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._link.ask("setitem", self, key, value)

    def __repr__(self) -> Any:
        return self._link.ask("repr", self)

    def __iter__(self) -> Any:
        return self._link.ask("iter", self)

    def __next__(self) -> Any:
        return self._link.ask("next", self)

    def __len__(self) -> Any:
        return self._link.ask("len", self)

    def __bool__(self) -> Any:
        return self._link.ask("bool", self)

    def __str__(self) -> Any:
        return self._link.ask("str", self)

    def __instancecheck__(self, instance: Any) -> Any:
        return isinstance(instance, Remote) and self._link.ask("isinstance", instance, self)

    def __eq__(self, other: object) -> Any:
        return isinstance(other, Remote) and self._link.ask("eq", self, other)

    def __hash__(self) -> int:
        return 0


def _type(value: Any) -> Any:
    return value._link.ask("type", value) if isinstance(value, Remote) else type(value)


def _isinstance(value: Any, kinds: Any) -> Any:
    if not isinstance(value, Remote):
        return isinstance(value, kinds)
    return value._link.ask("isinstance", value, kinds)


def _redirect_type_calls(tree: ast.Module) -> None:
    """`type(x)` asks the side that has x. The name `type` itself is left alone, since it is also a class."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="type") as function, args=[_]):
                function.id = "__type__"


def serve(stub: str, source: str) -> None:
    """The program's side."""
    sys.set_int_max_str_digits(0)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    for code in (stub, source):
        exec(compile(code, "solution.py", "exec"), vars(solution))
    operations: dict[str, Callable[..., Any]] = {
        "names": lambda: list(vars(solution)),
        "get": vars(solution).__getitem__,
    }
    Link(_ON_PROGRAM | operations, is_tests=False).wait()


def check() -> None:
    """The tests' side. They come on standard input, which the program's process does not have."""
    sys.set_int_max_str_digits(0)
    tests = json.load(sys.stdin)
    link = Link(_ON_TESTS, is_tests=True)
    tree = ast.parse(tests["source"])
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names = _namespace(link, tree, used, tests)
    names.setdefault("isinstance", _isinstance)
    if "type" not in names:
        _redirect_type_calls(tree)
        names["__type__"] = _type
    random.seed(0)
    exec(compile(tree, "tests.py", "exec"), names)
    for node in tree.body:  # in pytest's style
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and node.name not in used:
            if len(node.args.args) > len(node.args.defaults):
                _give_up(f"The test {node.name} takes arguments, and only pytest could give them.")
            names[node.name]()
    if not link.was_used:
        _give_up("The tests end without having called the program.")
    print(f"\n{PASSED}")


def _namespace(link: Link, tree: ast.Module, used: set[str], tests: dict[str, Any]) -> dict[str, Any]:
    """The tests' globals. The program gives what it is known to define, and what nothing else does."""
    names: dict[str, Any] = {"__name__": "stub"}
    exec(tests["stub"], names)
    classes = {name for name, value in names.items() if isinstance(value, type) and value.__module__ == "stub"}
    owners = [node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    modules = {node.id for node in owners if isinstance(node, ast.Name)} & sys.stdlib_module_names
    for name in modules - names.keys():
        with contextlib.suppress(ImportError):  # a variable called nt, say
            names[name] = importlib.import_module(name)
    known = (used & set(tests["names"])) | classes
    undefined = (used - names.keys() - vars(builtins).keys()) & set(link.ask("names"))
    for name in sorted(known | undefined):
        names[name] = link.ask("get", name)
        link.was_used |= not isinstance(names[name], Remote) and not link.has_copied(names[name])
    solution = sys.modules["solution"] = types.ModuleType("solution")  # for `from solution import f`
    vars(solution).update(__all__=[], __path__=[], __getattr__=lambda name: link.ask("get", name))
    names["__name__"] = "__main__"
    return names


def _give_up(reason: str) -> NoReturn:
    print(f"\n{reason}", file=sys.stderr, flush=True)
    os._exit(UNFIT)
