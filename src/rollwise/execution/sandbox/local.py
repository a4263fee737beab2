"""The sandbox on this machine: a pool of servers, each of which forks and confines one program at a time."""

import contextlib
import inspect
import json
import marshal
import os
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from rollwise.execution.sandbox.base import Run, Sandbox, SandboxUnavailable, fill, read_run
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.execution.sandbox.unconfined import interpreter_environment

_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_REFUSAL = (
    "Programs cannot be confined on this machine: {}. The sandbox needs Linux 5.13 or later with Landlock, and "
    "libseccomp. Give a SandboxFusion server in --sandbox.url, or, only where the machine holds nothing that a "
    "program could harm or leak, --sandbox.unconfined."
)


class LocalSandbox(Sandbox):
    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        self._lock = threading.Lock()
        self._servers: list[_Server] = []
        self._idle: list[_Server] = []

    def embedded(self, module: ModuleType) -> str:
        """As bytecode, since compiling it would take longer than most programs do."""
        code = compile(inspect.getsource(module), module.__name__, "exec", optimize=0)
        return f"import marshal\nexec(marshal.loads({marshal.dumps(code)!r}))"

    def close(self) -> None:
        with self._lock:
            servers = self._servers
            self._servers = []
            self._idle = []
        for server in servers:
            server.close()

    def _run(self, code: str, stdin: str, peer: str | None) -> Run:
        if sys.platform != "linux":
            raise SandboxUnavailable(_REFUSAL.format(f"it runs {sys.platform}"))
        texts = [code, stdin, "", "", *([] if peer is None else [peer, "", "", ""])]
        with contextlib.ExitStack() as stack:
            files = [fill(stack.enter_context(os.fdopen(os.memfd_create("program"), "w+b")), text) for text in texts]
            reply = self._ask(files)
            if "error" in reply:
                raise SandboxUnavailable(_REFUSAL.format(reply["error"]))
            return read_run([*files[2:4], *files[6:]], reply["status"], reply["limit"], self.settings.output_bytes)

    def _ask(self, files: Sequence[IO[bytes]]) -> dict[str, Any]:
        with self._lock:
            if not self._idle:
                self._servers.append(_Server(self.settings))
                self._idle.append(self._servers[-1])
            server = self._idle.pop()
        try:
            reply = server.ask(files)
        except BaseException:
            server.close()
            raise
        with self._lock:
            if server in self._servers:
                self._idle.append(server)
        return reply


class _Server:
    def __init__(self, settings: SandboxSettings) -> None:
        standard = Path(os.__file__).parent
        packages = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
        path = [str(standard), str(standard / "lib-dynload"), *packages]
        terms = {
            "seconds": settings.seconds,
            "memory": settings.memory_bytes,
            "output": settings.output_bytes,
            "temporary": tempfile.gettempdir(),
            "path": path,
            "readable": [*path, f"{sys.prefix}/lib", f"{sys.base_prefix}/lib", *_SYSTEM_LIBRARIES],
        }
        source = str(Path(__file__).parents[3])
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-SPB",
                    "-m",
                    "rollwise.execution.sandbox.server",
                    str(theirs.fileno()),
                    json.dumps(terms),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=interpreter_environment() | {"PYTHONPATH": os.pathsep.join([*path[:2], source])},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def ask(self, files: Sequence[IO[bytes]]) -> dict[str, Any]:
        reply = b""
        with contextlib.suppress(OSError):
            socket.send_fds(self._socket, [b"run"], [file.fileno() for file in files])
            reply = self._socket.recv(2**16)
        if not reply:
            raise SandboxUnavailable(
                "The sandbox's process has ended. If it left a message, that is on standard error."
            )
        return dict(json.loads(reply))

    def close(self) -> None:
        """At the end of its socket a server kills its programs, removes their files and exits."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.wait()
