"""How a step's time and a run's memory grow, with each size at its usual value and at ten times that.

    python benchmarks/growth.py

RePO trains a small random model through the real loop, so that the engine's own costs show. It has no stop token, and
every answer reaches the limit. Each run has a process of its own. Run nothing else meanwhile.
"""

import multiprocessing
import resource
import string
import tempfile
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import psutil
import tokenizers
import transformers
from workloads import coin

from rollwise import Trainer

USUAL = {"max_tokens": 64, "samples": 8, "prompts": 4, "replay.capacity": 16, "steps": 5}
SHORT = {"max_tokens": 8}
SIZES = {  # what grows, with any other settings that it needs in order to show
    "max_tokens": {},
    "samples": {},
    "prompts": {},
    "replay.capacity": SHORT | {"steps": 30},
    "steps": SHORT | {"steps": 100},
}


def save_model(folder):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: i for i, c in enumerate(string.printable)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(string.printable), bos_token_id=None, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def run(model, settings):
    """The last steps' median time, the memory at the first reward and at the last, and the peak."""
    resident = []

    def reward(completions, **_):
        resident.append(psutil.Process().memory_info().rss / 2**20)
        return coin(completions)

    data = [{"prompt": f"{index:32}"} for index in range(settings["prompts"])]
    with tempfile.TemporaryDirectory() as out:
        fixed = {"replay.samples": 8, "engine.device": "cpu", "engine.batch_tokens": 2048, "log.quiet": True}
        fixed |= {"eval.holdout": None}
        rows = Trainer(model, data, reward, "repo", out=out, **fixed, **settings).train().metrics
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return median(row["step_time"] for row in rows[-max(3, len(rows) // 5) :]), resident[0], resident[-1], peak


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as model, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        save_model(model)
        results = {}
        for name, more in SIZES.items():
            for factor in (1, 10):
                settings = USUAL | more | {name: factor * (USUAL | more)[name]}
                if str(settings) not in results:
                    results[str(settings)] = pool.submit(run, model, settings).result()
                seconds, first, last, peak = results[str(settings)]
                memory = f"MiB: {first:.0f} at first, {last:.0f} at last, {peak:.0f} at the peak"
                print(f"{name:16}{settings[name]:5}  {seconds:6.3f} s a step;  {memory}", flush=True)
