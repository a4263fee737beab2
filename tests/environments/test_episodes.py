"""Episodes through the real loop, with every method."""

import asyncio
import itertools
import json
import threading
from pathlib import Path

import looping
import pytest
import tiny
import torch

from rollwise import RollwiseError, evaluate
from rollwise.config.config import Config
from rollwise.learner.learner import Learner
from rollwise.tree import Author, Origin

AGENT = {"stop": "a", "turns": 3, "concurrency": 1}
SIZE = {"max_tokens": 90, "steps": 4}
METHODS = {
    "grpo": {},
    "dapo": {},
    "repo": {},
    "eframe": {"samples": 2, "rehearse.every": 1},
    "graphpo": {"graph.schedule": [2, 2], "replay.enabled": True},
}


def echo(problem, turns):
    return None if turns[-1].startswith("1") else f"={len(turns[-1]) % 2}?"


def run(model_folder, out, environment=echo, agent=AGENT, **settings):
    return looping.train(model_folder(), out, agent=agent | {"environment": environment}, **SIZE | settings)


@pytest.fixture
def updates(monkeypatch):
    seen, accumulate = [], Learner.accumulate
    monkeypatch.setattr(Learner, "accumulate", lambda self, terms: seen.append(terms) or accumulate(self, terms))
    return seen


