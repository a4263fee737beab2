"""Settings that may hold a key or a password. Their fields say so, by the types `Address` and `Command`.

The settings keep the real text, for the one client that uses it. All else gets `Secret.shown`.
"""

import itertools
import logging
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from pydantic import AfterValidator, SecretStr

from rollwise.errors import RollwiseError

if TYPE_CHECKING:
    from rollwise.settings import Settings

HIDDEN = "<hidden>"

_ADDRESS = re.compile(r"(?P<scheme>\w+://)(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)")
_KNOWN_ROUTE = re.compile(r"(.*?)((?:/(?:retrieve|run_code|v1))?/?)")
_SECRET_NAME = re.compile(r"(?i)(keys?|token|secrets?|pass(word|wd)?|auth(orization)?|credentials?|headers?|bearer)$")
_FLAG = re.compile(r"--[a-z][a-z0-9_.-]*|-[a-z]{1,4}")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=[^=].*")
_PLAIN_WORD = re.compile(r"(?!sk-|hf_)[a-z]{1,12}\d{0,2}([_./-]([a-z]{1,12}\d{0,2}|\d{1,2}))*")  # such as bfloat16
_PATH = re.compile(r"[.~]{0,2}/[\w./@+-]*")
_NUMBER = re.compile(r"[\d.,:]{1,12}[kKmMG]?")
_SMALL_NUMBERS = re.compile(r"\d{1,2}(,\d{1,2})*")  # such as GPUs
_LAUNCHER = re.compile(r"(/[\w./@+-]*/)?(env|python[\d.]*|run|serve)")
_VLLM = re.compile(r"([\w./@+~-]*/)?vllm|vllm(\.[a-z_]+)+")
_VLLM_CHOICE = re.compile(r"--[a-z_-]*(backend|config|dtype|format|host|impl|level|mode|parser|policy|quantization)")
_SHORTEST_KEY = 8
_SHORTEST_PIECE = 4  # shorter ones, such as the 3 of `?k=3`, occur in any text
_CLIENT_LOGGERS = ("httpx", "websockets.client")


@dataclass(frozen=True, repr=False)
class Secret:
    shown: str
    """The text, with HIDDEN for whatever may be secret."""
    pieces: frozenset[str]
    """What that leaves out."""

    @classmethod
    def of_address(cls, url: str) -> Self:
        """Any part but the host, the port and the protocol's own route may be a key."""
        if (parts := _ADDRESS.fullmatch(url)) is None:
            return cls(HIDDEN, frozenset([url]))
        route = _KNOWN_ROUTE.fullmatch(parts["path"])
        assert route is not None
        user = f"{HIDDEN}@" if parts["user"] else ""
        folder = f"/{HIDDEN}" if route[1] else ""
        query = f"?{HIDDEN}" if parts["query"] else ""
        values = [pair.partition("=")[2] or pair for pair in re.split("[&#]", parts["query"].removeprefix("?"))]
        pieces = [*(parts["user"] or "").split(":", 1), *route[1].split("/"), *values]
        return cls(f"{parts['scheme']}{user}{parts['host']}{folder}{route[2]}{query}", frozenset(pieces))

    @classmethod
    def of_command(cls, command: str) -> Self:
        """Only the program, the names of flags and variables, and values that are known to be harmless stay."""
        shown: list[str] = []
        pieces = set()
        is_vllms = False
        for prefix, name, value in _arguments(command):
            is_program = not (shown or prefix) and _PLAIN_WORD.fullmatch(value)
            if is_program or not value or _is_harmless(name, value, is_vllms):
                shown.append(prefix + value)
                is_vllms |= not prefix and bool(_VLLM.fullmatch(value))
            else:
                shown.append(prefix + HIDDEN)
                pieces |= {value, *_keys_within(value)}
        return cls(" ".join(shown) if pieces else command, frozenset(pieces))

    def scrub(self, text: str) -> str:
        """For what a library or a server says, which may quote what it was given."""
        spellings = {
            spelling
            for piece in self.pieces
            for spelling in (piece, unquote(piece), unquote_plus(piece), quote(piece, safe=""), _as_sent(piece))
            if len(piece) >= _SHORTEST_PIECE
        }
        longest_first = sorted(spellings, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), HIDDEN, text) if spellings else text

    def keep_from_logs(self) -> None:
        """HTTP clients log each request's address, which shows in a program that has switched logging on."""
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (scrubbed := self.scrub(message)) != message:
            record.msg = scrubbed
            record.args = ()
        return True


def _is_harmless(name: str, value: str, is_vllms: bool) -> bool:
    """The arguments of a program that starts vLLM, such as `sshpass -p`, may mean anything."""
    if _SECRET_NAME.search(name):
        return False
    harmless = [_SMALL_NUMBERS, _LAUNCHER, _VLLM]
    if is_vllms:
        harmless += [_NUMBER, _PATH]
    elif not name:  # such as a script
        harmless.append(_PATH)
    if is_vllms and _VLLM_CHOICE.fullmatch(name):
        harmless.append(_PLAIN_WORD)
    return any(pattern.fullmatch(value) for pattern in harmless)


