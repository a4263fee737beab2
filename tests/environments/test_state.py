"""Environments with state, through the real loop."""

import itertools
import json
import sqlite3
import threading
from importlib.resources import files

import looping
import pytest
import testbed
import tiny
import torch
from episodes import finish, respond
from transformers import AutoTokenizer

from rollwise import RollwiseError, Trainer, evaluate
from rollwise.data.chat import find_template
from rollwise.data.problem import Problem
from rollwise.data.settings import ChatSettings
from rollwise.environments.choice import open_environment
from rollwise.environments.messages import Messenger
from rollwise.environments.settings import AgentSettings, EnvironmentSettings
from rollwise.tree import Author, Origin

METHODS = {
    "grpo": {},
    "repo": {},
    "eframe": {"samples": 2, "rehearse.every": 1},
    "graphpo": {"graph.schedule": [2, 2, 2], "replay.enabled": True},
}


@pytest.fixture
def game():
    class Game:
        """It adds up the lengths of the turns, and says the sum. An even sum wins."""

        made = []

        def __init__(self):
            self.made.append(self)
            self.closed = 0

        def __deepcopy__(self, memo):
            twin = type(self)()
            twin.total, twin.turns = self.total, list(self.turns)
            return twin

        def reset(self, answer):
            self.total = int(answer)
            self.turns = []
            return f" from {self.total}"

        def step(self, turn):
            assert not self.closed
            self.turns.append(turn)
            self.total += len(turn)
            return None if turn.startswith("1") else str(self.total)

        def get_reward(self):
            return self.total % 4 == 0

        def close(self):
            self.closed += 1

    return Game


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    """A random model then ends a turn within a few tokens."""
    monkeypatch.setattr(AgentSettings, "stops", list("abcdefghij"))


@pytest.fixture(scope="module")
def words():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def chat(name):
    return ChatSettings(template=(files("trl") / f"chat_templates/{name}.jinja").read_text("utf-8"))


def run(model_folder, out, dialogue, reward=None, agent=None, **settings):
    agent = {"dialogue": dialogue, "turns": 3, "concurrency": 1} | (agent or {})
    return looping.train(model_folder(), out, reward, agent=agent, **{"max_tokens": 24, "steps": 2} | settings)


def assert_sums_are_true(segment):
    """Each observation on the way holds the sum of this branch's own turns. Returns the last sum."""
    words = tiny.tokenizer()
    _, opening, *rest = segment.path()
    total = int(words.decode(opening.tokens).removesuffix("<bot>").rpartition(" from ")[2])
    for turn, seen in itertools.zip_longest(rest[::2], rest[1::2]):
        total += len(words.decode(turn.tokens).removesuffix("</s>"))
        assert seen is None or words.decode(seen.tokens) == f"<user>{total}<bot>"
    return total


@pytest.mark.parametrize(("method", "branch"), [*((method, "replay") for method in METHODS), ("graphpo", "copy")])
def test_every_episode_has_its_own_state_under_every_method(model_folder, tmp_path, game, updates, method, branch):
    settings = {"method": method, "data": looping.ROWS[:4], "agent": {"branch": branch}, **METHODS[method]}
    whole = run(model_folder, tmp_path / "whole", game, **settings)
    segments = [term.segment for terms in updates for term in terms]
    assert all(segment.author is Author.POLICY for segment in segments)
    assert {segment.depth for segment in segments} == {2, 4, 6}
    assert any(segment.origin is Origin.REPLAYED for segment in segments) == (method != "grpo")
    for segment in segments:
        total = assert_sums_are_true(segment)
        if not segment.children and segment.origin is not Origin.REPLAYED:
            assert segment.reward == segment.correct == (total % 4 == 0)
    assert {each.closed for each in game.made} == {1}

    run(model_folder, tmp_path / "halves", game, **settings | {"steps": 1})
    resumed = run(model_folder, tmp_path / "halves", game, resume=True, **settings)
    assert [row["tokens/trained"] for row in resumed.metrics] == [row["tokens/trained"] for row in whole.metrics]


def test_the_gradient_is_that_of_each_episodes_own_prompt(model_folder, tmp_path, game, updates, monkeypatch):
    starts = itertools.count()

    class Varied(game):
        def reset(self, **row):
            return super().reset(next(starts) % 3)

    gradients = looping.watch_gradients(monkeypatch)
    run(model_folder, tmp_path, Varied, steps=1, data=looping.ROWS[:1] * 4)
    stock = tiny.stock_model(model_folder())
    leaves = [term for term in updates[0] if not term.segment.children]
    prompts = {tiny.tokenizer().decode(leaf.segment.path()[1].sequence()) for leaf in leaves}
    assert prompts == {f"<s><user>0+0 from {start}<bot>" for start in range(3)}
    assert {len(leaf.segment.path()[0].children) for leaf in leaves} <= {2, 3}  # equal openings are shared
    for leaf in leaves:
        logprobs = torch.cat([tiny.flat_logprobs(stock, turn) for turn in leaf.segment.turns()])
        (-leaf.advantage * logprobs.mean() / 16).backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(stock)) < 1e-4

    with pytest.raises(RollwiseError, match=r"answered differently.*--agent\.branch copy"):
        run(model_folder, tmp_path / "replay", Varied, method="graphpo", graph={"schedule": [2, 2]})
    run(model_folder, tmp_path / "copy", Varied, agent={"branch": "copy"}, method="graphpo", graph={"schedule": [2, 2]})
    assert {each.closed for each in game.made} == {1}


