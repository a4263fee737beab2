"""A user's own agent, through the real loop."""

import asyncio
import itertools
import json
import random
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import looping
import openai
import pytest
import tiny
import torch
from programs import post, rewriting, user

from rollwise import RollwiseError, evaluate
from rollwise.tree import Author, Origin

pytestmark = pytest.mark.usefixtures("loopback_only", "no_report")

EXAMPLES = Path(__file__).parents[2] / "examples"
UNANSWERED = [{"prompt": row["prompt"]} for row in looping.ROWS]
GAP = "sampling/sampling_logp_difference/mean"


@pytest.fixture
def train(model_folder, tmp_path):
    def run(program, name="run", reward=None, data=UNANSWERED[:2], agent=(), **settings):
        usual = {"prompts": 2, "steps": 1, "agent": {"program": program, **dict(agent)}}
        return looping.train(model_folder(), tmp_path / name, reward, data, **usual | settings)

    return run


def samples(result):
    return [json.loads(line) for line in (result.folder / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("flat", [False, True])
def test_branches_are_one_answer_whose_tokens_train_once_in_their_context(
    train, model_folder, monkeypatch, updates, flat
):
    gradients = looping.watch_gradients(monkeypatch)
    result = train(rewriting, engine={"flat": flat}, **{"log.samples": 8})
    (row,), (terms,), stock = result.metrics, updates, tiny.stock_model(model_folder())
    leaves = [term for term in terms if term.segment.is_leaf]
    assert len(leaves) == len(samples(result)) == row["calls/verifier"] == 8
    assert len(terms) == len({term.segment for term in terms}) == 8 * row["agent/turns"] == 40
    for leaf in leaves:
        first, second, *ideas, last = turns = leaf.segment.turns()
        assert second.above is first and ideas[0].parent is ideas[1].parent and last is leaf.segment
        assert tiny.tokenizer().decode(last.parent.sequence()).count("<bot>") == 1
        logprobs = torch.cat([tiny.flat_logprobs(stock, turn) for turn in turns])
        assert torch.allclose(logprobs, torch.cat([torch.from_numpy(turn.logprobs) for turn in turns]), atol=1e-4)
        (-leaf.advantage * logprobs.mean() / 8).backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(stock)) < 1e-4 and row[GAP] < 1e-5
    assert row["tokens/generated"] == 8 * row["completions/mean_length"] and not row["tokens/discarded"]
    assert all(sample["response"].count("[another branch") == 3 for sample in samples(result))
    if not flat:  # no turn is read twice
        read = {segment for leaf in leaves for segment in leaf.segment.history() if segment.author is not Author.POLICY}
        assert row["tokens/prefilled"] <= sum(len(segment.inputs) for segment in read)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "repo", "loss.ratio": "sequence"},
        {"method": "eframe", "samples": 2, "explore.samples": 5, "rehearse.every": 1},
        {"method": "auto", "review.rate": 9},
    ],
    ids=lambda settings: settings["method"],
)
def test_a_buffer_brings_back_whole_episodes_after_a_resume(train, updates, settings):
    train(rewriting, steps=2, **settings)
    before = len(updates)
    train(rewriting, steps=3, resume=True, **settings)
    fresh = [term.segment for terms in updates for term in terms if term.segment.origin is not Origin.REPLAYED]
    trained = [term.segment for terms in updates[before:] for term in terms]

    def whole(leaf):
        return [turn.sequence().tolist() for turn in leaf.turns()]

    replayed = [segment for segment in trained if segment.origin is Origin.REPLAYED]
    leaves = [segment for segment in replayed if segment.is_leaf]
    assert len(replayed) == 5 * len(leaves) > 0 and all(whole(leaf) in map(whole, fresh) for leaf in leaves)


def test_the_order_in_which_calls_arrive_changes_nothing(train, updates):
    def program(base_url, api_key, prompt):
        def ask(text):
            time.sleep(random.SystemRandom().random() / 20)
            return post(base_url, api_key, [user(text)], max_tokens=3).json()["choices"][0]["message"]["content"]

        with ThreadPoolExecutor() as pool:
            ask("".join(pool.map(ask, [prompt, "a", "b"])))

    runs = [train(program, name, looping.starts_in_hex, agent={"concurrency": len(name)}) for name in ("a", "eight...")]
    first, second = (sorted((t.segment.sequence().tolist(), t.advantage, t.weight) for t in terms) for terms in updates)
    assert first == second and len(first) == 32
    assert runs[0].metrics[0]["grad_norm"] == pytest.approx(runs[1].metrics[0]["grad_norm"], rel=1e-4)


def test_episodes_that_agree_are_computed_once_though_their_calls_come_apart(train, updates, monkeypatch):
    monkeypatch.setattr("rollwise.rollout.writers._GATHER_SECONDS", 60)
    delays = itertools.count()

    def program(base_url, api_key, prompt):
        delay = next(delays) / 20
        messages = []
        for text in (prompt, "=?"):
            time.sleep(delay)
            messages.append(user(text))
            messages.append(post(base_url, api_key, messages, max_tokens=2).json()["choices"][0]["message"])
        return delay

    (row,) = train(program, prompts=1, **{"sampling.top_p": 1e-6}).metrics
    assert row["tokens/decoded"] == row["tokens/generated"] / 4 == 4
    assert row["tokens/learner"] == max(term.segment.end for term in updates[0]) - 1


