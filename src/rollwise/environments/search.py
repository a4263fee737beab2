"""Search-R1's protocol: <search>, <information> and <answer> in one running text, over any retriever."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Self

from rollwise.data.messages import content_text, prompt_text
from rollwise.data.problem import Message, Problem
from rollwise.environments.base import Episode, Stateless, waited
from rollwise.environments.encoding import Encoder
from rollwise.environments.settings import AgentSettings, SearchSettings
from rollwise.settings.backslashes import with_line_breaks
from rollwise.tree import Observation

_ACTION = re.compile(r"<(search|answer)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_REMINDER = "\nThat was neither a search nor an answer. Write <search> a query </search> or <answer> it </answer>.\n"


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


class Search(Stateless):
    stop = ("</search>", "</answer>")

    def __init__(self, settings: AgentSettings, search: SearchSettings, retriever: Retriever, tokenizer: Any) -> None:
        super().__init__(settings)
        self._instruction = with_line_breaks(search.instruction)
        self._retriever = retriever
        self._encoder = Encoder(tokenizer, settings.observation_tokens)
        self.fingerprint = retriever.fingerprint

    def introduce(self, problem: Problem) -> Problem:
        prompt = problem.prompt
        if "<search>" in prompt_text(prompt):
            return problem
        if isinstance(prompt, str):
            return replace(problem, prompt=self._instruction.replace("{question}", prompt))
        last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
        asked = prompt[last] | {"content": self._instruction.replace("{question}", content_text(prompt[last]))}
        return replace(problem, prompt=[*prompt[:last], asked, *prompt[last + 1 :]])

    async def act(self, episode: Episode, turns: Sequence[str], stop_token: str) -> Observation | None:
        action = _ACTION.search(turns[-1])
        said = {"role": "assistant", "content": turns[-1]}
        if action and action[1] == "answer":
            return None
        if not action or not (query := action[2].strip()):
            return Observation(self._encoder.encode(_REMINDER), [said, {"role": "tool", "content": _REMINDER}])
        try:
            found = await waited(self._retriever.search(query))
        except SearchFailed:
            return replace(self._information(said, "The search failed."), failures=1, outage=True)
        text = "".join(f"Doc {i}(Title: {doc.title}) {doc.text}\n" for i, doc in enumerate(found, 1))
        return replace(self._information(said, text), facts=frozenset(document.id for document in found))

    def close(self) -> None:
        self._retriever.close()
        super().close()

    def _information(self, said: Message, text: str) -> Observation:
        tokens, (shown,) = self._encoder([text.strip()], lambda it: f"\n\n<information>{it[0]}</information>\n\n")
        return Observation(tokens, [said, {"role": "tool", "content": shown}], calls=1)
