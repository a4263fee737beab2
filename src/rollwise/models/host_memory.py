"""How much of the host's memory this process may use: a container, a scheduler or `ulimit` may limit it."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def host_bytes() -> int:
    return min([psutil.virtual_memory().total, *_group_limits(), *(limit for limit, _ in _address_limits())])


def address_space_left() -> float:
    """Under `ulimit -v` or `-d`, a mapping counts in full even before its pages are used."""
    return min((max(limit - used, 0) for limit, used in _address_limits()), default=math.inf)


def _address_limits() -> Iterator[tuple[int, int]]:
    """Each with what counts against it already."""
    if sys.platform == "linux":
        process = psutil.Process()
        memory = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                yield limit, used


def _group_limits() -> Iterator[int]:
    """Of the process's control group and all above it. In a container, the top folder is its own group's."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        if not controllers:  # version 2
            files = [_GROUPS / folder / "memory.max" for folder in (group, *group.parents)]
        elif "memory" in controllers.split(","):
            files = [_GROUPS / "memory" / folder / "memory.limit_in_bytes" for folder in (group, *group.parents)]
        else:
            continue
        texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
        yield from (int(text) for text in texts if text.isdecimal())  # without a limit it is "max"