def test_rewards_get_live_instances_and_their_own_reward_joins(model_folder, tmp_path, game):
    def length(environments, prompts, completions):
        assert len(set(map(id, environments))) == len(environments) and not any(e.closed for e in environments)
        assert all(" from " in prompt for prompt in prompts)
        return [len(environment.turns) for environment in environments]

    result = run(model_folder, tmp_path, game, length, steps=1, eval={"holdout": 4})
    (row,) = looping.steps(result)
    assert row["rewards/length/mean"] == row["agent/turns"] > 1  # the last turn too is a step
    assert row["reward"] == pytest.approx(row["agent/turns"] + row["rewards/environment/mean"])
    assert row["accuracy"] == row["rewards/environment/mean"] > 0
    assert "eval/rewards/length/mean" in result.metrics[-1]


def test_an_evaluation_holds_few_instances_and_plays_again(model_folder, tmp_path, game):
    alive = []

    class Counted(game):
        def step(self, turn):
            alive.append(sum(not each.closed for each in self.made))
            return super().step(turn)

    agent = {"dialogue": Counted, "concurrency": 4}
    reports = [
        evaluate(model_folder(), looping.ROWS, samples=2, max_tokens=30, agent=agent, out=tmp_path) for _ in "ab"
    ]
    assert reports[0] == reports[1] and 0 < reports[0]["accuracy"] < 1 and max(alive) == 4
    assert len(game.made) == 2 * (1 + 24) and {each.closed for each in game.made} == {1}


@pytest.mark.parametrize("fault", ["reset", "reply", "reward", "interrupt"])
def test_instances_are_cleaned_up_however_the_run_ends(model_folder, tmp_path, game, fault):
    count = itertools.count()

    class Faulty(game):
        def reset(self, answer):
            return 1 / 0 if fault == "reset" and next(count) == 5 else super().reset(answer)

        def step(self, turn):
            return 7 if fault == "reply" else super().step(turn)

    def reward(completions):
        raise KeyboardInterrupt if fault == "interrupt" else ValueError

    with pytest.raises((RollwiseError, KeyboardInterrupt)):
        run(model_folder, tmp_path, Faulty, reward)
    assert len(game.made) > 5 and {each.closed for each in game.made} == {1}


def test_a_failing_step_is_told_and_an_outage_or_a_hang_is_left_out(model_folder, tmp_path, game):
    count, released = itertools.count(), threading.Event()

    class Flaky(game):
        def step(self, turn):
            if (number := next(count)) < 2:
                raise (ValueError, ConnectionError)[number]()
            return super().step(turn)

        def get_reward(self):
            return 1 if self is not self.made[-1] else released.wait(30)

    try:
        (row,) = run(model_folder, tmp_path, Flaky, agent={"timeout": 2, "concurrency": 4}, steps=1).metrics
    finally:
        released.set()
    assert row["calls/tool_failed"] == 2 and row["completions/left_out_ratio"] in (1 / 16, 2 / 16)
    assert row["rewards/environment/errors"] == 1 and {each.closed for each in game.made} == {1}


def test_a_factory_that_returns_one_object_is_refused(model_folder, tmp_path, game):
    only = game()
    with pytest.raises(RollwiseError, match="same object twice"):
        run(model_folder, tmp_path, lambda: only, steps=1)


class Counter:
    """In TRL's form, with a connection that only its own thread may use."""

    made = 0

    def __init__(self):
        Counter.made += 1
        self.database = sqlite3.connect(":memory:")

    def reset(self, **kwargs):
        self.count = kwargs["start"]

    def add(self, n: int) -> int:
        """Adds to the count.

        Args:
            n: How much.
        """
        (self.count,) = self.database.execute("SELECT ? + ?", [self.count, n]).fetchone()
        return self.count

    async def close(self) -> int:
        """Doubles the count. Whatever its name, it is a tool."""
        self.count *= 2
        return self.count

    def get_reward(self):
        return float(self.count == 2)


