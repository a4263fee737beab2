"""Which files a process may open, by Landlock's first version (Linux 5.13). See landlock(7)."""

import ctypes
import os
import struct
from collections.abc import Mapping
from pathlib import Path

_CREATE_RULESET = 444  # the same numbers on all architectures
_ADD_RULE = 445
_RESTRICT_SELF = 446
_PATH_BENEATH = 1
_EVERY_RIGHT = 2**13 - 1

_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_REMOVE_FILE = 1 << 5
_MAKE_FILE = 1 << 8

READ = _READ_FILE | _READ_DIR
WRITE = READ | _WRITE_FILE | _MAKE_FILE | _REMOVE_FILE
"""Plain files only: without folders and links, what a program leaves is easy to measure and to remove."""

_libc = ctypes.CDLL(None, use_errno=True)


def restrict(rights: Mapping[str, int]) -> None:
    """From now on this process has these rights at and below each path that exists, and none elsewhere."""
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", _EVERY_RIGHT), 8, 0)
    for path, allowed in rights.items():
        if Path(path).exists():
            applicable = allowed if Path(path).is_dir() else allowed & (_READ_FILE | _WRITE_FILE)
            place = os.open(path, os.O_PATH)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", applicable, place), 0)
            os.close(place)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*arguments: int | bytes) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