def test_a_program_that_fails_costs_its_own_episode_and_its_key_is_written_nowhere(train, updates, caplog):
    places, keys = itertools.count(), []

    def program(base_url, api_key):
        keys.append(api_key)
        place = next(places)
        if place:
            post(base_url, api_key, [user("1")])
        if place == 1:
            raise ValueError(f"cannot read the reply to {api_key}")
        while place == 2:
            time.sleep(0.01)
        return -place

    result = train(program, prompts=1, samples=6, agent={"timeout": 1, "concurrency": 1}, **{"log.samples": 6})
    assert [sample["reward"] for sample in samples(result)] == [None, -5, None, -3, -4, -5]
    assert result.metrics[0]["agent/failed"] == 0.5 and len(updates[0]) == 4
    written = b"".join(path.read_bytes() for path in result.folder.rglob("*") if path.is_file()) + caplog.text.encode()
    assert "cannot read the reply" in caplog.text and len(set(keys)) == 6
    assert not any(key.encode() in written for key in keys)


def test_a_program_that_never_works_stops_the_run(train):
    with pytest.raises(RollwiseError, match=r"agent.program has given no result .*NeverCalled"):
        train(lambda base_url, api_key: 1.0, steps=5, **{"rewards.failed": "lowest"})


def test_an_async_program_is_evaluated_by_its_number_or_else_by_the_rewards(model_folder, tmp_path):
    http, judged = openai.DefaultAsyncHttpxClient(), []

    async def program(base_url, api_key, prompt):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http)
        await asyncio.gather(*(client.chat.completions.create(model="m", messages=[user(each)]) for each in "ab"))
        reply = await client.chat.completions.create(model="m", messages=[user(prompt)])
        return judged.append(reply.choices[0].message.content) if prompt == "0+0" else 1

    def reward(completions):
        assert [each[-1]["content"] for each in completions] == judged[-1:]
        return [0]

    reward.__annotations__["completions"] = "list[list[dict]]"
    for count in (1, 2):  # the second time, nothing saved is taken
        settings = {"agent": {"program": program}, "max_tokens": 4, "out": tmp_path}
        assert evaluate(model_folder(), UNANSWERED[:4], reward, **settings)["accuracy"] == 0.75
        assert len(judged) == count


def test_the_example_on_the_openai_package_trains(train):
    rows = [{"prompt": "pick", "secret": secret} for secret in range(3)]
    guess = runpy.run_path(str(EXAMPLES / "program.py"))["guess"]
    row = train(guess, data=rows, prompts=3, samples=7, max_tokens=40).metrics[0]
    assert row["updates/taken"] == 1 and row[GAP] < 1e-5 and row["agent/turns"] > 2 and not row["agent/failed"]


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case = json.loads(asked["messages"][1]["content"])
        ending = ["Score: 0", "**Score:** 4\n", "Score: 4\nis what it asks for"][len(case["answer"]) % 3]
        reply = json.dumps({"choices": [{"message": {"content": f"{case['rubric']}: {case['answer']}\n{ending}"}}]})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


def test_the_example_of_a_judge_keeps_its_reasons_and_leaves_out_what_it_garbles(train, monkeypatch):
    def program(base_url, api_key, prompt):
        post(base_url, api_key, [user(prompt)])
        return 0.5 if prompt == "own" else None

    rows = [{"prompt": prompt, "rubric": "Be brief"} for prompt in ("own", "1+1", "2+2")]
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in {"URL": f"http://127.0.0.1:{server.server_port}/v1", "MODEL": "m", "KEY": "k"}.items():
            monkeypatch.setenv(f"JUDGE_{name}", value)
        result = train(program, reward=f"{EXAMPLES}/judge.py:judge", data=rows, prompts=3, **{"log.samples": 12})
        server.shutdown()
    assert {sample["reward"] for sample in samples(result)} == {0, 0.5, 1, None}
    for sample in (sample for sample in samples(result) if sample["prompt"] != "own"):
        assert sample["judge"].startswith(f"Be brief: {sample['response']}\n")
        assert sample["reward"] == [0, 1, None][len(sample["response"]) % 3]


@pytest.mark.parametrize(
    ("program", "settings", "message"),
    [
        (rewriting, {"method": "graphpo"}, "cannot branch agent.program"),
        (rewriting, {"system": "hi"}, "writes its own messages"),
        (rewriting, {"agent": {"observation_tokens": 9}}, "never cut"),
        (rewriting, {"agent": {"tools": "python"}}, "one environment"),
        (lambda prompt: 0, {}, "must take base_url and api_key"),
        (lambda base_url, api_key, level: 0, {}, "missing a required argument: 'level'"),
        (lambda base_url, api_key: post(base_url, api_key, [user("1")]).text, {}, "returned a str"),
        (lambda base_url, api_key: post(base_url, api_key, [user("1")]).close(), {}, "needs a gold answer"),
    ],
)
def test_mistakes_are_named(train, program, settings, message):
    with pytest.raises(RollwiseError, match=message):
        train(program, **settings)
