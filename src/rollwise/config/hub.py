"""Settings of the push to the Hub."""

from pydantic import Field

from rollwise.settings import Settings


class HubSettings(Settings):
    """Pushing the final model to the Hugging Face Hub."""

    repo: str | None = Field(None, pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")
    """Push the final model and its card to this repository, NAME or OWNER/NAME."""
    private: bool = True
    """Whether it is private, if it is new."""
