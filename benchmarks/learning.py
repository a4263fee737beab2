"""A calculator recipe to its end, in rollwise and in TRL, with the same settings and the same order of problems.

    python benchmarks/learning.py --out DIR [--mawps MAWPS.jsonl] [--seed S]

The recipe is the demo's, or with --mawps the one on real data. rollwise evaluates both models. What is finished in DIR
is reused.
"""

import argparse
import json
import re
import time
from pathlib import Path
from statistics import fmean

from rollwise.cli.demo import SETTINGS
from rollwise.config.config import Config, read_recipe
from rollwise.evaluation.evaluator import Weights, load_evaluator
from rollwise.evaluation.measure import units
from rollwise.evaluation.statistics import paired, shares
from rollwise.rewards.verifiers.calculator import calculator
from rollwise.rollout.settings import TaskSettings
from rollwise.runs.folder import training_rows
from rollwise.trainer import train
from rollwise.training.job import prepare

MAWPS = Path(__file__).parents[1] / "recipes/grpo-mawps.yaml"


def train_with_trl(config, folder, micro_batch, bf16):
    """The seconds that training takes."""
    import datasets
    import transformers
    import trl

    with prepare(config) as job:
        order = job.curriculum.upcoming(0, config.steps * config.prompts)
        problems = [job.task.problems[index] for index in order]
        rows = [{"prompt": job.task.prompter.text(each), "index": index} for index, each in enumerate(problems)]
        tokenizer = job.task.tokenizer
    stop = re.compile("|".join(map(re.escape, config.sampling.stop)))

    def reward(completions, index, **_):
        return [calculator(problems[i], stop.split(text)[0]) for i, text in zip(index, completions, strict=True)]

    # TRL has no stop strings. These are single characters, so the tokens that hold one do the same.
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype="float32")
    stopping = [token for token in range(len(tokenizer)) if stop.search(tokenizer.decode([token]))]
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *stopping]
    args = trl.GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=bf16,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.prompts * config.samples // micro_batch,
        num_generations=config.samples,
        max_completion_length=config.max_tokens,
        max_steps=config.steps,
        learning_rate=config.lr,
        lr_scheduler_type=config.optim.schedule,
        loss_type="grpo",
        shuffle_dataset=False,
        seed=config.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(model, reward, args, datasets.Dataset.from_list(rows))
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    trainer.save_model(str(folder))
    return seconds


def outcomes(model, job):
    settings = TaskSettings.part_of(job.config)
    with load_evaluator(Weights(str(model)), settings, job.pictures, job.failure_share, None) as evaluator:
        return evaluator.evaluate(job.held_out, job.decoding)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--mawps", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="fewer than the recipe's, for both sides")
    parser.add_argument("--trl-micro-batch", type=int, default=16)
    parser.add_argument("--trl-bf16", action="store_true", help="faster on a processor with such instructions")
    args = parser.parse_args()
    recipe = read_recipe(MAWPS) | {"data": str(args.mawps)} if args.mawps else SETTINGS
    given = {"out": args.out / "rollwise", "seed": args.seed, "engine.device": "cpu", "resume": True}
    given |= {"controls.enabled": False, "eval.every": None} | ({"steps": args.steps} if args.steps else {})
    config = Config.build(given, recipe)

    ours = train(config)
    timing = args.out / "trl.json"
    if not timing.exists():
        timing.write_text(json.dumps(train_with_trl(config, args.out / "trl", args.trl_micro_batch, args.trl_bf16)))
    seconds = [sum(row["step_time"] for row in training_rows(ours.metrics)), json.loads(timing.read_text())]
    with prepare(config) as job:
        both = [outcomes(model, job) for model in (ours.model, args.out / "trl")]
        gap = paired(*both, units(job.held_out.problems))
    for name, own, taken in zip(("rollwise", "TRL"), both, seconds, strict=True):
        print(f"{name}: {fmean(shares(own)):.1%} after {taken:.0f} s of training")
    print("rollwise less TRL: {difference:+.1%} ({low:+.1%} to {high:+.1%})".format(**gap))


if __name__ == "__main__":
    main()
