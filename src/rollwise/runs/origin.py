"""Whether a run can be taken up again from its folder, or only by the program that started it."""

import shlex
from pathlib import Path

from rollwise.config.config import FUNCTIONS, Config
from rollwise.plugins import is_loadable
from rollwise.settings.secrets import secrets_of


def given_in_python(config: Config) -> list[str]:
    """The settings that `config.yaml` cannot bring back: rows in memory, lambdas, partials and the like."""
    values = config.values() | {"reward": config.all_rewards}
    sources = {
        "data": [config.data],
        "mixture": [part.data for part in config.mixture.values()],
        "eval.data": list(config.eval.sets.values()) or [config.eval.data],
    }
    keys = [key for key, own in sources.items() if not all(isinstance(source, str | None) for source in own)]
    for key in FUNCTIONS:
        functions = values[key] if isinstance(values[key], list | tuple) else [values[key]]
        if any(callable(function) and not is_loadable(function) for function in functions):
            keys.append(key)
    if not all(isinstance(callback, str) for callback in config.callbacks):
        keys.append("callbacks")
    return keys


def how_to_resume(config: Config, folder: Path) -> str:
    if keys := given_in_python(config):
        return f"run your program with out={str(folder)!r} and resume=True, since its {keys[0]} came from Python."
    hidden = "".join(f" --{key.replace('_', '-')} ..." for key in secrets_of(config))
    return f"rollwise train {shlex.quote(str(folder / 'config.yaml'))} --resume{hidden}"