def _keys_within(text: str) -> Iterator[str]:
    """Of JSON, an address or a command for a shell, the words that a server may quote alone."""
    words = re.findall(r"[\w.+~%-]+", text)
    for before, word in itertools.pairwise(["", *words]):
        is_plain = any(pattern.fullmatch(word) for pattern in (_PLAIN_WORD, _NUMBER, _FLAG))
        if (len(word) >= _SHORTEST_KEY and not is_plain) or _SECRET_NAME.search(before):
            yield word


def _as_sent(piece: str) -> str:
    return quote(piece, safe="%!$&'()*+,/:;=?@[\\]^`{|}")


def _arguments(command: str) -> Iterator[tuple[str, str, str]]:
    """Each word as its `--flag` or `NAME=`, the flag or name that its value belongs to, and that value."""
    flag = ""
    for word in shlex.split(command):
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flag = name
            yield name + equals, name, value
        elif _VARIABLE.fullmatch(word) and not _SECRET_NAME.search(flag):
            yield name + equals, name, value
        else:
            yield "", flag, word


def argument_of(command: str, *names: str) -> str | None:
    """The first value that a command gives to a flag or a variable with one of these names."""
    return next((value for _, name, value in _arguments(command) if name in names and value), None)


def with_addresses_hidden(text: str) -> str:
    """For a message that may quote an address which is no setting's."""
    return re.sub(r"\w+://[^\s'\"]+", lambda found: Secret.of_address(found[0]).shown, text)


def with_route(url: str, route: str) -> str:
    """The route goes at the end of the address's path, and their queries are joined."""
    parts = urlsplit(url)
    path, _, query = route.partition("?")
    return parts._replace(
        path=parts.path.rstrip("/") + path, query="&".join(filter(None, [query, parts.query]))
    ).geturl()


def _check_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]\S*", url):
        raise ValueError("give an address that starts with http:// or https://, and has no spaces.")
    try:
        urlsplit(url).port  # noqa: B018
    except ValueError:
        raise ValueError("its host or port is malformed. In a password, write / ? # as %2F %3F %23.") from None
    return url


def _check_command(command: str) -> str:
    if not shlex.split(command):
        raise ValueError("give a command.")
    return command


@dataclass(frozen=True)
class MayHoldSecret:
    """Marks a field's type, and says how to find the secret in its text."""

    find: Callable[[str], Secret]


Address = Annotated[str, AfterValidator(_check_address), MayHoldSecret(Secret.of_address)]
Command = Annotated[str, AfterValidator(_check_command), MayHoldSecret(Secret.of_command)]


def without_secrets(settings: "type[Settings]", values: Mapping[str, Any]) -> dict[str, Any]:
    """Values under dotted keys, as they may be stored and shown."""
    marks = settings.marked(MayHoldSecret)
    return {key: _hidden(value, marks.get(key)) for key, value in values.items()}


def _hidden(value: Any, mark: MayHoldSecret | None) -> Any:
    if isinstance(value, SecretStr):  # a setting of the user's own method
        return HIDDEN
    if type(value) is dict:
        return {name: _hidden(item, mark) for name, item in value.items()}
    if type(value) is list:
        return [_hidden(item, mark) for item in value]
    return mark.find(value).shown if mark and isinstance(value, str) else value


def secrets_of(config: "Settings") -> dict[str, str | list[str]]:
    """The real values of the settings that are stored with something hidden."""
    values = config.values()
    shown = without_secrets(type(config), values)
    marked = {key: values[key] for key in config.marked(MayHoldSecret) if values[key] != shown[key]}
    return marked | {key: secret.get_secret_value() for key, secret in _secret_strings(values)}


def _secret_strings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, SecretStr]]:
    for key, value in values.items():
        if isinstance(value, SecretStr):
            yield f"{prefix}{key}", value
        elif type(value) is dict:
            yield from _secret_strings(value, f"{prefix}{key}.")


def secret_flags(config: "Settings") -> list[str]:
    """What a process needs besides the stored settings. They are for its memory, not for a real command line."""
    flags = []
    for key, value in secrets_of(config).items():
        is_yaml = key.startswith("algorithm.")
        flags += [f"--{key}={_quoted(item) if is_yaml else item}" for item in _items(value)]
    return flags


def check_secrets(config: "Settings") -> None:
    """Refuse settings that were read from where their secrets are hidden."""
    values = config.values()
    given = {key: values[key] for key in config.marked(MayHoldSecret) if values[key]} | secrets_of(config)
    lacking = {key: item for key, value in given.items() for item in _items(value) if HIDDEN in item}
    if lacking:
        stored = ", ".join(
            f"{key} is stored as {item!r}" for key, item in without_secrets(type(config), lacking).items()
        )
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in lacking)
        raise RollwiseError(f"A run stores nothing that may be a key, so {stored}. Give {flags} again, in full.")


def _items(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
