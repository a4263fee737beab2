"""What rounding to 16 bits does to each check of log-probs, beside what real faults do to it.

    python benchmarks/rounding.py HuggingFaceTB/SmolLM2-135M-Instruct [--device cuda] [--seeds 12] [--dtype float16]

`backends/tolerances.py` takes its tolerances from this. A cell is the least and the largest gap over the seeds.
"""

import argparse
import dataclasses
import functools
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch

from rollwise.backends.check import ToyTree
from rollwise.backends.stock import paged_attention as paged
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.runner import StockRunner
from rollwise.inference.request import Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.inference.vllm.check import TEXT
from rollwise.learner.learner import Learner
from rollwise.learner.packing import micro_batches
from rollwise.learner.passes import Pass
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment, Term

QUESTIONS = ["What is 17 + 25?", "Name a river.", "Tom has 3 pens and buys 9. How many has he?", "Why is ice slippery?"]


def after_init(plan, change):
    init = plan.__init__

    def changed(self, *given):
        init(self, *given)
        change(self)

    return mock.patch.object(plan, "__init__", changed)


def scaled(plan, factor):
    attend = plan.attend

    def changed(self, query, key, value, layer):
        return attend(self, query, key, value, dataclasses.replace(layer, scale=layer.scale * factor))

    return mock.patch.object(plan, "attend", changed)


def one_further(plan):
    plan.positions = plan.positions + 1


def without_first_page(plan):
    plan._padding[:, 0] = max(-1e30, torch.finfo(plan._padding.dtype).min)


def without_newest_key(plan):
    for batch in plan._batches:
        batch._query_positions = batch._query_positions - 1


def siblings_visible(plan):
    plan.horizon.fill_(len(plan.tokens))


def counted_through(plan):
    plan.positions = torch.arange(len(plan.tokens), device=plan.tokens.device)


def without_temperature():
    draw = StockRunner.draw
    return mock.patch.object(StockRunner, "draw", lambda self, rows, logits, cut: draw(self, rows, logits * 0.7, cut))


DECODE_FAULTS = {
    "decode: position off by one": lambda: after_init(paged.Decode, one_further),
    "decode: newest key unseen": lambda: after_init(paged.Decode, without_newest_key),
    "decode: first page lost": lambda: after_init(paged.Decode, without_first_page),
    "decode: scale 0.7 of its value": lambda: scaled(paged.Decode, 0.7),
}
TREE_FAULTS = {
    "tree: siblings see each other": lambda: after_init(Packed, siblings_visible),
    "tree: positions count through": lambda: after_init(Packed, counted_through),
    "tree: scale 0.7 of its value": lambda: scaled(Packed, 0.7),
}


def sampled(policy, seed, temperature=1.0):
    """A very small step: 4 answers of up to 12 tokens, with advantages of both signs."""
    chat = [{"role": "user", "content": QUESTIONS[seed % len(QUESTIONS)]}]
    text = policy.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    root = Segment(np.array(policy.tokenizer.encode(text, add_special_tokens=False), np.int32), key=seed)
    sampler = sampler_for(policy, Truncation(), Ledger())
    with sampler.session():
        answers = [sampler.submit(root, Request(temperature, 12)) for _ in range(4)]
        while not all(answer.finish for answer in answers):
            sampler.step()
    return [Term(answer, (-1) ** place, 1) for place, answer in enumerate(answers)]


def token_gaps(policy, terms):
    """What the learner's guard takes the mean of."""
    (batch,) = micro_batches(terms, 10**6)
    own = Pass(batch, policy.device, Truncation(), Ledger()).logprobs(policy).cpu().numpy()
    return np.abs(own - np.concatenate([term.segment.logprobs for term in batch.terms]))


def sampled_gap(policy, seed, temperature=1.0):
    return float(token_gaps(policy, sampled(policy, seed, temperature)).mean())


def stale_gap(model, engine, lr, seed):
    """Of other answers to the same prompt after AdamW's first step, which moves every weight by the whole rate."""
    policy = load_policy(model, engine, LoraSettings())
    trained = sampled(policy, seed)
    waiting = sampled(policy, seed + len(QUESTIONS))
    Learner(policy, LossSettings(), OptimSettings(), Truncation(), Ledger()).learn([trained], lr)
    return float(token_gaps(policy, waiting).mean())


@torch.no_grad()
def text_logprobs(policy):
    """Of the text by which a server is checked."""
    tokens = policy.tokenizer.encode(TEXT, add_special_tokens=False)
    logits = policy.backend.logits(policy, Segment(np.array(tokens, np.int32)))
    return logits.float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def show(name, check, fault, seeds):
    with fault():
        gaps = [check(seed) for seed in range(seeds)]
    print(f"{name:60}{min(gaps):8.3f}{max(gaps):8.3f}", flush=True)


def measure(model, device, seeds, dtype):
    engine = EngineSettings(device=device, dtype=dtype, kernels="torch")
    policy = load_policy(model, engine, LoraSettings())
    checks = {
        "start-up, tree": (lambda seed: ToyTree(policy, seed).forward_gap(), TREE_FAULTS),
        "start-up, decode": (lambda seed: ToyTree(policy, seed).decode_gap(), DECODE_FAULTS),
        "guard": (lambda seed: sampled_gap(policy, seed), DECODE_FAULTS),
    }
    print(model)
    for title, (check, faults) in checks.items():
        show(f"{title}; rounding alone", check, nullcontext, seeds)
        for name, fault in faults.items():
            show(f"{title}; {name}", check, fault, min(seeds, 2))
    show("guard; temperature 0.7 ignored", lambda seed: sampled_gap(policy, seed, 0.7), without_temperature, 2)
    for lr in (1e-6, 1e-5, 3e-5):
        show(f"guard; one update later, at lr {lr:g}", functools.partial(stale_gap, model, engine, lr), nullcontext, 2)

    half = load_policy(model, engine)  # weights in 16 bits too, as a server and LoRA have them
    show("start-up, tree; rounded weights", lambda seed: ToyTree(half, seed).forward_gap(), nullcontext, seeds)
    show("start-up, decode; rounded weights", lambda seed: ToyTree(half, seed).decode_gap(), nullcontext, seeds)
    show("guard; rounded weights", lambda seed: sampled_gap(half, seed), nullcontext, seeds)
    show("guard; the worst single token", lambda seed: token_gaps(half, sampled(half, seed)).max(), nullcontext, seeds)
    exact = text_logprobs(dataclasses.replace(policy, dtype=torch.float32))
    show("server; against float32", lambda _: float((text_logprobs(half) - exact).abs().mean()), nullcontext, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    args = parser.parse_args()
    for each in args.models:
        measure(each, args.device, args.seeds, args.dtype)
