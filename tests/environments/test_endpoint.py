"""What a program gets from the endpoint, with real clients and chat templates, and a policy that says its lines."""

import contextlib
import http.client
import json
import threading
import time

import httpx
import numpy as np
import openai
import pytest
import templates
from programs import TLS, post, user

from rollwise.data.problem import Conversation, Problem
from rollwise.data.prompts import Prompter
from rollwise.data.settings import ChatSettings
from rollwise.data.toolcalls import Call, as_message
from rollwise.data.transcripts import read_prompt
from rollwise.environments.endpoint import LARGEST_REQUEST
from rollwise.environments.program import Program
from rollwise.environments.settings import AgentSettings
from rollwise.execution.faults import Failure
from rollwise.inference.request import Request
from rollwise.ledger import Ledger
from rollwise.rewards.decoding import Decoder
from rollwise.rollout.growth import grow
from rollwise.rollout.task import Task
from rollwise.rollout.writers import writer_for
from rollwise.tree import Author, Finish, Segment

pytestmark = pytest.mark.usefixtures("loopback_only")

HTTP = openai.DefaultHttpxClient()
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "."}}}
TOOLS = [{"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": PARAMETERS}}]
CALL = '<tool_call>\n{"name": "double", "arguments": {"a": 21}}\n</tool_call>'
ASKED = [user("Double 21.")]
FAMILIES = ["qwen2_5", "qwen3_coder", "llama3_1", "gemma4", "gptoss", "glm4moe", "mistral_medium_3_5"]


class Reciter:
    """A sampler whose turns are given. It writes only while `may_write` is set."""

    session = contextlib.nullcontext

    def __init__(self, words, lines):
        self.words, self.lines, self.waiting, self.may_write = words, list(lines), [], threading.Event()
        self.may_write.set()

    def submit(self, parent, request):
        tokens = self.words.encode(self.lines.pop(0), add_special_tokens=False)
        kept = tokens[: min(request.edge.tokens or 999, request.max_tokens - parent.written)]
        finish = Finish.STOP if kept[-1] in self.words.added_tokens_decoder else Finish.EDGE
        self.waiting.append(Segment(np.array(kept, np.int32), parent, Author.POLICY, finish=finish))
        return self.waiting[-1]

    def step(self):
        return [self.waiting.pop(0)] if self.may_write.wait(0.01) else []


class Stage:
    def __init__(self):
        self.program = Program(AgentSettings(program=self.act, turns=5))

    def act(self, base_url, api_key):
        self.access = base_url, api_key
        client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
        try:
            self.script(client.chat.completions)
        finally:
            self.sampler.may_write.set()

    def play(self, script, *lines, family="qwen3", context=None, max_tokens=500):
        """The turns of one episode, whose program's assertions hold."""
        self.script, self.words, self.ledger = script, templates.tokenizer(family), Ledger()
        self.sampler, chat = Reciter(self.words, lines), ChatSettings()
        self.prompter = Prompter(self.words, None, chat)
        decode = Decoder(self.words, chat)
        task = Task([Problem("?")], self.words, chat, self.prompter, decode, None, 0, self.program, context=context)
        tree = task.new_tree(0)
        ((leaf,),) = grow(
            self.sampler, [writer_for(task, self.ledger).answers(tree, [tree.root], Request(1, max_tokens))]
        )
        if isinstance(leaf.episode.result, Failure):
            raise leaf.episode.result.error
        assert not self.sampler.lines
        return leaf.turns()

    def context(self, turn):
        return self.words.decode(turn.parent.sequence())

    def rendered(self, messages, tools=()):
        return self.prompter.template.render(Conversation(read_prompt(messages), tools))


@pytest.fixture(scope="module")
def stage():
    with contextlib.closing((stage := Stage()).program):
        yield stage


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_and_its_result_continue_the_turn_as_the_template_writes_them(stage, family):
    row = {"messages": [*ASKED, as_message([Call("double", {"a": 21})])], "tools": TOOLS}
    (line,) = templates.trained(templates.tokenizer(family), row)
    messages = list(ASKED)

    def script(chat):
        (choice,) = chat.create(model="m", messages=messages, tools=TOOLS).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, call.function.arguments) == (
            "tool_calls",
            "double",
            '{"a": 21}',
        )
        messages.extend([choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "42"}])
        chat.create(model="m", messages=messages, tools=TOOLS)

    first, second = stage.play(script, line.rstrip(), "42<|eos|>", family=family)
    assert second.above is first and stage.context(first) == stage.rendered(ASKED, TOOLS)
    assert stage.rendered(messages, TOOLS).endswith(stage.words.decode([*first.tokens[-9:], *second.parent.tokens]))


