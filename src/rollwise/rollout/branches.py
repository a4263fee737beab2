"""Where a program's calls go in a tree, and what the turns that answer them say."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollwise.data.messages import content_text
from rollwise.data.problem import Conversation, Message, Problem
from rollwise.data.reasoning import opens_reasoning, split_reasoning
from rollwise.data.toolcalls import as_message, call_id, calls_of
from rollwise.environments.completions import ApiError, ChatRequest, Choice, Completion
from rollwise.environments.framing import Framing, after_answer
from rollwise.environments.session import PolicyCall
from rollwise.errors import RollwiseError
from rollwise.inference.request import Edge, Request
from rollwise.ledger import Ledger
from rollwise.rollout.growth import extend
from rollwise.rollout.task import Task
from rollwise.tree import Author, Finish, Observation, Segment, stream

Contexts = dict[tuple[Segment | None, bytes], Segment]  # what programs have written, by its parent and its tokens


@dataclass(frozen=True, slots=True)
class _Reply:
    call: PolicyCall
    turn: Segment
    choice: Choice
    stop: str
    """The program's stop text, if the turn ended in one. Its message lacks that."""
    reasoning_tokens: int

    @property
    def before(self) -> Sequence[Message]:
        """The messages before its own, which the program may have begun."""
        messages = self.call.conversation.messages
        return messages[:-1] if messages[-1]["role"] == "assistant" else messages

    @property
    def text(self) -> str:
        begun = self.call.conversation.messages[len(self.before) :]
        return "".join(map(content_text, [*begun, self.choice.message]))


