"""How far each kind of matmul moves the log-probs and the gradient of real answers from float32's.

    python benchmarks/precision.py GSM8K_TRAIN.jsonl

The last row rounds the weights alone to 8 bits for each output, which is the least that an 8-bit sampler would err by.
"""

import argparse

import numpy as np
import torch
from workloads import MODEL, WORKLOADS, rows

from rollwise.backends.cpu.backend import Fused
from rollwise.inference.request import Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.packing import micro_batches
from rollwise.learner.passes import Pass
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import extend, grow
from rollwise.tree import Segment, Term

ANSWERS = 4
TOKENS = 40


def one_group(policy, gsm8k):
    (row,) = rows(WORKLOADS["live"], gsm8k, 1)
    prompt = policy.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
    root = Segment(np.array(prompt, np.int32))

    async def answers():
        return await extend([(root, Request(1, TOKENS))] * ANSWERS)

    (sampled,) = grow(sampler_for(policy, Truncation(), Ledger()), [answers()])
    (batch,) = micro_batches([Term(answer, 1, 1) for answer in sampled], 10**6)
    return Pass(batch, policy.device, Truncation(), Ledger())


def measure(policy, run):
    """The log-probs, and the gradient with advantages of alternating sign."""
    advantages = run.spread([(-1) ** index for index in range(ANSWERS)])
    policy.model.zero_grad()
    run.backward(policy, lambda logprobs, part: -(advantages[part] * logprobs).sum())
    return run.logprobs(policy), torch.cat([weight.grad.flatten() for weight in policy.model.parameters()])


@torch.no_grad()
def round_to_8_bits(policy):
    for weight in (weight for weight in policy.model.parameters() if weight.dim() == 2):
        step = weight.abs().amax(1, keepdim=True) / 127
        weight.div_(step).round_().mul_(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", help="train.jsonl from github.com/openai/grade-school-math")
    policy = load_policy(MODEL, EngineSettings(device="cpu", kernels="torch"), LoraSettings())
    run = one_group(policy, parser.parse_args().gsm8k)
    logprobs, gradient = measure(policy, run)
    stock = policy.backend
    for name in ("fused", "fused-int16", "fused-bfloat16"):
        policy.backend = Fused(stock.layers, name)
        own_logprobs, own_gradient = measure(policy, run)
        error = torch.dist(own_gradient.double(), gradient.double()) / gradient.double().norm()
        print(f"{name:15} log-probs {(own_logprobs - logprobs).abs().mean():.1e}  gradient {error:.1e}", flush=True)
    policy.backend = stock
    round_to_8_bits(policy)
    print(f"{'8-bit weights':15} log-probs {(run.logprobs(policy) - logprobs).abs().mean():.1e}")


if __name__ == "__main__":
    main()
