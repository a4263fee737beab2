"""One training step of rollwise against one of TRL, on the CPU.

    python benchmarks/step.py GSM8K_TRAIN.jsonl

Each side runs each workload in a process of its own, in turn. Run nothing else meanwhile. On a processor with
bfloat16 instructions, TRL runs in both precisions, and the faster one counts.
"""

import argparse
import functools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from workloads import LR, MODEL, ONE_TILE, SAMPLES, WORKLOADS, coin, rows, save_qwen3_5

STAGES = ("sample", "score", "learn")


def run_rollwise(workload, data, folder, args):
    from rollwise import Trainer

    reward = coin if workload.coin else "math"
    shape = {"prompts": workload.prompts, "samples": SAMPLES, "max_tokens": workload.max_tokens}
    quietly = {"order.shuffle": False, "engine.device": "cpu", "engine.kernels": args.kernels, "log.quiet": True}
    quietly |= {"eval.holdout": None}
    shape |= {"vision.args": ONE_TILE} if workload.pictures else {}
    metrics = Trainer(args.model or workload.model, data, reward, out=folder, lr=LR, **shape, **quietly).train().metrics
    totals = {stage: f"seconds/{stage}" for stage in STAGES}
    totals |= {name: f"tokens/{name}" for name in ("generated", "decoded", "prefilled", "learner", "trained")}
    return [
        {name: row[key] - earlier[key] for name, key in totals.items()}
        | {"step": row["step_time"], "signal": row["effective/prompts"]}
        for earlier, row in zip(metrics, metrics[1:], strict=False)  # noqa: RUF007
    ]


def run_trl(workload, data, folder, args, bf16=False):
    import datasets
    import transformers
    import trl

    from rollwise.data.problem import Problem
    from rollwise.rewards.scorer import Response, Scorer
    from rollwise.rewards.settings import RewardSettings

    scorer = Scorer(["math"], RewardSettings())
    steps = []

    def math(completions, answer, **_):  # the same verifier for both sides
        pairs = zip(completions, answer, strict=True)
        return [s.reward for s in scorer.score([Response(Problem("", a), c[0]["content"]) for c, a in pairs])]

    def timed(function, stage):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = function(*args, **kwargs)
            steps[-1][stage] = time.perf_counter() - began
            return result

        return call

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            steps.append({"step": time.perf_counter()})

        def on_step_end(self, *_, **__):
            row = steps[-1]
            row["step"] = time.perf_counter() - row["step"]
            row["learn"] = row["step"] - row["sample"] - row["score"]

        def on_log(self, *_, logs, **__):
            if "reward" in logs:
                steps[-1]["generated"] = logs["completions/mean_length"] * workload.prompts * SAMPLES
                steps[-1]["signal"] = 1 - logs["frac_reward_zero_std"]

    config = trl.GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=bf16,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=args.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * SAMPLES // args.trl_micro_batch,
        num_generations=SAMPLES,
        max_completion_length=workload.max_tokens,
        max_steps=len(data) // workload.prompts,
        learning_rate=LR,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    reward = coin if workload.coin else math
    reader = (
        transformers.AutoProcessor.from_pretrained(workload.model, padding_side="left", **ONE_TILE)
        if workload.pictures
        else None
    )
    dataset = datasets.Dataset.from_list(data)
    model = args.model or workload.model
    trainer = trl.GRPOTrainer(model, reward, config, dataset, processing_class=reader, callbacks=[Clock()])
    trainer._generate = timed(trainer._generate, "sample")
    trainer._calculate_rewards = timed(trainer._calculate_rewards, "score")
    trainer.train()
    return steps[1:]


SIDES = {"rollwise": run_rollwise, "TRL": run_trl, "TRL, bf16": functools.partial(run_trl, bf16=True)}


