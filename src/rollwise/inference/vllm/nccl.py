"""Weights from the learner's GPU straight to a server's, by vLLM's own NCCL transfer."""

import importlib
import socket
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import httpx
import torch

from rollwise.backends.base import Policy
from rollwise.errors import RollwiseError
from rollwise.inference.vllm.process import spare_port
from rollwise.inference.vllm.server import Server


def check_nccl(device: torch.device) -> None:
    if device.type != "cuda":
        raise RollwiseError(f"vllm.nccl needs the learner on CUDA, and it is on {device.type}. Unset it.")
    _vllm("nccl_engine")


class Broadcast:
    """There is one NCCL group for each server, so that one can restart alone."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._groups: dict[Server, Any] = {}
        self._lock = threading.Lock()  # two groups that use one GPU at once can deadlock

    def __call__(self, server: Server, restarted: bool) -> None:
        device = self._policy.device
        with self._lock, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            if restarted or server not in self._groups:
                self._groups[server] = self._join(server)
            self._groups[server].send_weights()

    def _join(self, server: Server) -> Any:
        nccl = _vllm("nccl_engine")
        url = httpx.URL(server.url)
        workers = server.send("GET", "/get_world_size").json()["world_size"]
        with socket.create_connection((url.host, url.port or {"http": 80, "https": 443}[url.scheme])) as probe:
            host = probe.getsockname()[0]  # this machine, as the server reaches it
        return nccl.NCCLTrainerWeightTransferEngine.trainer_init(
            nccl.NCCLTrainerInitInfo(host, spare_port(host), workers + 1, rank=0),
            client=_Routes(server),
            source=_vllm("base").ModuleSource(_Checkpoint(self._policy)),
        )


@dataclass(frozen=True)
class _Checkpoint:
    """All that vLLM's sender reads of a model. It gets the checkpoint that the server started from, with new values."""

    policy: Policy

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        policy = self.policy
        for name, tensor in policy.original.tensors(policy.model, dtype=policy.dtype):
            yield name, tensor.to(policy.device).contiguous()


@dataclass(frozen=True)
class _Routes:
    """The client that vLLM's sender drives. Its own would send no API key."""

    server: Server

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.server.send("POST", "/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self.server.send("POST", "/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.server.send("POST", "/update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self.server.send("POST", "/finish_weight_update")


def _vllm(module: str) -> Any:
    try:
        return importlib.import_module(f"vllm.distributed.weight_transfer.{module}")
    except ImportError as error:
        raise RollwiseError(
            f"vllm.nccl needs the servers' release of vLLM in this environment too: {error}."
        ) from error
