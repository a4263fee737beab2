"""What every retriever does."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Document:
    id: str
    title: str
    text: str

    @classmethod
    def of(cls, name: object, contents: str) -> Self:
        """From Search-R1's `contents`: a title in quotes, which stay, and a line break before the text."""
        title, newline, text = contents.partition("\n")
        return cls(str(name), title, text) if newline else cls(str(name), "", contents)


class SearchFailed(Exception):
    """One query got no answer. The episode goes on."""


class Retriever(ABC):
    fingerprint: str | None = None

    @abstractmethod
    def search(self, query: str) -> Future[list[Document]]:
        """The best passages, best first."""

    def close(self) -> None:  # noqa: B027 (most have nothing to end)
        """End its threads."""