def has_bfloat16():
    import torch

    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def matmul_rate():
    """The best rate, in operations a second, that any of our matmuls reaches here on the model's shapes."""
    import torch

    from rollwise.backends.cpu.arena import Arena
    from rollwise.backends.cpu.fused.matmuls import MATMULS
    from rollwise.backends.cpu.native.library import compiled
    from rollwise.backends.kv_cache import KVShape

    library = compiled([KVShape(3, 64, 64)])
    lacking = {"fused-int16": not library, "fused-bfloat16": not has_bfloat16()}
    rates = []
    for matmul in (kind(Arena.shared(), library) for name, kind in MATMULS.items() if not lacking.get(name)):
        for count in (256, 1024):
            operands = torch.randn(count, 576), matmul.operand(torch.randn(3072, 576))
            out = torch.empty(count, 3072)
            for _ in range(12):
                began = time.perf_counter()
                matmul.multiply(*operands, out)
                rates.append(2 * count * 576 * 3072 / (time.perf_counter() - began))
    return max(rates)


def arithmetic(decoded, prefilled, learner=0, trained=0, model=MODEL, **_):
    """The FLOP of the linear layers for these counts of tokens. Prompts need no head."""
    layers, head = _flop_per_token(model)
    return layers * (decoded + prefilled + 3 * learner) + head * (decoded + 3 * trained)


@functools.cache
def _flop_per_token(name):
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    *layers, head = (2 * module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    return sum(layers), head


def measure(side, name, args):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", side, name, folder]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"{side} failed on '{name}' with status {done.returncode} (-9: out of memory):\n{done.stderr}")
        return json.loads(Path(folder, "result.json").read_text())


def work(side, name, folder, args):
    workload = WORKLOADS[name]
    data = list(rows(workload, args.gsm8k, ((args.steps or workload.steps) + 1) * workload.prompts))
    steps = SIDES[side](workload, data, f"{folder}/run", args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    average = median if workload.coin else fmean  # a median would hide the few steps that have a gradient
    result = {key: average(step[key] for step in steps) for key in steps[0]}
    result |= {"gib": peak / 2**30, "steps": [round(step["step"], 1) for step in steps]}
    Path(folder, "result.json").write_text(json.dumps(result))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", help="train.jsonl from github.com/openai/grade-school-math")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="by default, all that this processor can run")
    parser.add_argument("--model", help="in place of the workloads' own")
    parser.add_argument("--qwen3-5", type=int, metavar="LAYERS", help="first save Qwen3.5-0.8B's shape in --model")
    parser.add_argument("--kernels", default="auto", help="our engine.kernels")
    parser.add_argument("--steps", type=int, help="timed steps, in place of the workload's own number")
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="no other that was tried is faster")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(*args.worker, args)
    if args.qwen3_5:
        if not args.model or Path(args.model).exists():
            parser.error("--qwen3-5 needs a --model folder that does not exist yet")
        save_qwen3_5(args.model, args.qwen3_5)

    for name in args.workloads:
        rate = matmul_rate()
        print(f"\n{name:12}  step s  sample   score   learn  peak GiB  tokens  groups with a gradient; each step")
        results = {}
        for side in args.sides or [side for side in SIDES if "bf16" not in side or has_bfloat16()]:
            r = results[side] = measure(side, name, args)
            times = "".join(f"{r[key]:8.1f}" for key in ("step", *STAGES))
            print(
                f"  {side:10}{times}{r['gib']:10.2f}{r['generated']:8.0f}  {r['signal']:4.0%}  {r['steps']}", flush=True
            )
        if (ours := results.get("rollwise")) and not WORKLOADS[name].pictures:
            limit = arithmetic(**ours, model=args.model or MODEL) / rate
            print(f"  At {rate / 1e9:.0f} GFLOP/s the limit is {limit:.1f} s, {limit / ours['step']:.0%} of the step.")
        peers = [result for side, result in results.items() if side != "rollwise"]
        if ours and peers:
            theirs = min(peers, key=lambda result: result["step"])
            print(
                f"  {theirs['step'] / ours['step']:.2f}x as fast, in {ours['gib'] / theirs['gib']:.0%} of the memory."
            )
    return None


if __name__ == "__main__":
    main()
