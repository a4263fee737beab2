"""Errors that the user can act on."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class RollwiseError(Exception):
    """A fault in the input or the run. The message names the cause and, where there is one, the fix."""


@contextmanager
def blamed(place: str) -> Iterator[None]:
    """Put a place, such as a row, before the message of any error from within."""
    try:
        yield
    except RollwiseError as error:
        raise RollwiseError(f"{place}: {error}") from error


def check_format(path: object, found: object, known: int) -> None:
    if found != known:
        raise RollwiseError(f"{path} has format {found}, and this rollwise reads format {known}. Upgrade it.")


def suggest(word: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the nearest known word, or nothing where none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RollwiseError(
            f"This needs the package '{module}' ({error}). Install rollwise with its '{extra}' or 'all' extra."
        ) from error