def test_reasoning_choices_and_usage_are_the_same_when_streamed(stage):
    lines = [
        f"<think>\nSo.\n</think>\n\nSure.\n{CALL}\n{CALL}<|im_end|>",
        "<think>\nHm.\n</think>\n\n42\n\ndata: é and on",
    ]

    def script(chat):
        asked = {"model": "mine", "messages": ASKED, "tools": TOOLS, "n": 2, "temperature": 0, "seed": 1}
        raw = chat.with_raw_response.create(**asked)
        whole = openai.types.chat.ChatCompletion.model_validate(json.loads(raw.text))
        with chat.stream(
            **asked | {"tools": openai.omit}, extra_body={"tools": TOOLS}, stream_options={"include_usage": True}
        ) as stream:
            streamed = stream.until_done().current_completion_snapshot
        assert raw.headers["x-rollwise-overridden"] == "seed, temperature" and whole.model == "mine"
        for reply in (whole, streamed):
            told = [(c.message.reasoning_content, c.message.content, c.finish_reason) for c in reply.choices]
            assert told == [("So.", "Sure.", "tool_calls"), ("Hm.", "42\n\ndata: é and on", "length")]
            assert len({call.id for call in reply.choices[0].message.tool_calls}) == 2
        assert whole.usage == streamed.usage and whole.usage.completion_tokens_details.reasoning_tokens == 6
        script.usage = whole.usage

    turns = stage.play(script, *lines * 2)
    assert len({turn.key for turn in turns}) == 4 and len({turn.parent for turn in turns}) == 1
    assert script.usage.total_tokens == turns[0].start + len(turns[0].tokens) + len(turns[1].tokens)


@pytest.mark.parametrize(
    ("asked", "line", "content", "calls", "reason"),
    [
        ({"tool_choice": "none"}, f"{CALL}<|im_end|>", CALL, 0, "stop"),
        ({}, "<tool_call>\n{oh</tool_call><|im_end|>", "<tool_call>\n{oh</tool_call>", 0, "stop"),
        ({"parallel_tool_calls": False}, f"{CALL}\n{CALL}<|im_end|>", None, 1, "tool_calls"),
        ({"max_completion_tokens": 3}, "abcdef", "abc", 0, "length"),
        ({"stop": ["x", "de"]}, "abcde", "abc", 0, "stop"),
    ],
)
def test_a_reply_is_what_was_asked_for(stage, asked, line, content, calls, reason):
    def script(chat):
        (choice,) = chat.create(model="m", messages=ASKED, tools=TOOLS, **asked).choices
        assert (choice.message.content, len(choice.message.tool_calls or ())) == (content, calls)
        assert choice.finish_reason == reason

    stage.play(script, line)


@pytest.mark.parametrize(
    ("question", "said", "more", "continues"),
    [
        ("Double 21.", "Act\nSee:", {}, True),
        ("Double 21.", "Act", {}, False),  # the stop text must not stay in the context
        ("Double 21.", "Acted", {}, False),
        ("Halve 21.", "Act\nSee:", {}, False),
        ("Double 21.", "Act\nSee:", {"tools": TOOLS}, False),
    ],
)
def test_the_policy_sees_the_history_that_the_program_sent(stage, question, said, more, continues):
    messages = [user(question), {"role": "assistant", "content": said}, user("<|im_end|>42"), user("And?")]

    def script(chat):
        chat.create(model="m", messages=ASKED, stop="\nSee:")
        script.usage = chat.create(model="m", messages=messages, **more).usage

    first, second = stage.play(script, "Act\nSee:", "42<|im_end|>", family="qwen2_5")
    assert (second.above is first) == continues
    assert stage.context(second) == stage.rendered(messages, more.get("tools") or ()).replace(
        "<|im_end|>42", "< |im_end|>42"
    )
    assert not continues or script.usage.prompt_tokens_details.cached_tokens == first.end


