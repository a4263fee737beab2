"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from rollwise.errors import RollwiseError, suggest
from rollwise.settings import NO_ADDRESS, is_address
from rollwise.settings.secrets import with_addresses_hidden

COMMANDS = {
    "demo": "Train a small model on the CPU in a few minutes, and show what it learned.",
    "train": "Train a model.",
    "eval": "Measure a model's accuracy on data or on named benchmarks.",
    "controls": "Say whether a finished run learned, against the untrained model at its best.",
    "data": "Show a data set as the model will see it.",
    "grade": "Score a file of responses.",
    "compare": "Compare methods at one budget, over seeds.",
    "report": "Write the HTML report of a run or a study.",
    "export": "Turn a run or a checkpoint into a model folder or an adapter.",
    "push": "Push a finished run's model to the Hugging Face Hub, with a model card.",
    "probe": "Measure how GraphPO would merge states on your data, without training.",
}


class _Warnings(logging.Handler):
    """Looks up `sys.stderr` for each record, since the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(f"warning: {record.getMessage()}", file=sys.stderr)


_WARNINGS = _Warnings(logging.WARNING)


def main(argv: Sequence[str] | None = None) -> int:
    logging.getLogger("rollwise").addHandler(_WARNINGS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character of the data
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        return int(args.run(args) or 0)
    except RollwiseError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    except BrokenPipeError:  # `rollwise data ... | head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rollwise", description="Reinforcement learning with verifiable rewards on language models."
    )
    parser.add_argument("--version", action="version", version=f"rollwise {version('rollwise')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, formatter_class=_ShortUsage
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"rollwise.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise RollwiseError(f"Unknown command '{argv[0]}'.{suggest(argv[0], COMMANDS)}")
    args, rest = parser.parse_known_args(list(normalise(argv)) or ["--help"])
    if rest and rest[0].startswith("--") and hasattr(args, "settings"):
        raise RollwiseError(args.settings.unknown(rest[0][2:].partition("=")[0].replace("-", "_")))
    if rest:
        raise RollwiseError(f"Unexpected argument '{with_addresses_hidden(rest[0])}'. See rollwise {argv[0]} --help.")
    for name, value in vars(args).items():
        if is_address(value) and not name.startswith("setting:"):
            raise RollwiseError(f"{name}: {NO_ADDRESS}")
    return args


def normalise(argv: Sequence[str]) -> Iterator[str]:
    """Respell `--max_tokens` as `--max-tokens`, and `--algorithm.NAME VALUE` as `--algorithm=NAME=VALUE`."""
    words = deque(argv)
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        if flag.startswith("--algorithm."):  # the parser cannot know the names of a user's own settings
            if not equals:
                value = words.popleft() if words and not words[0].startswith("--") else "true"
            name = flag.removeprefix("--algorithm.").replace("-", "_")
            word = f"--algorithm={name}={value}"
        elif flag.startswith("--") and " " not in flag:
            word = flag.replace("_", "-") + equals + value
        yield word


class _ShortUsage(argparse.HelpFormatter):
    """Keeps a hundred flags out of the usage line."""

    def add_usage(self, usage, actions, groups, prefix=None):  # type: ignore[no-untyped-def]
        others = [action for action in actions if not action.dest.startswith("setting:")]
        super().add_usage(usage, others, groups, prefix)
