"""Where a model's programs run, and within which limits."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rollwise.settings import Settings
from rollwise.settings.limits import AMOUNT, PROCESSES, Limit
from rollwise.settings.secrets import Address


class SandboxSettings(Settings):
    """Where a model's programs run, and within which limits."""

    url: Address | None = None
    """The address of a SandboxFusion server, ending in /run_code. By default programs run on this machine."""
    unconfined: bool = False
    """Run programs without a sandbox. They can then do all that you can: read your keys, delete your files."""
    seconds: Annotated[PositiveFloat, Limit(AMOUNT)] = 6
    """The time for one run of a program, or for one SQL query."""
    memory_gb: Annotated[float, Limit(AMOUNT)] = Field(2, ge=0.125)
    """GiB of address space for each of its processes."""
    output_mb: float = Field(16, ge=0.01)
    """MiB that it may print, and as many that it may keep in files."""
    workers: Annotated[PositiveInt | None, Limit(PROCESSES)] = None
    """Answers that are checked at once; by default as many as there are cores, up to 16."""

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * 2**30)

    @property
    def output_bytes(self) -> int:
        return int(self.output_mb * 2**20)

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.url and self.unconfined:
            raise ValueError("give either sandbox.url or sandbox.unconfined, not both.")
        return self
