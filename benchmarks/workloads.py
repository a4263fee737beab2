"""The workloads of the step benchmark, the same for rollwise and for TRL."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from rollwise.data.generated import generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
LR = 1e-6
ONE_TILE = {"do_image_splitting": False}
INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."


@dataclass(frozen=True)
class Workload:
    prompts: int
    max_tokens: int
    shots: int
    coin: bool
    """Reward by a coin toss, so that nearly every group has a gradient; or else by the answer."""
    steps: int
    """Timed steps, after one for warming up."""
    pictures: bool = False
    same_shots: bool = False
    """Whether all prompts have the same examples."""

    @property
    def model(self):
        return "HuggingFaceTB/SmolVLM-256M-Instruct" if self.pictures else MODEL


WORKLOADS = {
    "live": Workload(prompts=4, max_tokens=128, shots=0, coin=True, steps=3),
    "real reward": Workload(prompts=4, max_tokens=128, shots=0, coin=False, steps=4),
    "long prompt": Workload(prompts=2, max_tokens=32, shots=4, coin=True, steps=3),
    "no examples": Workload(prompts=8, max_tokens=32, shots=0, coin=True, steps=2),
    "same examples": Workload(prompts=8, max_tokens=32, shots=4, coin=True, steps=2, same_shots=True),
    "pictures": Workload(prompts=1, max_tokens=16, shots=0, coin=True, steps=3, pictures=True),
}


def rows(workload, gsm8k, count):
    """Chat prompts from GSM8K's training file, in its order."""
    if workload.pictures:
        for problem in generate(f"shapes,count={count}"):
            yield {"prompt": [{"role": "user", "content": problem.prompt}], "image": problem.pictures[0].pixels()}
        return
    problems = map(json.loads, Path(gsm8k).read_text("utf-8").splitlines())
    shots = []
    for _ in range(count):
        if not (shots and workload.same_shots):
            shots = [next(problems) for _ in range(workload.shots)]
        problem = next(problems)
        text = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in shots)
        text = re.sub("<<.*?>>", "", text)  # the data set's notes for a calculator
        text += f"Question: {problem['question']}\nAnswer:" if shots else f"{problem['question']}\n{INSTRUCTION}"
        gold = problem["answer"].rpartition("#### ")[2].replace(",", "")
        yield {"prompt": [{"role": "user", "content": text}], "answer": gold}


def coin(completions, **_):
    return [float(random.random() < 0.5) for _ in completions]


def _qwen(vocabulary, hidden, inner, heads, kv_heads, tied, layers=28):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}


QWEN = {"1.5B": _qwen(151936, 1536, 8960, 12, 2, tied=True), "7B": _qwen(152064, 3584, 18944, 28, 4, tied=False)}
"""The shapes of Qwen2.5."""
QWEN3_4B = _qwen(151936, 2560, 9728, 32, 8, tied=True, layers=36) | {"head_dim": 128}


def _qwen3(hidden, inner):
    return _qwen(151936, hidden, inner, 16, 8, tied=True) | {"head_dim": 128, "max_position_embeddings": 40960}


QWEN3 = {"0.6B": _qwen3(1024, 3072), "1.7B": _qwen3(2048, 6144)}

QWEN3_5 = _qwen(248320, 1024, 3584, 8, 2, tied=True, layers=24) | {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
"""The language model of Qwen3.5-0.8B, in which three layers of the gated delta rule precede each one of attention."""

GEMMA4 = _qwen(262144, 1536, 6144, 8, 1, tied=True, layers=35) | {"head_dim": 256, "global_head_dim": 512}
GEMMA4 |= {"sliding_window": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
"""The language model of Gemma 4 E2B. Each fifth layer has full attention, and the last ones read earlier keys."""

GPT_OSS = _qwen(201088, 2880, 2880, 64, 8, tied=False, layers=24) | {"head_dim": 64, "num_local_experts": 32}
"""gpt-oss-20b, whose layers have sinks, and in turn a window of 128 tokens."""

GRANITE4 = _qwen(100352, 1536, 4096, 12, 4, tied=True, layers=40) | {
    "layer_types": ["full_attention" if layer % 10 == 5 else "linear_attention" for layer in range(40)],
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "num_local_experts": 0,
    "shared_intermediate_size": 4096,
}
"""Granite-4.0-H-1B, with nine layers of Mamba 2 to each one of attention."""


def save_qwen3_5(folder, layers):
    """Random weights in that shape, with SmolLM2's tokenizer filled up to its vocabulary."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.Qwen3_5TextConfig(**QWEN3_5 | ends | {"num_hidden_layers": layers})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    stored = json.loads(Path(folder, "tokenizer.json").read_text("utf-8"))
    stored["model"]["vocab"] |= {f"Ġfiller{token}": token for token in range(len(tokenizer), config.vocab_size)}
    Path(folder, "tokenizer.json").write_text(json.dumps(stored), "utf-8")
