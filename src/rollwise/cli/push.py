"""`rollwise push`"""

import argparse
from pathlib import Path

from rollwise.cli.flags import add_flags, given
from rollwise.config.hub import HubSettings
from rollwise.errors import RollwiseError
from rollwise.settings import Settings


class _Flags(Settings):
    hub: HubSettings = HubSettings()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="A finished run.")
    parser.add_argument("--replace", action="store_true", help="Also replace weights that another run has pushed.")
    add_flags(parser, _Flags)


def run(args: argparse.Namespace) -> None:
    flags = given(args)
    _Flags.read(flags)
    from rollwise.integrations.hub.push import create_repo, push
    from rollwise.runs.folder import RunFolder

    folder = RunFolder(args.folder)
    if not folder.model.exists():
        raise RollwiseError(f"{folder.path} holds no finished run: it has no model/.")
    stored = {key: value for key, value in folder.stored_record()["config"].items() if key.startswith("hub.")}
    settings = _Flags.read(stored, flags).hub
    if not settings.repo:
        raise RollwiseError("Name the repository with --hub.repo OWNER/NAME.")
    print(f"The model is pushed: {push(folder, create_repo(settings), replace=args.replace)}")
