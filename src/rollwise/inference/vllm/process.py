"""A vLLM server that rollwise starts, restarts and stops itself, on loopback."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import threading
from pathlib import Path
from typing import IO

from rollwise.errors import RollwiseError
from rollwise.inference.vllm.placement import Placement
from rollwise.inference.vllm.server import server_secret
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.models.sources import base_of

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM accepts as the largest
_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
_GRACE = 20  # seconds


def spare_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as spare:
        return int(spare.getsockname()[1])


class ServerProcess:
    def __init__(
        self, settings: VllmSettings, model: str, rank: int, trust_remote_code: bool, log: Path, placement: Placement
    ) -> None:
        port = spare_port("127.0.0.1")
        model = base_of(model)
        words = shlex.split(settings.command or "")
        self.url = f"http://127.0.0.1:{port}"
        self._log = log
        self._secret = server_secret(settings, self.url)
        self._copier: threading.Thread | None = None
        self._starts = settings.retries + 1
        at = words.index("serve") + 1 if "serve" in words else 0
        self._command = [*words[:at], model, *words[at:]] if at else [*words, "--model", model]
        self._command += ["--host", "127.0.0.1", "--port", str(port), "--logprobs-mode", "processed_logprobs"]
        self._command += ["--enable-sleep-mode"] * settings.sleep + ["--trust-remote-code"] * trust_remote_code
        self._command += ["--weight-transfer-config", '{"backend": "nccl"}'] * settings.nccl
        self._command += placement.flags
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS)}
        self._environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_MAX_STOP_STRINGS": "1024"}
        self._environment |= placement.environment
        if rank:
            self._command += ["--enable-lora", "--max-lora-rank", str(next((r for r in _RANKS if r >= rank), rank))]
            self._environment |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
        self._process: subprocess.Popen[bytes] | None = None
        self.has_served = False

    def keep_running(self) -> None:
        """Start it, or start it again. One that ends before it has ever answered would only end again."""
        if self._process and self._process.poll() is None:
            return
        self.close()
        if self._process and not (self.has_served and self._starts):
            end = self._log.read_text("utf-8", errors="replace").splitlines()[-12:]
            raise RollwiseError("\n".join([f"vLLM ended with status {self._process.returncode}. {self._log}:", *end]))
        self._starts -= 1
        try:
            self._log.touch()
            self._process = subprocess.Popen(
                self._command,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._environment,
                start_new_session=True,
            )
        except OSError as error:
            program = self._secret.scrub(self._command[0])
            raise RollwiseError(f"Cannot run vllm.command '{program}': {error.strerror}.") from None
        self._copier = threading.Thread(target=self._copy_to_log, args=[self._process.stdout], daemon=True)
        self._copier.start()

    def _copy_to_log(self, output: IO[bytes]) -> None:
        """vLLM prints its arguments, keys too. On a full disk the reading goes on, or the server would block."""
        with output:
            for line in output:
                with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as log:
                    log.write(self._secret.scrub(line.decode(errors="replace")))

    def close(self) -> None:
        """Ends its workers too, which hold the GPU."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if self._copier:
            self._copier.join(_GRACE)
