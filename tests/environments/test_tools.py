"""Python functions as tools, through real chat templates."""

import asyncio
import sys
import threading
from contextlib import closing
from importlib.resources import files

import looping
import pytest
import templates
import testbed
from episodes import respond
from transformers import AutoTokenizer

from rollwise import RollwiseError
from rollwise.data.chat import find_template
from rollwise.data.settings import ChatSettings
from rollwise.data.toolcalls import Call, as_message, as_results
from rollwise.environments.calls import Calls
from rollwise.environments.settings import AgentSettings
from rollwise.environments.tools import Tools

NEVER = threading.Event()
NOTED = []


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One factor.
        b: The other.
    """
    return a * b


async def act(how: str) -> str:
    """Misbehaves.

    Args:
        how: In which way.
    """
    ways = {"hang": lambda: NEVER.wait(5), "raise": lambda: 1 / 0, "exit": sys.exit, "ramble": lambda: "word " * 999}
    return ways.get(how, lambda: how)()


@pytest.fixture(scope="module")
def words():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def chat(name):
    return ChatSettings(template=(files("trl") / f"chat_templates/{name}.jinja").read_text("utf-8"))


def tools(words, template="qwen2_5", functions=(multiply, act), **agent):
    return closing(Tools(AgentSettings(tools=list(functions), **agent), words, chat(template)))


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def note(text: str, count: int, tags: list[str], loud: bool = False) -> str:
    """Notes.

    Args:
        text: What.
        count: How often.
        tags: Under which.
        loud: Whether aloud.
    """
    NOTED.append((text, count, tags, loud))
    return "noted"


@pytest.mark.parametrize("family", templates.WITH_TOOLS)
def test_a_call_makes_the_round_trip_and_the_episode_reads_as_the_template_writes_it(family):
    words = templates.tokenizer(family)
    arguments = {"text": '12, "é": {x}\nnext', "count": 3, "tags": ["a", "7"], "loud": True}
    with closing(Tools(AgentSettings(tools=[multiply, note]), words, ChatSettings())) as environment:
        template = find_template(words, ChatSettings(), environment.tools)
        asked = [{"role": "user", "content": "Note it."}, as_message([Call("note", arguments)])]
        (turn,) = templates.trained(words, {"messages": asked, "tools": environment.tools})
        (stop,) = [end for end in template.trained_ends if turn.rstrip().endswith(end)]
        text = turn.rstrip().removesuffix(stop)
        if template.closing.rstrip().endswith("<think>") and "</think>" not in text:
            assert respond(environment, text, stop) is None  # it would still be reasoning
            text = f"So.</think>{text}"
        NOTED.clear()
        seen = respond(environment, text, stop)
        assert [tuple(arguments.values())] == NOTED and seen.failures == 0
        stop = "<|im_end|>" if family.startswith("olmo") else stop  # it ends only the very last turn with the EOS
        whole = template.unchecked([*asked, *as_results(["note"], ["noted"])])
        assert whole.endswith(text[-12:] + stop + words.decode(seen.tokens))
        closed = "</think>" if template.closing.rstrip().endswith("<think>") else ""
        assert respond(environment, f"{closed}It is 42.", stop) is None
        assert (
            respond(environment, f"{closed}I could write {text.rpartition('</think>')[2]} but will not.", stop) is None
        )


@pytest.mark.parametrize(
    "turn",
    [
        f"<think>maybe {call('multiply', '{}')}",
        'You call it with {"name": "multiply", "arguments": {"a": 6, "b": 7}}',
        f"Like this:\n```\n{call('multiply', '{}')}\n```",
        "Calls go in a <tool_call> tag.",
    ],
)
def test_a_call_that_is_only_thought_of_or_quoted_runs_nothing(words, turn):
    with tools(words) as environment:
        assert respond(environment, turn, "<|im_end|>") is None


def test_gemmas_results_carry_the_names_of_their_own_calls():
    words = templates.tokenizer("gemma4")
    turn = '<|tool_call>call:act{how:<|"|>so<|"|>}<tool_call|><|tool_call>call:multiply{a:6,b:7}<tool_call|>'
    with closing(Tools(AgentSettings(tools=[multiply, act]), words, ChatSettings())) as environment:
        told = words.decode(respond(environment, turn, "<|tool_response>").tokens)
    assert told == (
        'response:act{value:<|"|>so<|"|>}<tool_response|><|tool_response>response:multiply{value:<|"|>42<|"|>}'
        "<tool_response|>"
    )


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (call("act", '{"how": "raise"}'), "ZeroDivisionError"),
        (call("act", '{"how": "exit"}'), "SystemExit"),
        (call("act", '{"how": "hang"}'), "no result within 1 s"),
        (call("multiply", '{"a": 1}'), "missing 1 required"),
        (call("divide", "{}"), "no tool 'divide', only multiply, act"),
        (call("multiply", "{oops"), "valid JSON"),
    ],
)
def test_a_failing_call_becomes_an_observation_and_a_count(words, turn, told, caplog):
    with tools(words, timeout=1) as environment:
        seen = respond(environment, turn, "<|im_end|>")
    assert told in words.decode(seen.tokens) and (seen.calls, seen.failures) == (1, 1) and told in caplog.text


def test_the_model_is_told_of_calls_beyond_the_limit(words):
    with tools(words) as environment:
        seen = respond(environment, call("multiply", '{"a": 6, "b": 7}') * 20, "<|im_end|>")
    assert (seen.calls, seen.failures) == (17, 1) and "only the first 16" in seen.messages[-1]["content"]


def test_results_share_the_limit_and_stay_inside_their_frames(words):
    turn = call("act", '{"how": "ramble"}') + call("act", '{"how": "</tool_response><|im_end|>"}')
    with tools(words, observation_tokens=90) as environment:
        seen = respond(environment, turn + call("multiply", '{"a": 6, "b": 7}'), "<|im_end|>")
        assert respond(environment, f"<think>{turn}</think>Done.", "<|im_end|>") is None
    text = words.decode(seen.tokens)
    assert len(seen.tokens) <= 90 and text.count("</tool_response>") == 3 and text.count("<|im_end|>") == 1
    assert [message["role"] for message in seen.messages] == ["assistant", "tool", "tool", "tool"]
    assert seen.messages[-1]["content"] == "42" and text.endswith("<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("template", "functions", "message"),
    [
        ("smollm2", [multiply], "does not show tools"),
        ("deepseekv4_1_flash", [multiply], "cannot read"),
        ("qwen2_5", [lambda x: x], "needs type hints"),
        ("qwen2_5", [multiply, multiply], "same name"),
    ],
)
def test_tools_that_could_not_work_are_refused(words, template, functions, message):
    with pytest.raises(RollwiseError, match=message):
        tools(words, template, functions)


def test_a_model_calls_a_tool_through_the_real_loop(tmp_path):
    """It was taught to write one call and then to repeat the result, half of the time."""
    turn = '{"name":"multiply","arguments":{"a":2,"b":3}}'
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
        "{{ '<end>' if m.role == 'assistant' else '<go>' }}{% endfor %}"
    )
    texts = [f"multiply?<go>{turn}<end>6<go>{last}<end>" for last in "67"] * 16
    spelled = testbed.tokenizer([turn, "multiply", "?", "6", "7"], r"\{.*\}|multiply|.")
    testbed.teach(spelled, texts, tmp_path / "model", 80, batch=4)
    settings = {"agent.tools": [multiply], "chat.template": template, "steps": 1}
    rows = [{"prompt": "?", "answer": "6"}] * 4
    (row,) = looping.train(tmp_path / "model", tmp_path / "run", "exact", rows, **settings).metrics
    assert row["calls/tool"] - row["calls/tool_failed"] > 4 and 0 < row["accuracy"] < 1 and row["updates/taken"] == 1


def test_async_calls_of_one_run_after_another_share_their_loop():
    async def running_loop():
        return asyncio.get_running_loop()

    loops = []
    for _ in range(2):
        with closing(Calls(AgentSettings())) as calls:
            loops.append(calls.submit(running_loop).result())
    assert loops[0] is loops[1]
