"""The embedded retriever: BM25 over a corpus file, indexed in memory at start-up."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from rollwise.data.columns import Row, find_column, is_blank
from rollwise.data.files import read_rows
from rollwise.data.generated import task_function, tasks_with
from rollwise.data.settings import DataSettings
from rollwise.environments.search import Document, Retriever
from rollwise.errors import RollwiseError, import_extra

# Scripts without spaces are indexed character by character.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


class Bm25(Retriever):
    """It answers at once, in the caller's thread, so a run that uses it repeats bit for bit."""

    def __init__(self, corpus: str, top_k: int) -> None:
        self._index = import_extra("bm25s", "search").BM25()
        self._top_k = top_k
        logging.getLogger("bm25s").setLevel(logging.WARNING)
        self._documents = list(read_corpus(corpus))
        words = [_words(f"{document.title} {document.text}") for document in self._documents]
        if not any(words):
            raise RollwiseError(f"search.corpus {corpus} has no passages.")
        self._index.index(words, show_progress=False)
        digest = hashlib.sha256()
        for document in self._documents:
            digest.update(f"{document!a}".encode())
        self.fingerprint = digest.hexdigest()[:16]

    def search(self, query: str) -> Future[list[Document]]:
        known = [word for word in _words(query) if word in self._index.vocab_dict]
        scores = self._index.get_scores(known) if known else np.zeros(0)
        matching = np.flatnonzero(scores > 0)
        best = matching[np.argsort(-scores[matching], kind="stable")[: self._top_k]]
        found: Future[list[Document]] = Future()
        found.set_result([self._documents[index] for index in best])
        return found


def read_corpus(source: str) -> Iterator[Document]:
    """Rows with `contents`, or with `text` and perhaps `title`; or one JSON object from titles to their text."""
    rows: Iterable[tuple[str, Row]]
    scheme, _, task = source.partition(":")
    if scheme == "generated" and task in tasks_with("corpus"):
        rows = ((source, row) for row in task_function(task, "corpus")())
    else:
        rows = _by_title(Path(source)) or read_rows(Path(source), DataSettings())
    for number, (where, row) in enumerate(rows):
        if not all(map(is_blank, row.values())):
            yield _document(number, where, row)


def _document(number: int, where: str, row: Row) -> Document:
    contents, text, title = (row.get(find_column(name, row) or "") for name in ("contents", "text", "title"))
    if not is_blank(contents):
        return Document.of(number, str(contents))
    if is_blank(text):
        filled = ", ".join(str(name) for name, value in row.items() if not is_blank(value))
        raise RollwiseError(f"{where}: a passage needs 'contents' or 'text'. This has {filled}, and nothing else.")
    text = "".join(map(str, text)) if isinstance(text, list) else str(text)
    return Document(str(number), "" if is_blank(title) else f'"{title}"', text)


def _by_title(path: Path) -> list[tuple[str, Row]]:
    try:
        whole = json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else None
    except (OSError, ValueError, RecursionError):
        return []  # the reader of rows says what is wrong
    if not isinstance(whole, dict) or whole.keys() & {"contents", "text"}:
        return []
    parts = (part for text in whole.values() for part in (text if isinstance(text, list) else [text]))
    texts = whole.items() if all(isinstance(part, str) for part in parts) else ()
    return [(f"{path.name}, {title!r}", {"title": title, "text": text}) for title, text in texts]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
