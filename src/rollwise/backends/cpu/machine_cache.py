"""Where start-up keeps what it has built or measured for this kind of processor."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import torch

from rollwise.tree import stream

FORMAT = 1


def cache_file(suffix: str, *inputs: object) -> Path:
    """A name for what follows from these inputs here. Machines that share a home folder get different ones."""
    processor = sorted(item for item in torch.cpu.get_capabilities().items() if not item[0].startswith("num_"))
    limits = torch.backends.cpu.get_cpu_capability(), os.environ.get("ONEDNN_MAX_CPU_ISA")
    return _folder() / f"{stream(FORMAT, repr(processor), repr(limits), torch.__version__, repr(inputs)):016x}{suffix}"


@functools.cache
def _folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rollwise"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="rollwise-"))
