"""Settings of agents. One of `ENVIRONMENTS` makes a run an agent's."""

import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rollwise.execution.sandbox.settings import SandboxSettings
from rollwise.settings import Function, Functions, Place, Settings
from rollwise.settings.backslashes import with_line_breaks
from rollwise.settings.limits import AMOUNT, GROUP, TOKENS, Limit
from rollwise.settings.marks import ByContent, Needs, OnResume, Text
from rollwise.settings.secrets import Address

_STATEFUL = ("agent.factory", "agent.dialogue", "agent.openenv")
ENVIRONMENTS = ("search.corpus", "search.url", "agent.tools", "agent.environment", *_STATEFUL, "agent.program")
_FOR_PROGRAMS = {"turns": 32, "concurrency": 128}


class AgentSettings(Settings):
    """Tools and environments, for episodes of several turns."""

    program: Function | None = None
    """FILE.py:FUNCTION(base_url, api_key, **row), an agent that calls the policy through OpenAI's chat completions. It
    returns its reward, or None to let the run's rewards judge its last reply."""
    tools: Functions = Field([])
    """Python functions that the model may call through its chat template, each as FILE.py:FUNCTION; or
    `python`, which runs a program in the sandbox."""
    environment: Function | None = None
    """FILE.py:FUNCTION(problem, turns), which returns the text to append, messages, or None to end the episode."""
    factory: Function | None = None
    """FILE.py:CLASS, as TRL's environment_factory. Each episode has an instance, whose public methods are tools."""
    dialogue: Function | None = None
    """FILE.py:CLASS with reset(**row) and step(turn). Each episode has an instance, which answers in messages."""
    openenv: Annotated[Address | None, OnResume.FREE] = None
    """The address of an OpenEnv server. Each episode has a session."""
    branch: Annotated[Literal["replay", "copy"], Needs("graph.enabled")] = "replay"
    """How an episode's state reaches a second branch of a graph: by repeating its turns, or by copy.deepcopy."""
    stop: Annotated[str | None, Text.PROSE] = Field(None, min_length=1)
    """Text that ends a turn for agent.environment, .dialogue or .openenv, besides the model's stop token."""
    turns: Annotated[PositiveInt, Limit(GROUP)] = 4
    """The most turns in an episode. max_tokens limits all that the policy writes in them together. For
    agent.program, the most calls, and by default 32."""
    observation_tokens: Annotated[PositiveInt, Limit(TOKENS)] = 500
    """What is appended after a turn is cut to this length."""
    timeout: Annotated[PositiveFloat, Limit(AMOUNT), OnResume.FREE] = 30
    """Seconds for one call of a tool, the environment or the retriever; for agent.program, between two calls."""
    concurrency: Annotated[PositiveInt, Limit(GROUP), OnResume.FREE] = 16
    """Calls that may run at once, each in a thread. With state, also the episodes that are evaluated at once. For
    agent.program, the episodes that run at once, and by default 128."""

    @property
    def stops(self) -> list[str]:
        return [with_line_breaks(self.stop)] if self.stop else []

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_programs(cls, given: Any) -> Any:
        return {**_FOR_PROGRAMS, **given} if isinstance(given, Mapping) and given.get("program") else given

    @model_validator(mode="after")
    def _all_are_read(self) -> Self:
        if self.program and "observation_tokens" in self.model_dump(exclude_defaults=True):
            raise ValueError("agent.observation_tokens does not apply to agent.program, whose messages are never cut.")
        if self.stop and not (self.environment or self.dialogue or self.openenv):
            raise ValueError(
                "agent.stop ends the turns of agent.environment, .dialogue or .openenv, and there is none."
            )
        if self.branch == "copy" and not (self.factory or self.dialogue):
            raise ValueError("agent.branch copy is for the instances of agent.factory or agent.dialogue.")
        return self


class SearchSettings(Settings):
    """A search agent's retriever."""

    corpus: Annotated[Place | None, ByContent("the passages")] = None
    """A file of passages, which BM25 searches."""
    url: Annotated[Address | None, OnResume.FREE] = None
    """Or the address of a Search-R1 retriever, ending in /retrieve."""
    top_k: Annotated[NonNegativeInt, Limit(GROUP)] = 3
    """Passages for each search. 0 finds nothing, which shows how much the model knows without."""
    batch: Annotated[PositiveInt, OnResume.FREE, Needs("search.url")] = 64
    """The most queries in one request to search.url."""
    retries: Annotated[NonNegativeInt, OnResume.FREE, Needs("search.url")] = 3
    """How often a failed request is repeated."""
    instruction: Annotated[str, Text.PROSE] = (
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
    sandbox: Annotated[SandboxSettings, OnResume.FREE] = SandboxSettings()

    @property
    def environments(self) -> list[str]:
        chosen = [key for key in ENVIRONMENTS if operator.attrgetter(key)(self)]
        return [key for key in chosen if key != "agent.tools" or not self.agent.factory]  # they join its methods

    @property
    def is_stateful(self) -> bool:
        return any(key in _STATEFUL for key in self.environments)

    @property
    def observed_tokens(self) -> int:
        """The most that the environment appends in one episode, where that is known. With state, `reset` adds too."""
        observations = self.agent.turns if self.is_stateful else self.agent.turns - 1
        return observations * self.agent.observation_tokens if self.environments and not self.agent.program else 0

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
