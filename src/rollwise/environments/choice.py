"""From settings to an environment."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from rollwise.data.settings import ChatSettings
from rollwise.environments.base import Environment
from rollwise.environments.bm25 import Bm25
from rollwise.environments.dialogue import Dialogue
from rollwise.environments.factory import Factory
from rollwise.environments.openenv import session_factory
from rollwise.environments.own import OwnEnvironment
from rollwise.environments.program import Program
from rollwise.environments.python_tool import python_tool
from rollwise.environments.remote import RemoteRetriever
from rollwise.environments.search import Search
from rollwise.environments.settings import EnvironmentSettings
from rollwise.environments.tools import Tools
from rollwise.execution.sandbox.base import Sandbox
from rollwise.execution.sandbox.choice import choose_sandbox
from rollwise.plugins import resolve


@contextmanager
def open_environment(config: EnvironmentSettings, tokenizer: Any, chat: ChatSettings) -> Iterator[Environment | None]:
    """None where the run is not an agent's."""
    if not config.environments:
        yield None
        return
    with (
        closing(choose_sandbox(config.sandbox)) as sandbox,
        closing(_environment(config, tokenizer, chat, sandbox)) as environment,
    ):
        yield environment


def _environment(config: EnvironmentSettings, tokenizer: Any, chat: ChatSettings, sandbox: Sandbox) -> Environment:
    agent = config.agent
    search = config.search
    tools = [python_tool(sandbox) if tool == "python" else resolve(tool, {}) for tool in agent.tools]
    if agent.program:
        return Program(agent)
    if agent.factory:
        return Factory(agent, tokenizer, chat, tools)
    if tools:
        return Tools(agent.model_copy(update={"tools": tools}), tokenizer, chat)
    if agent.dialogue:
        return Dialogue(agent, tokenizer, chat, resolve(agent.dialogue, {}), "agent.dialogue")
    if agent.openenv:
        return Dialogue(agent, tokenizer, chat, session_factory(agent.openenv, agent.timeout), "agent.openenv")
    if agent.environment:
        return OwnEnvironment(agent, tokenizer, chat)
    retriever = Bm25(search.corpus, search.top_k) if search.corpus else RemoteRetriever(search, agent)
    return Search(agent, search, retriever, tokenizer)
