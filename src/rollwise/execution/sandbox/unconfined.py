"""A plain child process, with limits on time, memory and output, and no other protection."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rollwise.execution.sandbox.base import Run, Sandbox, as_one_program, fill, read_run

_WALL_PER_CPU_SECOND = 3
_LAUNCH = """\
import resource, signal, sys
signal.setitimer(signal.ITIMER_PROF, {seconds})
signal.setitimer(signal.ITIMER_REAL, {wall} + 5)  # in case the trainer is killed
resource.setrlimit(resource.RLIMIT_FSIZE, ({output}, {output}))
if sys.platform == "linux":  # macOS has no such limit
    resource.setrlimit(resource.RLIMIT_AS, ({memory}, {memory}))
with open("main.py") as file:
    code = compile(file.read(), "main.py", "exec")
del file, resource, signal, sys
exec(code)
"""


def interpreter_environment() -> dict[str, str]:
    """A fixed hash seed keeps the order of sets, and so a verdict, the same from run to run."""
    libraries = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    return {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"} | libraries


class Unconfined(Sandbox):
    def _run(self, code: str, stdin: str, peer: str | None) -> Run:
        settings = self.settings
        wall = 1 + _WALL_PER_CPU_SECOND * settings.seconds
        launch = _LAUNCH.format(
            seconds=settings.seconds, wall=wall, output=settings.output_bytes, memory=settings.memory_bytes
        )
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rollwise-", ignore_cleanup_errors=True))
            Path(scratch, "main.py").write_text(as_one_program(code, peer), "utf-8", errors="replace")
            given, *outputs = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", launch],
                stdin=fill(given, stdin),
                stdout=outputs[0],
                stderr=outputs[1],
                cwd=scratch,
                env=interpreter_environment(),
                start_new_session=True,
            )
            try:
                timed_out = process.wait(wall) == -signal.SIGPROF
            except subprocess.TimeoutExpired:
                timed_out = True
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            return read_run(outputs, process.wait(), "time" if timed_out else None, settings.output_bytes)
