"""How an answer gets written: in one go, in an agent's turns, or in a program's calls."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from rollwise.environments.base import Own, TurnBased, waited
from rollwise.environments.program import Program
from rollwise.environments.session import PolicyCall
from rollwise.environments.stateful import Stateful, StatefulEpisode
from rollwise.errors import RollwiseError
from rollwise.inference.request import Edge, Request
from rollwise.ledger import Ledger
from rollwise.rollout.branches import Branches, Contexts
from rollwise.rollout.growth import beside, extend, together
from rollwise.rollout.task import Task
from rollwise.tree import Author, Finish, Observation, ProgramEpisode, Segment, Tree, stream

_GATHER_SECONDS = 0.25


class Writer:
    async def answers(self, tree: Tree, parents: Sequence[Segment], request: Request) -> list[Segment]:
        """Write from each parent to the end of an answer. Returns the leaves."""
        return await extend([(parent, request) for parent in parents])

    async def edges(self, tree: Tree, parents: Sequence[Segment], request: Request) -> list[Segment]:
        """Write one segment below each parent. Returns those whose answers go on, each from its `tip`."""
        return [edge for edge in await self.answers(tree, parents, request) if edge.finish is Finish.EDGE]


class Agent(Writer, Generic[Own]):
    """The episode loop: policy and environment in turn. The policy's ids are kept as drawn, and never encoded again."""

    def __init__(self, task: Task, environment: TurnBased[Own], ledger: Ledger) -> None:
        self._task = task
        self._environment = environment
        self._ledger = ledger
        self._ends = Edge(texts=tuple(environment.stop))

    async def answers(self, tree: Tree, parents: Sequence[Segment], request: Request) -> list[Segment]:
        starts = await self._starts(tree, parents)
        return await together([self._to_the_end(*start, request) for start in starts])

    async def edges(self, tree: Tree, parents: Sequence[Segment], request: Request) -> list[Segment]:
        starts = await self._starts(tree, parents)
        turns = await together([self._turn(*start, request) for start in starts])
        going_on = {turn: episode for turn, (episode, _) in zip(turns, starts, strict=True) if turn.children}
        self._pause(going_on)
        return list(going_on)

    async def _starts(self, tree: Tree, parents: Sequence[Segment]) -> list[tuple[Own, Segment]]:
        """An episode for each parent, and where it goes on."""
        problem = self._task.problems[tree.problem]
        return [(await self._environment.begin(problem), parent) for parent in parents]

    async def _to_the_end(self, episode: Own, parent: Segment, request: Request) -> Segment:
        while (turn := await self._turn(episode, parent, request)).children:
            parent = turn.tip
        return turn

    async def _turn(self, episode: Own, parent: Segment, request: Request) -> Segment:
        """The policy's turn, with the environment's answer as its child if the episode goes on."""
        environment = self._environment
        (turn,) = await extend([(parent, replace(request, edge=self._ends, continued=True))])
        is_spent = turn.written >= request.max_tokens or len(turn.turns()) >= environment.settings.turns
        is_last = is_spent or turn.finish is Finish.STRING
        observation = await self._act(episode, turn) if environment.acts_on_last_turn or not is_last else None
        if observation and not is_last:
            tokens = np.array(observation.tokens, np.int32)
            observation = replace(observation, facts=self._facts(episode, turn, observation))
            Segment(tokens, turn, Author.ENVIRONMENT, origin=turn.origin, observation=observation)
            self._ledger.add("tokens/observed", len(tokens))
        else:
            episode.outage |= bool(observation and observation.outage)
            await environment.end(episode, turn)
        return turn

    async def _act(self, episode: Own, turn: Segment) -> Observation | None:
        texts = [str(self._task.tokenizer.decode(each.unstopped)) for each in turn.turns()]
        if observation := await self._environment.act(episode, texts, self._task.stop_token(turn)):
            self._ledger.add("calls/tool", observation.calls)
            self._ledger.add("calls/tool_failed", observation.failures)
        return observation

    def _pause(self, episodes: Mapping[Segment, Own]) -> None:
        """`edges` has left each after this turn."""

    def _facts(self, episode: Own, turn: Segment, observation: Observation) -> frozenset[str]:
        return observation.facts


