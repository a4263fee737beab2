"""A training step on fake CUDA tensors, which needs no GPU: what it moves, when it waits, and whether it compiles.

    python benchmarks/dry_gpu.py [--model Qwen3.5-0.8B]

The model has a published shape. Every answer runs to the full length, and the cache holds all of them at once.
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
from workloads import GEMMA4, GPT_OSS, GRANITE4, LR, QWEN3, QWEN3_5, SAMPLES

from rollwise.backends.base import Policy
from rollwise.backends.cuda import decode
from rollwise.backends.cuda.backend import available
from rollwise.backends.flat import Flat
from rollwise.backends.kv_cache import PAGE
from rollwise.backends.memory import batch_tokens
from rollwise.backends.stock.attention import IMPLEMENTATION
from rollwise.backends.stock.layers import observe_layers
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

MODELS = {
    "Qwen3-1.7B": ("qwen3", QWEN3["1.7B"]),
    "Qwen3.5-0.8B": ("qwen3_5_text", QWEN3_5),
    "Granite-4.0-H-1B": ("granitemoehybrid", GRANITE4),
    "Gemma-4-E2B": ("gemma4_text", GEMMA4),
    "gpt-oss-20b": ("gpt_oss", GPT_OSS),
}


def fake_model(args, device, dtype=torch.float32):
    family, shape = MODELS[args.model]
    config = transformers.AutoConfig.for_model(family, **shape | args.changes)
    experts = {"experts_implementation": "grouped_mm"} if family == "gpt_oss" else {}  # or it asks for the card's name
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **experts).eval()
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.set_attn_implementation(IMPLEMENTATION)
    return model


def fake_policy(args):
    """As the start-up check would leave it. That compares values, so it cannot run here."""
    dtype = getattr(torch, args.dtype)
    model = fake_model(args, "cuda:0", dtype if args.lora else torch.float32)
    policy = Policy(model, None, frozenset(), dtype, EngineSettings(device="cuda"), backend=Flat())
    layers = observe_layers(policy)
    row = (args.tokens + 3 * PAGE) * layers.bytes_per_token(dtype) + 2 * layers.state_bytes
    cache_gb = args.rows * row * (2 if layers.states else 1) / GIB  # keys and states have at least half each
    policy.settings = EngineSettings(device="cuda", cache_gb=cache_gb, max_rows=args.rows)
    backends = {backend.name: backend for backend in available(policy, layers, flash=dtype == torch.bfloat16)}
    policy.backend = backends[args.kernels or next(iter(backends))]
    if args.lora:
        with torch.device("cuda:0"), mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
            policy.adapter = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    return policy


class Cache:
    """The kernels reach the cache and attention's parts through addresses, so their bytes come from the plan."""

    def __init__(self, policy, rows):
        config = policy.model.config
        kinds = [kind for kind in config.layer_types if kind != "linear_attention"]
        self._windows = [config.sliding_window if kind == "sliding_attention" else math.inf for kind in kinds]
        self._shapes = policy.backend.layers.shapes
        self._heads = config.num_attention_heads
        self._states = rows * policy.backend.layers.state_bytes
        self._plan_reads = decode.plan_reads

    def plan_reads(self, *given):
        reads = self._plan_reads(*given)
        page, start, fill = reads.pages.T
        self.moved = self.least = 2 * self._states  # each is read and written
        for shape, window in zip(self._shapes, self._windows, strict=True):
            token = 2 * shape.heads * (shape.key_dim + shape.value_dim)
            seen = fill * (start + fill > (start + fill).max(initial=0) - window)
            before = np.cumsum([0, *seen])
            read = (before[reads.tasks[:, 1]] - before[reads.tasks[:, 0]]).sum()
            part = self._heads * shape.key_dim * (2 + 4 + 4)  # its query is read, and its result is written and read
            self.moved += int(read * token + len(reads.readers) * part)
            self.least += int(seen[np.unique(page, return_index=True)[1]].sum() * token)
        return reads


def sample(card, policy, args):
    """The answers, and the counts of the decode steps."""
    cache = Cache(policy, args.rows)
    head = policy.model.lm_head.weight
    tables = [each.weight for each in policy.model.modules() if isinstance(each, torch.nn.Embedding)]
    weights = 2 * (policy.model.num_parameters() - sum(table.numel() for table in tables if table is not head))
    roots = [Segment(np.full(args.prompt_tokens, key, np.int32), key=key) for key in range(args.rows // SAMPLES)]
    sampler = TreeSampler(policy, Truncation(), Ledger())
    bursts = []
    with mock.patch.object(decode, "plan_reads", cache.plan_reads), sampler.session():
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
            moved = cost["bytes"] / steps + cache.moved
            bursts.append(
                {
                    "tokens": args.prompt_tokens + done + steps,
                    "live_cache_gb": round(cache.least / 1e9, 2),
                    "moved_gb": round(moved / 1e9, 2),
                    "times_weights_and_cache": round(moved / (weights + cache.least), 3),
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
        model = fake_model(args, "cpu")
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
    parser.add_argument("--model", choices=MODELS, default="Qwen3-1.7B")
    parser.add_argument("--changes", type=json.loads, default={}, help="to its configuration, as JSON")
    for flag, default in {"--rows": 256, "--prompt-tokens": 256, "--tokens": 4096}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--kernels", choices=["triton", "captured", "paged"], help="by default the best")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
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
        report = {"kernels": policy.backend.name, "decode": decoded}
        if not args.lora:
            report["learner"] = learn(card, policy, answers[: args.trained], args)
        with TreeSampler(policy, Truncation(), Ledger()).session():
            report["graphs_after_two_rollouts"] = card.counts["graphs"]
    report["compiled"] = {f"sm{capability}": list(compiled(card, capability)) for capability in args.compile}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
