"""The command line, built with click. Each command is a module, which is imported only when it is called."""

import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

import click

from rollwise.errors import RollwiseError, suggest
from rollwise.settings.secrets import with_addresses_hidden
from rollwise.version import VERSION

COMMANDS = (
    "demo",
    "train",
    "eval",
    "controls",
    "data",
    "grade",
    "compare",
    "inspect",
    "report",
    "export",
    "push",
    "probe",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command:
        if name not in COMMANDS:
            raise click.UsageError(f"Unknown command '{name}'.{suggest(name, COMMANDS)}", ctx)
        command: click.Command = importlib.import_module(f"rollwise.cli.{name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, message="rollwise %(version)s")
def rollwise() -> None:
    """Reinforcement learning with verifiable rewards on language models."""


class _Warnings(logging.Handler):
    """Looks up `sys.stderr` for each record, since the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(f"warning: {record.getMessage()}", file=sys.stderr)


_WARNINGS = _Warnings(logging.WARNING)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. click's own `main` would give 1 for an interrupt and for a closed pipe."""
    logging.getLogger("rollwise").addHandler(_WARNINGS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character of the data
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with rollwise.make_context("rollwise", words or ["--help"]) as ctx:
            rollwise.invoke(ctx)
    except click.exceptions.Exit as done:  # after --help or --version
        return done.exit_code
    except click.UsageError as error:
        hint = f" See {error.ctx.command_path} --help." if error.ctx else ""
        print(f"error: {with_addresses_hidden(error.format_message())}{hint}", file=sys.stderr)
        return 2
    except RollwiseError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    except BrokenPipeError:  # `rollwise data ... | head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