class Branches:
    """One episode. A call goes below the latest reply that it repeats with all before it, or else under a new root.

    Its random stream follows from its context, so the order in which calls arrive changes no token.
    """

    def __init__(self, task: Task, ledger: Ledger, request: Request, key: int, contexts: Contexts) -> None:
        """`contexts` are shared with the other episodes of the tree."""
        self._task = task
        self._ledger = ledger
        self._request = request
        self._key = key
        self._contexts = contexts
        self._replies: list[_Reply] = []
        self._asked: Counter[int] = Counter()

    @property
    def latest(self) -> bytes:
        """The tokens of its latest reply, and all before them."""
        return self._replies[-1].turn.sequence().tobytes() if self._replies else b""

    async def complete(self, call: PolicyCall) -> Completion | ApiError:
        asked = call.request
        try:
            parent, cached = self._place(call.conversation)
            request = self._request_below(parent, asked)
        except RollwiseError as error:
            return ApiError(str(error), param="messages")
        except ApiError as error:
            return error
        count = asked.n or 1
        context = stream(self._key, parent.sequence().tobytes().hex(), str(request.edge), count)
        self._asked[context] += 1
        key = stream(context, self._asked[context])
        turns = await extend([(parent, request)] * count, [stream(key, index) for index in range(count)])
        replies = [self._read(call, turn) for turn in turns]
        self._replies += replies
        return Completion(
            f"chatcmpl-{key:016x}",
            [reply.choice for reply in replies],
            prompt_tokens=parent.end,
            cached_tokens=cached,
            completion_tokens=sum(len(turn.tokens) for turn in turns),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in replies),
        )

    def finish(self) -> list[Segment]:
        """The turns that reached the program, in its order. Of one call's choices the first, which counts, is last."""
        lost = [reply.turn for reply in self._replies if not reply.call.is_delivered]
        self._ledger.add("tokens/discarded", sum(len(turn.tokens) for turn in lost))
        by_call: dict[PolicyCall, list[Segment]] = {}
        for reply in self._replies:
            if reply.call.is_delivered:
                by_call.setdefault(reply.call, []).append(reply.turn)
        calls = sorted(by_call, key=lambda call: (call.round, by_call[call][0].key))
        return [turn for call in calls for turn in reversed(by_call[call])]

    def _request_below(self, parent: Segment, asked: ChatRequest) -> Request:
        context = self._task.context
        most = self._request.max_tokens
        if context and parent.end >= context:
            message = f"The model's context is {context:,} tokens, and the messages have {parent.end:,}."
            raise ApiError(message, "context_length_exceeded", "messages")
        if parent.written >= most:
            message = f"The policy has written its {most:,} tokens in this conversation (--max-tokens)."
            raise ApiError(message, "context_length_exceeded", "messages")
        if context:
            most = min(most, parent.written + context - parent.end)
        return replace(self._request, max_tokens=most, edge=Edge(asked.limit, asked.stops), continued=True)

    def _place(self, conversation: Conversation) -> tuple[Segment, int]:
        """The segment that the policy goes on from, and how many tokens up to it are those of earlier calls."""
        repeated = [reply for reply in self._replies if reply.call.is_delivered and _is_repeated(reply, conversation)]
        if not repeated:
            tokens, _ = self._task.prompter.present_text(self._rendered(conversation, conversation.messages))
            if not tokens:
                raise RollwiseError("The messages have no tokens.")
            return self._context(None, tokens), 0
        reply = max(repeated, key=lambda reply: (len(reply.before), reply.turn.key))
        turn = reply.turn
        said, *added = conversation.messages[len(reply.before) :]
        frame = self._frame(conversation, said, added, self._task.stop_token(turn))
        parent = turn
        kept: list[int] = []
        if reply.stop and content_text(said).strip() != (reply.text + reply.stop).strip():
            assert turn.parent is not None
            parent = turn.parent  # the program has dropped the stop text, so the policy must not see it
            kept, rest = self._before_stop(turn, reply.stop)
            frame = rest + frame
        tokens = kept + self._task.tokenizer.encode(frame, add_special_tokens=False, verbose=False)
        observation = Observation(tokens, [said, *added], calls=len(said.get("tool_calls", ())) or 1)
        return (self._context(parent, tokens, observation) if tokens else parent), parent.end

    def _frame(self, conversation: Conversation, said: Message, added: Sequence[Message], stop_token: str) -> str:
        render = functools.partial(self._rendered, conversation)
        template = self._task.prompter.template
        if template and "tool_calls" in said:
            return Framing(template, render).after_calls(said["tool_calls"], added, stop_token)
        return after_answer(render, added, stop_token)

    def _rendered(self, conversation: Conversation, messages: Sequence[Message], *, closed: bool = False) -> str:
        problem = Problem(list(messages), tools=conversation.tools, template_args=conversation.template_args)
        return self._task.prompter.rendered(replace(problem, where="agent.program"), closed=closed)

    def _before_stop(self, turn: Segment, stop: str) -> tuple[list[int], str]:
        """Its tokens that lie wholly before the stop text, and the text between the two."""
        decode = self._task.tokenizer.decode
        kept = turn.tokens.tolist()
        text = decode(kept).partition(stop)[0]
        while not text.startswith(decode(kept)):
            kept.pop()
        return kept, text.removeprefix(decode(kept))

    def _context(self, parent: Segment | None, ids: Sequence[int], observation: Observation | None = None) -> Segment:
        tokens = np.array(ids, np.int32)
        name = (parent, tokens.tobytes())
        if name not in self._contexts:
            origin = self._request.origin
            self._contexts[name] = Segment(tokens, parent, Author.ENVIRONMENT, origin=origin, observation=observation)
        return self._contexts[name]

    def _read(self, call: PolicyCall, turn: Segment) -> _Reply:
        assert turn.parent is not None
        asked = call.request
        task = self._task
        text = task.up_to_stop(task.decode(turn.unstopped), turn)
        stop = min((each for each in asked.stops if each in text), key=text.index, default="")
        text = text.partition(stop)[0] if stop else text
        in_reasoning = opens_reasoning(task.tokenizer.decode(turn.parent.tokens))
        reply = task.decode.reader.read(text, in_reasoning, call.conversation.tools)
        is_cut_off = not stop and turn.finish in (Finish.LENGTH, Finish.EDGE)
        if reply.calls and asked.takes_calls and all(each.arguments is not None for each in reply.calls):
            calls = reply.calls[:1] if asked.parallel_tool_calls is False else reply.calls
            choice = Choice(as_message(calls, reply.answer.strip()), "tool_calls")
            for index, each in enumerate(choice.message["tool_calls"]):
                each["id"] = call_id(stream(turn.key, index) % 10**9)
        else:  # a call that is not wanted, or cannot be read, stays text
            content = split_reasoning(text, in_reasoning)[1] if reply.calls else reply.answer
            content = content.lstrip() if reply.reasoning else content
            choice = Choice({"role": "assistant", "content": content}, "length" if is_cut_off else "stop")
        if reasoning := reply.reasoning.strip():
            choice.message["reasoning_content"] = reasoning
        reasoned = len(task.tokenizer.encode(reasoning, add_special_tokens=False, verbose=False))
        return _Reply(call, turn, choice, stop, min(reasoned, len(turn.tokens)))


def _is_repeated(reply: _Reply, conversation: Conversation) -> bool:
    """Whether the conversation has the reply after the same messages, and goes on from there."""
    earlier = reply.call.conversation
    place = len(reply.before)
    if len(conversation.messages) <= place + 1 or not _is_same_reply(reply, conversation.messages[place]):
        return False
    if (list(earlier.tools), earlier.template_args) != (list(conversation.tools), conversation.template_args):
        return False
    return all(_gist(old) == _gist(new) for old, new in zip(reply.before, conversation.messages, strict=False))


def _is_same_reply(reply: _Reply, said: Message) -> bool:
    """Clients strip a reply's white space, leave out its reasoning, and may put its stop text back."""
    message = reply.choice.message
    texts = (reply.text.strip(), (reply.text + reply.stop).strip())
    return (
        said["role"] == "assistant"
        and content_text(said).strip() in texts
        and calls_of(said) == calls_of(message)
        and said.get("reasoning_content", "").strip() in ("", message.get("reasoning_content"))
    )


def _gist(message: Message) -> tuple[Any, ...]:
    """All of it that a chat template may show."""
    labels = [message.get(key) for key in ("role", "name", "tool_call_id", "reasoning_content")]
    return (content_text(message), calls_of(message), *labels)
