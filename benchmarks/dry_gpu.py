"""A training step on fake CUDA tensors, which needs no GPU: what it moves, when it waits, and whether it compiles.

    python benchmarks/dry_gpu.py

The model has the shape of Qwen3-1.7B. Every answer runs to the full length, and the cache holds all of them at once.
"""

import argparse
import dataclasses
import importlib
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers
import triton
from fake_cuda import Card
from transformers.initialization import no_init_weights
from workloads import LR, QWEN3, SAMPLES

from rollwise.backends.base import Policy
from rollwise.backends.cuda import decode
from rollwise.backends.cuda.backend import Cuda
from rollwise.backends.kv_cache import PAGE, KVShape, Layers
from rollwise.backends.memory import batch_tokens
from rollwise.backends.stock.attention import IMPLEMENTATION
from rollwise.inference.request import Request
from rollwise.inference.scheduler import TreeSampler
from rollwise.learner.learner import Learner
from rollwise.learner.packing import micro_batches
from rollwise.learner.passes import Pass
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.head import CHUNK_LOGITS
from rollwise.models.memory import GIB, Machine
from rollwise.models.settings import EngineSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment, Term


def fake_model(layers, device, dtype=torch.float32):
    config = transformers.Qwen3Config(**QWEN3["1.7B"] | {"num_hidden_layers": layers})
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.set_attn_implementation(IMPLEMENTATION)
    return model


def fake_policy(args):
    """As the start-up check would leave it. That compares values, so it cannot run here."""
    model = fake_model(args.layers, "cuda:0", torch.bfloat16 if args.lora else torch.float32)
    config = model.config
    layers = Layers((KVShape(config.num_key_value_heads, config.head_dim, config.head_dim),) * args.layers)
    cache_gb = args.rows * (args.tokens + 3 * PAGE) * layers.bytes_per_token(torch.bfloat16) / GIB
    settings = EngineSettings(device="cuda", cache_gb=cache_gb, max_rows=args.rows)
    policy = Policy(model, None, frozenset(), torch.bfloat16, settings, backend=Cuda(layers, args.kernels, flash=True))
    if args.lora:
        with torch.device("cuda:0"), mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
            policy.adapter = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    return policy


class Attention:
    """The attention kernels reach the cache and their parts through addresses, so their bytes come from the plan."""

    def __init__(self, policy):
        self._token = policy.backend.layers.bytes_per_token(policy.dtype)
        config = policy.model.config
        self._queries = config.num_hidden_layers * config.num_attention_heads * config.head_dim
        self._plan_reads = decode.plan_reads

    def plan_reads(self, *given):
        reads = self._plan_reads(*given)
        page, _, fill = reads.pages.T
        filled = np.cumsum([0, *fill])
        read = (filled[reads.tasks[:, 1]] - filled[reads.tasks[:, 0]]).sum()
        part = self._queries * (2 + 4 + 4)  # its query is read, and its result is written and read
        self.moved = int(read * self._token + len(reads.readers) * part)
        self.live = int(fill[np.unique(page, return_index=True)[1]].sum() * self._token)
        return reads


def sample(card, policy, args):
    """The answers, and the counts of the decode steps."""
    attention = Attention(policy)
    card.on_replay = lambda: card.counts.update(bytes=attention.moved)
    weights = 2 * policy.model.num_parameters()
    roots = [Segment(np.full(args.prompt_tokens, key, np.int32), key=key) for key in range(args.rows // SAMPLES)]
    sampler = TreeSampler(policy, Truncation(), Ledger())
    bursts = []
    with mock.patch.object(decode, "plan_reads", attention.plan_reads), sampler.session():
        length = args.tokens - args.prompt_tokens
        # Fake draws all agree, so only their temperatures keep the answers from sharing a row.
        requests = [Request(1 + place / 100, length) for place in range(SAMPLES)]
        answers = [sampler.submit(root, request) for root in roots for request in requests]
        waits = card.counts["waits"]
        sampler._queue()
        sampler._admit()
        for done in range(0, length, sampler.stride):
            steps = min(sampler.stride, length - done)
            before = card.counts.copy()
            sampler.step()
            cost = card.counts - before
            bursts.append(
                {
                    "tokens": args.prompt_tokens + done + steps,
                    "live_cache_gb": round(attention.live / 1e9, 2),
                    "moved_gb": round(cost["bytes"] / steps / 1e9, 2),
                    "times_weights_and_cache": round(cost["bytes"] / steps / (weights + attention.live), 3),
                    "kernels": cost["kernels"] // steps,
                }
            )
    assert all(len(answer.tokens) == length for answer in answers)
    return answers, {
        "weights_gb": round(weights / 1e9, 2),
        "tokens_per_wait": length / (card.counts["waits"] - waits),
        "steps": [burst for burst in bursts if burst is bursts[0] or burst["tokens"].bit_count() == 1],
    }


def learn(card, policy, answers, args):
    """Autograd refuses CUDA tensors without a GPU. So one forward pass is on those, and the update on CPU ones."""
    for place, answer in enumerate(answers):
        answer.tokens[0] = place  # or the learner would merge them
    terms = [Term(answer, (-1) ** place, 1) for place, answer in enumerate(answers)]
    budget = batch_tokens(policy.settings, policy.model.config, Machine.here(policy.settings))
    Pass(next(micro_batches(terms, budget)), policy.device, Truncation(), Ledger()).logprobs(policy)

    # Log-probs are not real here, so the learner's guard must not judge them.
    changes = {"device": "cpu", "batch_tokens": budget, "checkpointing": "never", "largest_gap": math.inf}
    with mock.patch.object(card, "fakes_host", True):
        model = fake_model(args.layers, "cpu")
    policy = dataclasses.replace(policy, model=model, settings=policy.settings.model_copy(update=changes))
    ledger = Ledger()
    card.operators.clear()
    with mock.patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["cuda"]):
        Learner(policy, LossSettings(), OptimSettings(), Truncation(), ledger).learn([terms], LR)
    attention = {name: count for name, count in card.operators.items() if "attention" in name}
    return {"tokens": ledger["tokens/backward"], "updates": policy.version, "attention": attention}


def compiled(card, capability):
    for kernel in card.compile(capability):
        with tempfile.TemporaryDirectory() as folder:
            (binary := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        yield {
            "name": kernel.name,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
            "shared_bytes": kernel.metadata.shared,
            "prefetches": bool(re.search(r"cp\.async\.cg.*0x10", kernel.asm["ptx"])),
            "tensor_cores": bool(re.search(r"mma(_async)?\.sync", kernel.asm["ptx"])),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"--layers": 28, "--rows": 256, "--prompt-tokens": 256, "--tokens": 4096}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--kernels", choices=["triton", "captured"], default="triton")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="an adapter, for decoding only")
    parser.add_argument("--trained", type=int, default=SAMPLES, help="how many of the answers the learner gets")
    parser.add_argument("--compile", type=int, nargs="*", default=[80, 90], help="compute capabilities")
    args = parser.parse_args()

    if args.lora:
        importlib.import_module("bitsandbytes")  # peft would, and by then it would take the fake card for a real one
    card = Card(80)
    with card.present():
        policy = fake_policy(args)
        answers, decoded = sample(card, policy, args)
        report = {"decode": decoded}
        if not args.lora:
            report["learner"] = learn(card, policy, answers[: args.trained], args)
        with TreeSampler(policy, Truncation(), Ledger()).session():
            report["graphs_after_two_rollouts"] = card.counts["graphs"]
    report["compiled"] = {f"sm{capability}": list(compiled(card, capability)) for capability in args.compile}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