class StatefulAgent(Agent[StatefulEpisode]):
    """Each episode has an instance. Below the root, an *opening* holds the rest of the prompt as `reset` left it."""

    _environment: Stateful

    def __init__(self, task: Task, environment: Stateful, ledger: Ledger) -> None:
        super().__init__(task, environment, ledger)
        self._paused: dict[Segment, StatefulEpisode] = {}
        """By the observation after which `edges` left them."""

    def _pause(self, episodes: Mapping[Segment, StatefulEpisode]) -> None:
        self._paused |= {turn.tip: episode for turn, episode in episodes.items()}

    def _facts(self, episode: StatefulEpisode, turn: Segment, observation: Observation) -> frozenset[str]:
        """Equal results need not mean equal state, so a fact is the start, the step, its action and its replies."""
        said, *replies = observation.messages
        action = said.get("tool_calls") or said["content"]
        return frozenset([f"{stream(episode.problem.identity, turn.depth, ascii(action), ascii(replies)):x}"])

    async def _starts(self, tree: Tree, parents: Sequence[Segment]) -> list[tuple[StatefulEpisode, Segment]]:
        """All are ready before one moves, so copies are true."""
        paused = {parent: self._paused.pop(parent) for parent in dict.fromkeys(parents) if parent in self._paused}
        unclaimed = dict(paused)

        async def episode_at(parent: Segment) -> StatefulEpisode:
            if parent is tree.root:
                return await self._environment.begin(self._task.problems[tree.problem])
            if parent in unclaimed:
                return unclaimed.pop(parent)
            if parent in paused and self._environment.settings.branch == "copy":
                return await self._environment.copy(paused[parent])
            return await self._replayed(tree, parent)

        episodes = await together([episode_at(parent) for parent in parents])
        openings: dict[str, Segment] = {}
        starts = []
        for episode, parent in zip(episodes, parents, strict=True):
            identity = episode.problem.identity
            if parent is tree.root and identity not in openings:
                openings[identity] = self._task.opening(tree, episode.problem)
            starts.append((episode, openings[identity] if parent is tree.root else parent))
        return starts

    async def _replayed(self, tree: Tree, parent: Segment) -> StatefulEpisode:
        """A new instance that is given the turns on the way to `parent`, and must answer as the first one did."""
        problem = self._task.problems[tree.problem]
        _, opening, *exchanges = parent.path()
        episode = await self._environment.begin(problem)
        is_same = self._task.prompter.encode(episode.problem) == opening.sequence().tolist()
        for turn, seen in zip(exchanges[::2], exchanges[1::2], strict=True):
            again = await self._act(episode, turn)
            episode.outage |= any(each and each.outage for each in (again, seen.observation))
            is_same &= again is not None and list(again.tokens) == seen.tokens.tolist()
        if not (is_same or episode.outage):
            raise RollwiseError(
                f"The graph cannot branch on {problem.where or 'a problem'}: given the same row and the same turns, "
                f"{self._environment.name} answered differently. Seed it from a column, or give --agent.branch copy "
                "if copy.deepcopy copies all its state, or choose a method that does not branch."
            )
        return episode


class _Peers:
    """A tree's episodes that have had the same reply, or none yet, so that their next calls may well be equal.

    The sampler merges only answers that it gets together, so the first of these calls waits briefly for the others.
    """

    def __init__(self) -> None:
        self.next_calls: list[Future[PolicyCall | None]] = []

    async def gather(self) -> None:
        if len(self.next_calls) > 1:
            await waited(self._gathered)

    @functools.cached_property
    def _gathered(self) -> Future[Any]:
        return ThreadPoolExecutor(1, "rollwise-gather").submit(wait, self.next_calls, _GATHER_SECONDS)


class ProgramAgent(Writer):
    """The program has the loop. Its calls are sampled as they arrive, and an episode's last reply is its leaf."""

    def __init__(self, task: Task, program: Program, ledger: Ledger) -> None:
        self._task = task
        self._program = program
        self._ledger = ledger

    async def answers(self, tree: Tree, parents: Sequence[Segment], request: Request) -> list[Segment]:
        if request.edge or any(parent is not tree.root for parent in parents):
            raise RollwiseError("agent.program runs whole episodes, so a method cannot stop or branch one half way.")
        roots = [turn.path()[0] for episode in tree.episodes for turn in episode.turns]
        contexts: Contexts = {(None, root.tokens.tobytes()): root for root in roots}
        keys = [stream(tree.root.key, len(tree.episodes) + index) for index in range(len(parents))]
        branches = [Branches(self._task, self._ledger, request, key, contexts) for key in keys]
        peers: Mapping[bytes, _Peers] = defaultdict(_Peers)
        episodes = await together([self._episode(tree, each, peers, request) for each in branches])
        tree.episodes += episodes
        return [episode.turns[-1] for episode in episodes]

    async def _episode(
        self, tree: Tree, branches: Branches, peers: Mapping[bytes, _Peers], request: Request
    ) -> ProgramEpisode:
        with self._program.running(self._task.problems[tree.problem]) as (session, ended):

            async def answer(call: PolicyCall) -> None:
                await peers[branches.latest].gather()
                result = await branches.complete(call)
                peers[branches.latest].next_calls.append(session.next_call)
                session.settle(call, result)

            peers[branches.latest].next_calls.append(session.next_call)
            answers: list[Future[None]] = []
            while call := await session.arrival(len(answers)):
                answers.append(await beside(answer(call)))
            for each in answers:
                await waited(each)
            turns = branches.finish()
            result = self._program.checked(await waited(ended), session, has_replies=bool(turns))
        nothing = Segment(np.empty(0, np.int32), None, Author.POLICY, origin=request.origin)
        episode = ProgramEpisode(turns or [nothing], result)
        for observation in episode.turns[-1].observations():
            self._ledger.add("tokens/observed", len(observation.tokens))
            self._ledger.add("calls/tool", observation.calls)
        return episode


def writer_for(task: Task, ledger: Ledger) -> Writer:
    if isinstance(task.environment, Program):
        return ProgramAgent(task, task.environment, ledger)
    if isinstance(task.environment, Stateful):
        return StatefulAgent(task, task.environment, ledger)
    return Agent(task, task.environment, ledger) if isinstance(task.environment, TurnBased) else Writer()
