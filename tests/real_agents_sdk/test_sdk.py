"""An agent on the OpenAI Agents SDK, with a real model: `make test-agents-sdk`."""

import runpy
from pathlib import Path

import agents
import openai

from rollwise import Trainer

TOOLS = runpy.run_path(str(Path(__file__).parents[2] / "examples/tools.py"))

agents.set_tracing_disabled(True)


async def calculate(base_url, api_key, prompt, a):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    model = agents.OpenAIChatCompletionsModel("any", client)
    agent = agents.Agent("Calculator", model=model, tools=[agents.function_tool(TOOLS["multiply"])])
    if a % 2:
        await agents.Runner.run(agent, prompt, max_turns=2)
    else:
        async for _ in agents.Runner.run_streamed(agent, prompt, max_turns=2).stream_events():
            pass


def test_an_agent_with_a_tool_trains_whether_it_streams_or_not(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [{"prompt": f"What is {a} times {a + 17}?", "answer": a * (a + 17), "a": a} for a in (41, 42)]
    settings = {"agent.program": calculate, "chat.template": TOOLS["TEMPLATE"], "max_tokens": 40, "log.samples": 12}
    result = Trainer(model, rows, prompts=2, samples=6, steps=1, lr=3e-5, out=tmp_path, **settings).train()
    (row,) = result.metrics
    assert row["updates/taken"] == 1 and row["sampling/sampling_logp_difference/mean"] < 0.05
    assert row["calls/tool"] == round(12 * (row["agent/turns"] - 1))  # every second call continued its first
    written = (tmp_path / "samples.jsonl").read_text()
    assert all(f"user\\n{each['answer']}\\n" in written for each in rows)
