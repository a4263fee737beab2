"""From settings to a sandbox."""

from rollwise.execution.sandbox.base import Sandbox
from rollwise.execution.sandbox.local import LocalSandbox
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.execution.sandbox.unconfined import Unconfined


def choose_sandbox(settings: SandboxSettings) -> Sandbox:
    """Nothing starts until it runs a program. One kind never stands in for another."""
    if settings.url:
        from rollwise.execution.sandbox.fusion import SandboxFusion  # httpx is slow to import

        return SandboxFusion(settings)
    return Unconfined(settings) if settings.unconfined else LocalSandbox(settings)