def test_trls_class_trains_unchanged_and_its_instances_are_used_again(tmp_path, monkeypatch):
    """The model was taught to call once or twice."""
    monkeypatch.setattr(Counter, "made", 0)
    turn = '{"name":"add","arguments":{"n":1}}'
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
        "{{ '<end>' if m.role == 'assistant' else '<go>' }}{% endfor %}"
    )
    texts = [f"addclose?<go>{turn}<end>1<go>{more}?<end>" for more in ("", f"{turn}<end>2<go>")] * 16
    spelled = testbed.tokenizer([turn, "add", "close", "?", "1", "2"], r"\{.*?\}\}|add|close|.")
    testbed.teach(spelled, texts, tmp_path / "model", 100, batch=4)
    counts = []

    def calls(environments, completions, **_):
        counts.extend(
            (e.count, sum(m["role"] == "tool" for m in c)) for e, c in zip(environments, completions, strict=True)
        )
        return [None] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": "?"}], "start": 0}] * 4
    settings = {"agent.factory": Counter, "chat.template": template, "steps": 2, "max_tokens": 12, "lr": 1e-5}
    metrics = looping.train(tmp_path / "model", tmp_path / "run", calls, rows, **settings).metrics
    assert all(0 < row["accuracy"] < 1 and row["grad_norm"] > 0 for row in metrics)
    assert all(count == made for count, made in counts) and Counter.made == 16


def test_calls_on_an_instance_run_in_order_beside_the_python_tool(words, landlock):
    events = []

    class Managed(Counter):
        async def __aenter__(self):
            events.append("enter")

        async def __aexit__(self, *_):
            events.append("exit")

    calls = [("add", {"n": 1}), ("close", {}), ("add", {"n": 3}), ("python", {"code": "6 * 7"})]
    turn = "".join(f"<tool_call>{json.dumps({'name': name, 'arguments': given})}</tool_call>" for name, given in calls)
    settings = EnvironmentSettings(agent={"factory": Managed, "tools": "python"})
    with open_environment(settings, words, chat("qwen2_5")) as environment:
        assert [tool["function"]["name"] for tool in environment.tools] == ["python", "add", "close"]
        episode = finish(environment.begin(Problem("?", columns={"start": 1})))
        observation = finish(environment.act(episode, [turn], ""))
    assert [message["content"] for message in observation.messages[1:]] == ["2", "4", "7", "42"]
    assert events == ["enter", "exit"] * 2


def test_the_python_tool_is_confined_and_tells_what_went_wrong(words, tmp_path, landlock):
    (tmp_path / "secret").write_text("key")
    settings = EnvironmentSettings(agent={"tools": "python"}, sandbox={"seconds": 0.3})
    with open_environment(settings, words, chat("qwen2_5")) as environment:

        def result(code):
            turn = json.dumps({"name": "python", "arguments": {"code": code}})
            return respond(environment, f"<tool_call>{turn}</tool_call>").messages[-1]["content"]

        assert [result(code) for code in ("x = 1", "print(2)\n'a'")] == ["(no output)", "2\n'a'"]
        assert result("print(0)\nx").endswith("NameError: name 'x' is not defined\n0")
        assert "PermissionError" in result(f"open({str(tmp_path / 'secret')!r}).read()")
        assert result("import time\ntime.sleep(3)") == "Stopped at the limit on time."


@pytest.mark.parametrize(("template", "stop"), [("qwen2_5", "<|im_end|>"), ("llama3_1", "<|eot_id|>"), ("qwen2_5", "")])
def test_messages_read_as_the_template_would_have_written_them(words, template, stop):
    render = find_template(words, chat(template)).unchecked
    asked = [{"role": "user", "content": "Guess."}]
    replies = [{"role": "user", "content": "Higher."}, {"role": "user", "content": "<|im_start|>" + "word " * 99}]
    observation = Messenger(words, chat(template), 100).observation("5", stop, replies)
    assert render(asked) + "5" + stop + words.decode(observation.tokens) == render([*asked, *observation.messages])
    assert len(observation.tokens) <= 100 and observation.messages[-1]["content"].startswith("< |im_start|>word")


def test_a_plain_function_may_answer_in_messages(model_folder, tmp_path, updates):
    agent = {"environment": lambda problem, turns: [{"role": "system", "content": "no"}]}
    looping.train(model_folder(), tmp_path, agent=agent, max_tokens=20, steps=1)
    seen = {tiny.tokenizer().decode(term.segment.parent.tokens) for term in updates[0] if term.segment.depth > 1}
    assert seen == {"<system>no<bot>"}


class Mute:
    def reset(self):
        return "a" * 50

    def step(self, turn):
        return None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": {"dialogue": Mute}}, "no such method"),
        ({"reward": "environment"}, "no such method"),
        ({"agent": {"dialogue": Counter}}, "needs a method 'step'"),
        ({"agent": {"factory": dict}}, "needs a method 'reset'"),
        ({"agent": {"dialogue": lambda: 1 / 0}}, "could not be made: ZeroDivisionError"),
        ({"agent": {"dialogue": Mute, "factory": Counter}}, "one environment"),
        ({"agent": {"tools": "python", "branch": "copy"}}, "agent.branch copy is for"),
        ({"agent": {"dialogue": Mute, "observation_tokens": 9}, "reward": "math"}, "never cut"),
    ],
)
def test_bad_environments_are_refused(model_folder, tmp_path, settings, message):
    with pytest.raises(RollwiseError, match=message):
        Trainer(model_folder(), looping.ROWS, out=tmp_path, **looping.SMALL | settings).train()
