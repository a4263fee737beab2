"""`rollwise controls`"""

import argparse
import json
from pathlib import Path

from rollwise.cli.flags import add_flags, given
from rollwise.cli.output import prints_to_stderr
from rollwise.config.config import Config, read_recipe
from rollwise.config.controls import ControlEffort
from rollwise.data.settings import DataSettings
from rollwise.environments.settings import AgentSettings, SearchSettings
from rollwise.errors import RollwiseError
from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.models.settings import EngineSettings

_SERVERS = {"vllm.urls", "vllm.command"}


class _Flags(ControlEffort):
    engine: EngineSettings = EngineSettings()
    dataset: DataSettings = DataSettings()
    vllm: VllmSettings = VllmSettings()
    agent: AgentSettings = AgentSettings()
    search: SearchSettings = SearchSettings()
    sandbox: SandboxSettings = SandboxSettings()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="A finished run that has held-out problems.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_flags(parser, _Flags)


def run(args: argparse.Namespace) -> None:
    flags = given(args)
    ControlEffort.read({key: value for key, value in flags.items() if "." not in key})
    if not (args.folder / "run.json").exists():
        raise RollwiseError(f"{args.folder} holds no run: it has no run.json.")
    settings = {key if "." in key else f"controls.{key}": value for key, value in flags.items()}
    recipe = read_recipe(args.folder / "config.yaml")
    if settings.keys() & _SERVERS:  # other servers than the run's, or with null none
        recipe.pop("vllm", None)
        settings = {key: value for key, value in settings.items() if key not in _SERVERS or value}
    config = Config.build(settings, recipe)
    from rollwise.controls.command import control_finished_run

    if args.json:
        with prints_to_stderr():
            findings = control_finished_run(config)
        print(json.dumps(findings))
    else:
        control_finished_run(config)
