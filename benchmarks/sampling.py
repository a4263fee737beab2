"""Sampling against vLLM, llama.cpp, `generate` and no stop strings, and a GraphPO step against flat sequences.

    python benchmarks/sampling.py GSM8K_TRAIN.jsonl --vllm .venv-vllm/bin/python

The two sides take turns, on new prompts each round. The first round is warm-up. Run nothing else meanwhile.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import cpu_vllm
import llama_cpp
import numpy as np
import torch
import transformers
from step import arithmetic, matmul_rate
from workloads import LR, MODEL, SAMPLES, WORKLOADS, coin, rows

from rollwise.config.config import Config
from rollwise.inference.request import Request
from rollwise.inference.startup import sampler_for
from rollwise.inference.vllm.sampler import sampling
from rollwise.inference.vllm.server import Server
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.ledger import Ledger
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import extend, grow
from rollwise.training.job import prepare
from rollwise.training.loop import roll_out
from rollwise.training.start import started
from rollwise.tree import Segment, Term

PROMPTS = 4
TOKENS = 128
ROUNDS = 4
UNEVEN = np.random.default_rng(0).permutation(np.geomspace(4, TOKENS, PROMPTS * SAMPLES).round().astype(int)).tolist()


def sample(state, parents, lengths, stop=()):
    """Answers of exactly these lengths, since no token stops them."""

    async def answers():
        requests = [Request(1, length, stop) for length in lengths]
        return await extend(list(zip(parents, requests, strict=True)))

    sampler = sampler_for(replace(state.policy, stop_ids=frozenset()), Truncation(), Ledger())
    return grow(sampler, [answers()])[0]


def next_trees(state):
    return state.start_trees(range(state.progress.drawn, state.progress.drawn + PROMPTS))


def groups(state, lengths):
    """Our side of a round, and its prompts for the other side."""
    roots = [tree.root for tree in next_trees(state)]
    sample(state, [root for root in roots for _ in range(SAMPLES)], lengths)
    return [root.tokens.tolist() for root in roots], arithmetic(sum(lengths), sum(len(root.tokens) for root in roots))


@contextmanager
def against_vllm(job, state, args, folder):
    def theirs(prompts):
        asked = sampling(1, Truncation()) | {"model": MODEL, "n": SAMPLES, "max_tokens": TOKENS}
        with ThreadPoolExecutor(PROMPTS) as pool:
            replies = pool.map(lambda own: server.send("POST", "/v1/completions", asked | {"prompt": own}), prompts)
        assert sum(reply.json()["usage"]["completion_tokens"] for reply in replies) == PROMPTS * SAMPLES * TOKENS

    with closing(cpu_vllm.process(args.vllm, MODEL, 0, folder / "vllm.log", args.eager)) as process:
        (server := Server(process.url, VllmSettings(), process.keep_running)).await_start()
        yield lambda: groups(state, [TOKENS] * PROMPTS * SAMPLES), theirs


@contextmanager
def against_llama_cpp(job, state, args, folder):
    def theirs(prompts):
        shortest = min(map(len, prompts))
        return llama_cpp.seconds(args.llama_cpp, folder / "model.gguf", shortest, PROMPTS * SAMPLES, TOKENS)

    llama_cpp.write_model(MODEL, folder / "model.gguf", args.llama_cpp_weights)
    yield lambda: groups(state, [TOKENS] * PROMPTS * SAMPLES), theirs


@contextmanager
def against_generate(job, state, *_):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)

    def theirs(prompts):
        batch = state.policy.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        ends = batch["input_ids"].shape[1] + torch.tensor(UNEVEN)
        stop = transformers.StoppingCriteriaList([lambda ids, *_, **__: ids.shape[1] >= ends])
        settings = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES, "max_new_tokens": TOKENS}
        model.generate(**batch, **settings, stopping_criteria=stop)

    yield lambda: groups(state, UNEVEN), theirs


@contextmanager
def against_flat(job, state, *_):
    """The flat side has our sampler and learner too, so the ratio is what sharing prefixes gains."""

    def ours():
        before = dict(job.ledger.totals())
        batch = roll_out(job.method, state)
        (terms,) = job.method.updates(batch, 1)
        state.engine.learner.learn([terms], LR)
        used = {name.partition("/")[2]: total - before.get(name, 0) for name, total in job.ledger.totals().items()}
        return (batch.trees, terms), arithmetic(**used)

    def theirs(step):
        trees, terms = step
        leaves = [leaf for tree in trees for leaf in tree.leaves()]
        answers = sample(state, [Segment(leaf.path()[0].tokens) for leaf in leaves], [leaf.written for leaf in leaves])
        trained = {term.segment for term in terms if term.advantage}
        needed = [answer for answer, leaf in zip(answers, leaves, strict=True) if trained & {*leaf.path()}]
        state.engine.learner.learn([[Term(answer, (-1) ** i, 1e-3) for i, answer in enumerate(needed)]], LR)

    yield ours, theirs


@contextmanager
def against_no_stops(job, state, *_):
    """The strings end in the commonest characters, so most tokens are looked at. None comes up, so lengths agree."""

    def answer(prompts, stop):
        roots = [Segment(tokens) for tokens in prompts]
        sample(state, [root for root in roots for _ in range(SAMPLES)], [TOKENS] * PROMPTS * SAMPLES, stop)

    def ours():
        prompts = [tree.root.tokens for tree in next_trees(state)]
        answer(prompts, tuple(f"</never>{last}" for last in " e\n."))
        return prompts, arithmetic(PROMPTS * SAMPLES * TOKENS, sum(map(len, prompts)))

    yield ours, lambda prompts: answer(prompts, ())


CASES = {
    "vllm": against_vllm,
    "llama.cpp": against_llama_cpp,
    "generate": against_generate,
    "flat": against_flat,
    "stops": against_no_stops,
}


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def compare(name, args, folder):
    data = list(rows(WORKLOADS["live"], args.gsm8k, ROUNDS * PROMPTS))
    given = {"model": MODEL, "data": data, "reward": coin, "max_tokens": TOKENS, "engine.device": "cpu"}
    given["engine.kernels"] = args.kernels
    given |= {"order.shuffle": False, "steps": ROUNDS} | ({"method": "graphpo", "prompts": 1} if name == "flat" else {})
    with (
        prepare(Config.build(given)) as job,
        started(job, None, folder) as state,
        CASES[name](job, state, args, folder) as (ours, theirs),
    ):
        rounds = []
        for _ in range(ROUNDS):
            (work, flop), own = timed(ours)
            reported, measured = timed(theirs, work)
            rounds.append((own, reported or measured, flop / matmul_rate()))
            print(
                f"{name:9} rollwise {own:5.1f} s, peer {rounds[-1][1]:5.1f} s, limit {rounds[-1][2]:4.1f} s", flush=True
            )
    own, other, limit = map(median, zip(*rounds[1:], strict=True))
    kernels = state.policy.backend.name
    print(f"{name:9} {other / own:.2f}x as fast, at {limit / own:.0%} of the limit, on {kernels} kernels.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", help="train.jsonl from github.com/openai/grade-school-math")
    parser.add_argument(
        "--vllm", default=".venv-vllm/bin/python", help="a Python with vLLM, as `make test-vllm` sets up"
    )
    parser.add_argument("--llama-cpp", default="llama-batched-bench", help="that program; conda-forge has it")
    parser.add_argument("--llama-cpp-weights", choices=["F32", "F16", "Q8_0"], default="Q8_0")
    parser.add_argument("--kernels", default="auto", help="our engine.kernels")
    parser.add_argument("--peers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--eager", action="store_true", help="vLLM without its compilation, which takes minutes")
    args = parser.parse_args()
    for peer in args.peers:
        with tempfile.TemporaryDirectory() as scratch:
            compare(peer, args, Path(scratch))
