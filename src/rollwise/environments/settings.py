"""Settings of agents. One of search.corpus, search.url, agent.tools and agent.environment makes a run an agent's."""

import operator
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rollwise.settings import Function, Functions, Place, Settings

ENVIRONMENTS = ("search.corpus", "search.url", "agent.tools", "agent.environment")


class AgentSettings(Settings):
    tools: Functions = Field([])
    """Python functions that the model may call through its chat template, each as FILE.py:FUNCTION."""
    environment: Function | None = None
    """FILE.py:FUNCTION(problem, turns), which returns the text to append, or None to end the episode."""
    stop: str | None = Field(None, min_length=1)
    """Text that ends a turn for agent.environment, besides the model's stop token."""
    turns: PositiveInt = 4
    """The most turns in an episode. max_tokens limits all that the policy writes in them together."""
    observation_tokens: PositiveInt = 500
    """What is appended after a turn is cut to this length."""
    timeout: PositiveFloat = 30
    """Seconds for one call of a tool, the environment or the retriever."""
    concurrency: PositiveInt = 16
    """Calls that may run at once, each in a thread."""

    @model_validator(mode="after")
    def _stop_is_read(self) -> Self:
        if self.stop and self.environment is None:
            raise ValueError("agent.stop ends the turns of agent.environment, and there is none.")
        return self


class SearchSettings(Settings):
    corpus: Place | None = None
    """A file of passages, which BM25 searches."""
    url: str | None = Field(None, pattern=r"^https?://[^@\s]+$")
    """Or the address of a Search-R1 retriever, ending in /retrieve."""
    top_k: NonNegativeInt = 3
    """Passages for each search. 0 finds nothing, which shows how much the model knows without."""
    batch: PositiveInt = 64
    """The most queries in one request to search.url."""
    retries: NonNegativeInt = 3
    """How often a failed request is repeated."""
    instruction: str = (
        "Answer the question. You may reason between <think> and </think>. To look something up, write "
        "<search> your query </search>, and passages will follow between <information> and </information>. "
        "End with a short answer between <answer> and </answer>.\nQuestion: {question}"
    )
    """Put around {question} in prompts that do not mention <search> themselves."""

    @model_validator(mode="after")
    def _has_question(self) -> Self:
        if "{question}" not in self.instruction:
            raise ValueError("search.instruction must contain {question}.")
        return self


class EnvironmentSettings(Settings):
    """The part that training and evaluation share."""

    agent: AgentSettings = AgentSettings()
    search: SearchSettings = SearchSettings()

    @property
    def environments(self) -> list[str]:
        return [key for key in ENVIRONMENTS if operator.attrgetter(key)(self)]

    @property
    def observed_tokens(self) -> int:
        """The most that the environment appends in one episode."""
        return (self.agent.turns - 1) * self.agent.observation_tokens if self.environments else 0

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        chosen = self.environments
        if len(chosen) > 1:
            raise ValueError(f"An agent has one environment, so give either {' or '.join(chosen)}.")
        if (idle := self.search.model_dump(exclude_defaults=True)) and not (self.search.corpus or self.search.url):
            raise ValueError(f"search.{next(iter(idle))} needs search.corpus or search.url.")
        if (idle := self.agent.model_dump(exclude_defaults=True)) and not chosen:
            raise ValueError(f"agent.{next(iter(idle))} needs agent.tools, agent.environment or a search to act on.")
        return self
