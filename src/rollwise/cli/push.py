"""`rollwise push`"""

from pathlib import Path
from typing import Annotated, Any

import click

from rollwise.cli.command import Command
from rollwise.config.run import HubSettings
from rollwise.errors import RollwiseError
from rollwise.settings import Settings
from rollwise.settings.marks import Help


class _Flags(Settings):
    hub: Annotated[HubSettings, Help.COMMON] = HubSettings()


@click.command("push", Command, settings=_Flags)
@click.argument("run", type=Path, help="A finished run.")
@click.option("--replace", is_flag=True, help="Also replace weights that another run has pushed.")
def command(run: Path, replace: bool, given: dict[str, Any]) -> None:
    """Push a finished run's model to the Hugging Face Hub, with a model card."""
    _Flags.read(given)
    from rollwise.integrations.hub.push import create_repo, push
    from rollwise.runs.folder import RunFolder

    folder = RunFolder(run)
    if not folder.model.exists():
        raise RollwiseError(f"{folder.path} holds no finished run: it has no model/.")
    stored = {key: value for key, value in folder.stored_record()["config"].items() if key.startswith("hub.")}
    settings = _Flags.read(stored, given).hub
    if not settings.repo:
        raise RollwiseError("Name the repository with --hub.repo OWNER/NAME.")
    print(f"The model is pushed: {push(folder, create_repo(settings), replace=replace)}")
