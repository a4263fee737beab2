"""The memory estimate of `--dry-run`, beside measured small runs and for the large recipes on GPUs.

    python benchmarks/memory.py [--runs NAME ...]

The runs train SmolLM2-135M-Instruct on the CPU. Nothing large is downloaded.
"""

import argparse
import contextlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
from workloads import MODEL, QWEN, QWEN3_4B

from rollwise.config.config import Config, read_recipe
from rollwise.models.loading import outline
from rollwise.models.memory import GIB, Machine
from rollwise.training.estimate import estimate, estimate_memory
from rollwise.training.job import prepare

HERE = Path(__file__).parent
SMALL = {"model": MODEL, "data": "generated:words", "reward": f"{HERE / 'workloads.py'}:coin", "steps": 2}
SMALL |= {"prompts": 2, "samples": 8, "max_tokens": 16, "engine.device": "cpu", "log.quiet": True}
RUNS = {
    "GRPO": (1, {}),
    "GRPO, LoRA": (1, {"lora.rank": 16}),
    "GRPO, LoRA on four bits": (1, {"lora.rank": 16, "lora.four_bit": True}),
    "GRPO, 8-bit moments": (1, {"optim.state": "8bit"}),
    "GRPO, LoRA, sharded": (2, {"lora.rank": 16, "engine.shard": True}),
    "RePO": (2, {"method": "repo", "order.revisit": 1}),
    "EFRame with KL, sharded": (2, {"method": "eframe", "loss.kl": 0.01, "engine.shard": True}),
    "GraphPO, sharded": (2, {"method": "graphpo", "graph.schedule": [4, 3], "engine.shard": True}),
}
CARDS = [  # a recipe, its model's shape, its ranks and their GiB, and further settings
    ("grpo-4b-24gb", transformers.Qwen3Config(**QWEN3_4B), 1, 22, {}),
    ("grpo-4b-24gb", transformers.Qwen3Config(**QWEN3_4B), 1, 22, {"lora.four_bit": True}),
    ("grpo-1.5b-80gb", transformers.Qwen2Config(**QWEN["1.5B"]), 1, 79, {}),
    ("grpo-1.5b-80gb", transformers.Qwen2Config(**QWEN["1.5B"]), 1, 79, {"optim.state": "8bit"}),
    ("grpo-1.5b-80gb", transformers.Qwen2Config(**QWEN["1.5B"]), 1, 79, {"optim.state": "offloaded"}),
    ("grpo-7b-8x80gb", transformers.Qwen2Config(**QWEN["7B"]), 8, 79, {}),
    ("grpo-7b-8x80gb", transformers.Qwen2Config(**QWEN["7B"]), 8, 79, {"vllm.urls": ["http://127.0.0.1:8000"]}),
]
PAPERS = {  # the model's shape, and the longest prompt
    "repo-paper": (transformers.Qwen2Config(**QWEN["1.5B"]), 512),
    "eframe-paper": (transformers.Qwen2Config(**QWEN["7B"]), 2048),
    "graphpo-paper": (transformers.Qwen2Config(**QWEN["7B"]), 1024),
    "eframe-geometry3k": (
        transformers.Qwen2_5_VLConfig(text_config=QWEN["7B"], vision_config={"hidden_size": 1280}),
        2048,
    ),
}


def alone(command):
    return contextlib.nullcontext([subprocess.Popen([sys.executable, "-m", "rollwise", *command])])


def measure(ranks, settings):
    """The largest peak of any one process."""
    launched = runpy.run_path(str(HERE.parent / "tests/ranks.py"))["launched"]  # as torchrun, but on loopback alone
    with tempfile.TemporaryDirectory() as folder:
        (recipe := Path(folder, "recipe.yaml")).write_text(json.dumps(settings | {"out": f"{folder}/run"}))
        command = ["train", str(recipe)]
        with launched(ranks, [command], Path(folder)) if ranks > 1 else alone(command) as processes:
            _, statuses, usages = zip(*(os.wait4(process.pid, 0) for process in processes), strict=True)
    if any(statuses):
        sys.exit(f"The run failed: {settings}")
    return max(usage.ru_maxrss for usage in usages) * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS), help="By default, all.")
    for name in parser.parse_args().runs:
        ranks, more = RUNS[name]
        with prepare(Config.build(SMALL | more)) as job:
            expected = estimate_memory(job, Machine.here(job.config.engine), ranks).peak
        found = measure(ranks, SMALL | more)
        print(f"{name}, {ranks} ranks: {expected / GIB:.2f} GiB estimated, {found / GIB:.2f} measured", flush=True)

    print("GiB on each GPU: resident, sampling, learning and the peak")
    for name, shape, ranks, gib, more in CARDS:
        config = Config.build(more, read_recipe(HERE.parent / "recipes" / f"{name}.yaml"))
        prompt = config.dataset.max_prompt_tokens
        found = estimate(config, outline(shape, False), prompt, Machine.gpu(config.engine, gib), ranks)
        parts = found.resident, found.sampling, found.learning, found.peak
        print(f"{name:15}", *(f"{part / GIB:5.1f}" for part in parts), more)

    print("GiB on each GPU of 80, while learning, for 1, 8 and 16 ranks")
    for name, (shape, prompt) in PAPERS.items():
        config = Config.build({"engine.shard": True}, read_recipe(HERE.parent / "recipes" / f"{name}.yaml"))
        model = outline(shape, hasattr(shape, "vision_config"))
        machine = Machine.gpu(config.engine, 80)
        found = [estimate(config, model, prompt, machine, ranks) for ranks in (1, 8, 16)]
        cells = [f"{(each.resident + each.learning) / GIB:4.0f}" for each in found]
        print(f"{name:18} {model.num_parameters() / 1e9:.2f}B", *cells)
