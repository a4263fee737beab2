"""Settings of sampling on vLLM."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rollwise.settings import Place, Settings
from rollwise.settings.limits import AMOUNT, GROUP, Limit
from rollwise.settings.secrets import Address, Command


class ServerSettings(Settings):
    """Sampling on vLLM."""

    urls: list[Address] = Field([])
    """Sample on these servers, each as http://HOST:PORT. An API key is read from VLLM_API_KEY."""
    command: Command | None = None
    """Or start one on loopback with this command, such as 'vllm serve --max-model-len 4096', and stop it after."""
    folder: Place | None = None
    """Where weights are handed over. The servers must see it under the same path; by default `out`."""
    concurrency: Annotated[PositiveInt, Limit(GROUP)] = 256
    """Requests in flight on each server."""
    timeout: Annotated[PositiveFloat, Limit(AMOUNT)] = 600
    """Seconds for one request; and for a server to start, or to come back."""
    retries: NonNegativeInt = 3
    """How often a failed request is repeated."""

    @property
    def used(self) -> bool:
        return bool(self.urls or self.command)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.urls and self.command:
            raise ValueError("give either vllm.urls or vllm.command, not both.")
        if not self.used and (idle := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"vllm.{next(iter(idle))} needs vllm.urls or vllm.command.")
        return self


class VllmSettings(ServerSettings):
    """Sampling on vLLM, and how it gets the new weights."""

    sleep: bool = False
    """Have the servers share the learner's GPUs, and free their memory while it works."""
    ahead: bool = False
    """Sample the next batch while learning from this one. Answers are then one step stale."""
    nccl: bool = False
    """Send whole weights from GPU to GPU, instead of through a folder. It needs vLLM installed here too."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sleep and self.ahead:
            raise ValueError("a server cannot both sleep and sample ahead while the learner works.")
        if self.nccl and (clash := [name for name in ("sleep", "ahead", "folder") if getattr(self, name)]):
            raise ValueError(f"vllm.nccl sends the live weights to other GPUs, which rules out vllm.{clash[0]}.")
        return self
