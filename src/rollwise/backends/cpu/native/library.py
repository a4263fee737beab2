"""Building the kernels, once for each processor, and calling them."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

import torch

from rollwise.backends.cpu.machine_cache import cache_file
from rollwise.backends.kv_cache import PAGE, KVShape

_FLAGS = (
    "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fwrapv "
    "-fopenmp -shared -fPIC"
)
_SIGNATURES = {  # how many pointers, integers and floats each takes, in this order
    "attend_pages": (10, 8, 2),
    "attend_tree": (7, 6, 1),
    "attend_tree_backward": (11, 7, 1),
    "convolve": (4, 5, 0),
    "convolve_backward": (6, 5, 0),
    "gate": (2, 3, 0),
    "gate_backward": (3, 3, 0),
    "int16_lines": (0, 1, 0),
    "multiply_few_rows": (4, 4, 0),
    "multiply_int16": (4, 6, 0),
    "norm": (3, 3, 1),
    "norm_backward": (5, 3, 1),
    "pack_int16": (2, 6, 0),
    "recur": (9, 6, 0),
    "recur_backward": (17, 6, 0),
    "rotate": (4, 5, 1),
}

Library = ctypes.CDLL


def compiled(shapes: Collection[KVShape]) -> Library | None:
    """For a model with these layers; or None, if they cannot serve it or cannot be built here."""
    built = _built_for(shapes)
    return built if isinstance(built, Library) else None


def build_failure(shapes: Collection[KVShape]) -> str | None:
    """Why they cannot be built here, for a model that they would serve."""
    built = _built_for(shapes)
    return built if isinstance(built, str) else None


def addresses(*tensors: torch.Tensor) -> list[int]:
    """A kernel would misread any other layout or type without a sign."""
    assert all(tensor.is_contiguous() and tensor.itemsize == 4 for tensor in tensors)
    return [tensor.data_ptr() for tensor in tensors]


def _built_for(shapes: Collection[KVShape]) -> Library | str | None:
    dim, *others = {dim for shape in shapes for dim in (shape.key_dim, shape.value_dim)}
    return None if others or dim % 8 else _build(dim, os.environ.get("CC") or "cc")


def _processor_flags() -> list[str]:
    match torch.backends.cpu.get_cpu_capability():
        case "AVX2":  # as it also is where ATEN_CPU_CAPABILITY says so
            return ["-mno-avx512f"]
        case "AVX512":  # a process has to ask Linux for AMX
            return ["-mprefer-vector-width=512", *["-DTILES"] * torch.cpu._init_amx()]
    return []


def _is_whole(library: Path) -> bool:
    """Loading a truncated library would end the process with SIGBUS."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library)
    except FileNotFoundError:
        return False


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


@functools.cache
def _build(dim: int, compiler: str) -> Library | str:
    """The library, or what went wrong."""
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    try:
        command = [*shlex.split(compiler), *_FLAGS.split(), f"-DPAGE={PAGE}", f"-DDIM={dim}"]
        command += _processor_flags()
        target = cache_file(".so", command, [source.read_bytes() for source in sources])
        if not _is_whole(target):
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # other ranks may be building it too
                units = [source for source in sources if source.suffix == ".c"]
                subprocess.run([*command, *units, "-o", f"{folder}/new.so", "-lm"], check=True, capture_output=True)
                Path(folder, "new.sha256").write_bytes(_digest(Path(folder, "new.so")))
                Path(folder, "new.so").replace(target)
                Path(folder, "new.sha256").replace(target.with_suffix(".sha256"))
        library = ctypes.CDLL(str(target))
    except subprocess.CalledProcessError as error:
        output = " ".join(error.stderr.decode(errors="replace").split())
        return f"{command[0]} ended with status {error.returncode}. {output:.300}".strip()
    except (OSError, ValueError) as error:
        return str(error)
    for name, (pointers, integers, floats) in _SIGNATURES.items():
        types = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
        getattr(library, name).argtypes = types
    return library
