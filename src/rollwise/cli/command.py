"""What every command adds to click: flags for its settings, help by group, and errors that repeat no key."""

import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import click
from click.core import ParameterSource

from rollwise.cli.flags import flags_of
from rollwise.errors import RollwiseError, suggest
from rollwise.settings import NO_ADDRESS, Settings, is_address
from rollwise.settings.keys import type_at

_FLAG = re.compile(r"--[a-z][\w.-]*(=.*)?", re.DOTALL)


class Command(click.Command):
    """With `settings`, it has a flag for each but the `unread` ones, and its function gets those typed as `given`."""

    allow_extra_args = True  # click's own error would repeat them all

    def __init__(
        self, name: str, settings: type[Settings] = Settings, unread: Collection[str] = (), **arguments: Any
    ) -> None:
        super().__init__(name, **arguments)
        self.settings = settings
        self.unread = unread
        self.flags = [flag for flag in flags_of(settings) if flag.key not in unread]
        self.params = [*self.flags, *self.params]
        self.short_help = self.help  # or click would cut it in the list of commands
        self.context_settings["token_normalize_func"] = lambda flag: flag.replace("_", "-")
        self.folded_groups = sorted({flag.group for flag in self.flags if flag.hidden})
        if self.folded_groups:
            text = "Show this message, or the settings of one group, or all of them."
            optional: dict[str, Any] = {"is_flag": False, "flag_value": "", "metavar": "[GROUP|all]"}
            click.help_option("-h", "--help", help=text, callback=self._show_help, **optional)(self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self._check_no_value_is_missing(args)
        try:
            extra = super().parse_args(ctx, list(_with_own_settings_joined(args)))
        except click.NoSuchOption as error:
            if not self.flags:
                raise
            ctx.fail(self._unknown(error.option_name.lstrip("-").replace("-", "_")))
        if extra:
            ctx.fail(f"Unexpected argument '{extra[0]}'.")
        typed = {flag: ctx.params.pop(flag.name) for flag in self.flags}
        for name, value in ctx.params.items():
            if is_address(value):
                raise RollwiseError(f"{name}: {NO_ADDRESS}")
        if self.flags:
            given = [flag for flag in typed if ctx.get_parameter_source(flag.name) is ParameterSource.COMMANDLINE]
            ctx.params["given"] = {flag.key: flag.read(typed[flag]) for flag in given}
        return extra

    def _check_no_value_is_missing(self, args: list[str]) -> None:
        """After `--out $UNSET --resume`, click would write a new run to the folder `--resume`."""
        options = [option for option in self.params if isinstance(option, click.Option)]
        with_value = {each.opts[0] for each in options if not (each.is_flag or isinstance(each.flag_value, str))}
        for flag, following in itertools.pairwise(args):
            if flag.replace("_", "-") in with_value and _FLAG.fullmatch(following):
                raise RollwiseError(f"{flag} needs a value. For one that looks like a flag, write {flag}=VALUE.")

    def _unknown(self, key: str) -> str:
        return f"rollwise {self.name} does not read {key}." if key in self.unread else self.settings.unknown(key)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.folded_groups:
            with formatter.section(f"More settings, which `{ctx.command_path} --help GROUP` shows"):
                formatter.write_dl([(group, self._purpose(group)) for group in self.folded_groups])

    def _show_help(self, ctx: click.Context, _: click.Parameter, topic: str | None) -> None:
        if topic is None:
            return
        groups = sorted({flag.group for flag in self.flags if flag.group})
        if topic not in ("", "all", *groups):
            ctx.fail(f"There is no group of settings '{topic}'.{suggest(topic, groups)}")
        formatter = ctx.make_formatter()
        if topic in ("", "all"):
            self.format_help(ctx, formatter)
        for group in groups:
            if topic in (group, "all"):
                with formatter.section(group):
                    formatter.write_text(self._purpose(group))
                    formatter.write_dl([flag.help_row() for flag in self.flags if flag.group == group])
        print(formatter.getvalue(), end="")
        ctx.exit()

    def _purpose(self, group: str) -> str:
        return type_at(self.settings, (group,)).__doc__ or ""


def _with_own_settings_joined(args: list[str]) -> Iterator[str]:
    """Respell `--algorithm.NAME VALUE` as `--algorithm=NAME=VALUE`, since only a user's method knows its names."""
    words = deque(args)
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        if flag.startswith("--algorithm."):
            if not equals:
                value = words.popleft() if words and not words[0].startswith("--") else "true"
            name = flag.removeprefix("--algorithm.").replace("-", "_")
            word = f"--algorithm={name}={value}"
        yield word