def test_a_reply_that_the_program_began_is_continued(stage):
    def script(chat):
        chat.create(model="m", messages=[*ASKED, {"role": "assistant", "content": "It is"}])
        chat.create(model="m", messages=[*ASKED, {"role": "assistant", "content": "It is 42."}, user("Sure?")])

    first, second = stage.play(script, " 42.<|im_end|>", "Yes.<|im_end|>", family="qwen2_5")
    assert second.above is first and stage.context(first).endswith("assistant\nIt is")


def test_a_call_that_is_repeated_is_sampled_once_and_one_that_is_given_up_is_not_trained(stage):
    def until(holds):
        while not holds():
            time.sleep(0.001)

    def give_up(messages):
        base_url, key = stage.access
        session, before = stage.program._sessions[key], len(stage.sampler.waiting)
        with contextlib.closing(http.client.HTTPConnection(httpx.URL(base_url).netloc.decode())) as connection:
            body = json.dumps({"model": "any", "messages": messages})
            connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})
            until(lambda: len(stage.sampler.waiting) > before)
            assert time.monotonic() <= session.last_waited()  # so its clock stands
        until(lambda: not session.calls[-1].listeners)

    def script(chat):
        stage.sampler.may_write.clear()
        give_up(ASKED)
        give_up([user("Never mind.")])
        stage.sampler.may_write.set()
        replies = [post(*stage.access, ASKED, {"x-stainless-retry-count": count}).json() for count in "010"]
        assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["one", "one", "three"]

    turns = stage.play(script, "one<|im_end|>", "two<|im_end|>", "three<|im_end|>")
    assert [stage.words.decode(turn.unstopped) for turn in turns] == ["one", "three"]
    assert stage.ledger["tokens/discarded"] == 4


def test_an_episode_keeps_to_the_context_and_to_the_runs_limits(stage):
    def script(chat):
        def code(messages):
            return post(*stage.access, messages).json().get("error", {}).get("code")

        assert code([user("a" * 99)]) == "context_length_exceeded"
        assert [code([user("a" * 75)]), code(ASKED)] == [None, None]
        assert code([*ASKED, {"role": "assistant", "content": "b" * 10}, user("?")]) == "context_length_exceeded"
        assert code([{"role": "tool", "content": "?"}] * 99) and code(ASKED) == "too_many_calls"

    near_the_end, spent = stage.play(script, "b" * 50, "b" * 50, context=99, max_tokens=10)
    assert (near_the_end.end, len(spent.tokens)) == (99, 10) and len(near_the_end.tokens) < 10


def test_what_cannot_be_honoured_is_refused_in_openais_form(stage):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    refused = [
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"logit_bias": {"7": 5}},
        {"logprobs": True},
        {"best_of": 2},
        {"n": 0},
        {"stop": ""},
        {"tools": [{"type": "web_search"}]},
        {"messages": []},
        {"messages": [{"role": "oracle", "content": "?"}]},
        {"messages": [user([picture])]},
    ]

    def script(chat):
        for asked in refused:
            with pytest.raises(openai.BadRequestError) as caught:
                chat.create(model="m", messages=ASKED, extra_body=asked)
            assert [caught.value.param] == list(asked)
        assert post(*stage.access, ASKED, chat_template_kwargs={"tokenize": True}).status_code == 400
        assert post(*stage.access, [user("a" * LARGEST_REQUEST)]).status_code == 413
        chat.create(model="m", messages=ASKED, response_format={"type": "text"}, logprobs=False, user="me", store=True)

    assert len(stage.play(script, "42<|im_end|>")) == 1


def test_only_a_running_episode_is_let_in(stage):
    def script(chat):
        base_url, key = stage.access
        assert base_url.startswith("http://127.0.0.1:")
        assert post(base_url, key[:-1], ASKED).status_code == 401
        assert httpx.get(f"{base_url}/models", verify=TLS).status_code == 401
        assert "chat completions" in httpx.post(f"{base_url}/responses", verify=TLS).json()["error"]["message"]
        assert post(base_url, key, ASKED).status_code == 200

    stage.play(script, "42<|im_end|>")
    assert post(*stage.access, ASKED).json()["error"]["code"] == "invalid_api_key"
