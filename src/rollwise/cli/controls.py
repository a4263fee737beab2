"""`rollwise controls`"""

import json
from pathlib import Path
from typing import Annotated, Any

import click

from rollwise.cli.command import Command
from rollwise.cli.output import prints_to_stderr
from rollwise.config.config import Config, read_recipe
from rollwise.config.run import ControlSettings
from rollwise.data.settings import DataSettings
from rollwise.environments.settings import AgentSettings, SearchSettings
from rollwise.errors import RollwiseError
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.models.settings import EngineSettings
from rollwise.settings import Settings
from rollwise.settings.marks import Help, Names, OnResume, ReadBy

_SERVERS = {"vllm.urls", "vllm.command"}


class _Flags(Settings):
    controls: Annotated[ControlSettings, Help.COMMON] = ControlSettings()
    engine: EngineSettings = EngineSettings()
    dataset: DataSettings = DataSettings()
    vllm: VllmSettings = VllmSettings()
    agent: AgentSettings = AgentSettings()
    search: SearchSettings = SearchSettings()
    sandbox: SandboxSettings = SandboxSettings()


def _unread() -> set[str]:
    """The controls keep the run's own settings, but for those that may change and for files that may have moved."""
    changeable = Config.marked(OnResume).keys() | Config.marked(Names).keys()
    fixed = {key for key, _ in _Flags.leaves()} - changeable
    return fixed | _Flags.keys_with(ReadBy.LEARNER) | {"controls.enabled", "controls.brief", "vllm.ahead"}


@click.command("controls", Command, settings=_Flags, unread=_unread())
@click.argument("folder", type=Path, metavar="RUN", help="A finished run that has held-out problems.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(folder: Path, as_json: bool, given: dict[str, Any]) -> None:
    """Say whether a finished run learned, against the untrained model at its best."""
    if not (folder / "run.json").exists():
        raise RollwiseError(f"{folder} holds no run: it has no run.json.")
    recipe = read_recipe(folder / "config.yaml")
    if given.keys() & _SERVERS:  # other servers than the run's, or with null none
        recipe.pop("vllm", None)
        given = {key: value for key, value in given.items() if key not in _SERVERS or value}
    config = Config.build(given | {"controls.brief": False}, recipe)
    from rollwise.controls.command import control_finished_run

    if as_json:
        with prints_to_stderr():
            findings = control_finished_run(config)
        print(json.dumps(findings))
    else:
        control_finished_run(config)