@pytest.mark.parametrize("flat", [False, True])
def test_the_gradient_is_that_of_the_policys_own_tokens(model_folder, tmp_path, monkeypatch, updates, flat):
    gradients = looping.watch_gradients(monkeypatch)
    (row,) = run(model_folder, tmp_path, steps=1, engine={"flat": flat}).metrics
    stock, words, (terms,) = tiny.stock_model(model_folder()), tiny.tokenizer(), updates
    leaves = [term for term in terms if not term.segment.children]
    assert len(leaves) == 16 and {len(leaf.segment.turns()) for leaf in leaves} == {1, 2, 3}
    for leaf in leaves:
        path = leaf.segment.path()
        for turn, observation in zip(path[1::2], path[2::2], strict=False):
            assert words.decode(observation.tokens) == echo(None, [words.decode(turn.unstopped)])
        logprobs = torch.cat([tiny.flat_logprobs(stock, turn) for turn in path[1::2]])
        assert len(logprobs) <= 90
        assert torch.allclose(logprobs, torch.cat([torch.from_numpy(t.logprobs) for t in path[1::2]]), atol=1e-4)
        (-leaf.advantage * logprobs.mean() / 16).backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(stock)) < 1e-4
    observations = [s for leaf in leaves for s in leaf.segment.path()[2::2]]
    assert row["tokens/observed"] == 3 * len(observations) == 3 * row["calls/tool"]
    assert row["tokens/generated"] == 16 * row["completions/mean_length"]
    assert row["agent/turns"] == pytest.approx(1 + len(observations) / 16)
    if not flat:  # no turn is read twice
        assert row["tokens/prefilled"] == row["tokens/observed"] + 4 * len(leaves[0].segment.path()[0].inputs)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_all_turns_and_no_observation(model_folder, tmp_path, updates, method):
    settings = {"method": method, "data": looping.ROWS[:4], **METHODS[method]}
    result = run(model_folder, tmp_path / "whole", **settings)
    terms = [term for terms in updates for term in terms]
    assert all(term.segment.author is Author.POLICY for term in terms)
    for origin in [Origin.FRESH] + [Origin.REPLAYED] * (method not in ("grpo", "dapo")):
        depths = {term.segment.depth for term in terms if term.advantage and term.segment.origin is origin}
        assert depths == {1, 3, 5}
    for term in terms:
        assert [s.author for s in term.segment.path()[2::2]] == [Author.ENVIRONMENT] * (term.segment.depth // 2)

    run(model_folder, tmp_path / "halves", **settings | {"steps": 2})
    resumed = run(model_folder, tmp_path / "halves", resume=True, **settings)
    assert [row["tokens/trained"] for row in resumed.metrics] == [row["tokens/trained"] for row in result.metrics]


def test_turns_beyond_a_graphs_last_layer_share_its_advantage(model_folder, tmp_path, updates):
    run(model_folder, tmp_path, method="graphpo", graph={"schedule": [2, 2]}, steps=2)
    credit = {term.segment: term.advantage for terms in updates for term in terms}
    tails = [segment for segment in credit if segment.depth == 5]
    assert any(credit[tail] for tail in tails) and all(credit[tail] == credit[tail.above] for tail in tails)


def test_an_episode_does_not_wait_for_the_slowest(model_folder, tmp_path):
    calls, third_turn, waits = itertools.count(), threading.Event(), []

    def blocking(problem, turns):
        if len(turns) == 3:
            third_turn.set()
        if not next(calls):
            waits.append(third_turn.wait(20))
        return "=?"

    run(model_folder, tmp_path, blocking, {"stop": "a", "turns": 4}, prompts=1, samples=8, steps=1)
    assert waits == [True]


def test_a_failing_environment_is_counted_and_a_wrong_reply_refused(model_folder, tmp_path):
    row = run(model_folder, tmp_path / "a", lambda problem, turns: 1 / 0, steps=1).metrics[-1]
    assert row["calls/tool"] == row["calls/tool_failed"] > 0
    with pytest.raises(RollwiseError, match="must return some text, or None"):
        run(model_folder, tmp_path / "b", lambda problem, turns: 7)


def test_a_long_reply_keeps_its_end_and_async_calls_share_a_loop(model_folder, tmp_path, updates):
    loops = set()

    async def rambling(problem, turns):
        loops.add(asyncio.get_running_loop())
        return "12" + "x" * 50 + "345"

    run(model_folder, tmp_path, rambling, AGENT | {"observation_tokens": 5}, steps=1)
    seen = {tiny.tokenizer().decode(term.segment.parent.tokens) for term in updates[0] if term.segment.depth > 1}
    assert seen == {"12345"} and len(loops) == 1


def test_a_saved_graphpo_run_turns_into_a_plain_tree():
    saved = Config.build({"model": "m", "data": "d", "method": "graphpo", "search.corpus": "c"})
    assert saved.graph.state == "observations" and Config.build({"method": "tree"}, saved.plain()).graph.state == "none"


def test_rewards_see_the_dialogue_as_in_trl(model_folder, tmp_path):
    seen, rows = [], [{"prompt": [{"role": "user", "content": "1"}]}] * 4
    run(model_folder, tmp_path, reward=lambda completions: seen.extend(completions) or [0] * 16, data=rows, steps=1)
    roles = {tuple(message["role"] for message in completion) for completion in seen}
    assert {("assistant", "tool") * turns + ("assistant",) for turns in range(3)} >= roles and len(roles) > 1


def test_an_evaluation_continues_with_its_episodes(model_folder, tmp_path):
    def score(agent):
        settings = {"samples": 2, "max_tokens": 60, "agent": agent | {"environment": echo}, "out": tmp_path}
        return evaluate(model_folder(), looping.ROWS, looping.starts_in_hex, **settings)

    first = score(AGENT)
    assert first["calls"] > 0 and score(AGENT) == first and score(AGENT | {"turns": 1})["calls"] == 0
    assert any(json.loads(line)["earlier"] for line in Path(first["responses"]).read_text().splitlines())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": {"turns": 2}}, "agent.turns needs"),
        ({"search": {"top_k": 2}}, "search.top_k needs"),
        ({"agent": {"environment": echo}, "search": {"corpus": "c"}}, "one environment"),
        ({"agent": {"environment": lambda: 0}}, "must take"),
        ({"agent": {"environment": echo, "observation_tokens": 10_000}}, "whole context"),
        ({"agent": {"environment": echo}, "method": "graphpo", "graph.delimiter": "x"}, "edges are its turns"),
        ({"data": [{"prompt": "<s>1"}], "search.corpus": "generated:lookup"}, "already templated"),
        ({"method": "graphpo", "graph.state": "observations"}, "is for agents"),
    ],
)
def test_bad_settings_are_refused(model_folder, tmp_path, settings, message):
    with pytest.raises(RollwiseError, match=message):
        looping.train(model_folder(), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
