"""The rate that rollwise sets against the best of a few fixed rates, which fall in the same way.

    python studies/rates.py runs/rates [TASK...]    # MAWPS needs mawps.jsonl in that folder

One seed chooses the fixed rate, and others report. Finished runs are not repeated.
"""

import json
import random
import runpy
import shutil
import sys
from pathlib import Path
from statistics import fmean

import beds

from rollwise import Trainer
from rollwise.config.config import read_recipe
from rollwise.study.search import best

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNING_SEED = 1000
SEEDS = (1, 2, 3)
MORE_SEEDS = {"dates": range(1, 11)}  # some of its runs get stuck, so three say little
COMMON = {"optim.schedule": "linear", "engine.threads": 1, "engine.device": "cpu", "controls.enabled": False}


def bed(name, make, tokens, **own):
    """A tiny model, with the settings of the study on addition but for its `own`."""

    def task(out):
        if not (out / name / "tokenizer.json").exists():
            make(out / name)
        base = read_recipe(ROOT / "studies/addition/study.yaml")["base"]
        return base | own | {"model": out / name, "stop.tokens": tokens}

    return task


def demo(out):
    return read_recipe(ROOT / "recipes/grpo-cpu.yaml") | {"eval": {"data": "generated:stories,count=240"}}


def mawps(out):
    held_out = {"holdout": 400, "by_wording": True, "half": "test"}
    own = {"data": out / "mawps.jsonl", "steps": 12, "eval": held_out, "controls": {}}
    return read_recipe(ROOT / "recipes/grpo-mawps.yaml") | own


def dates(out):
    runpy.run_path(ROOT / "examples/dates/make_data.py")["write_dates"](out / "dates.csv")
    reward = f"{ROOT}/examples/dates/reward.py:same_date"
    own = {"max_tokens": 16, "steps": 20, "eval.holdout": 120}
    return {"model": SMOL, "data": out / "dates.csv", "reward": reward, **own}


def digit_rows(count, weight, seed):
    """Rows of 3 to 14 digits to sort. A length n has the odds `weight` ** n."""
    rng = random.Random(seed)
    lengths = rng.choices(range(3, 15), [weight**n for n in range(3, 15)], k=count)
    return list(dict.fromkeys("".join(rng.choices("0123456789", k=length)) for length in lengths))


def digits(out):
    """The model sorts digits, after a warm start on mostly short rows."""
    plain = {"chat.template": "none"}
    taught = digit_rows(1600, 0.6, seed=0)
    if not (out / "digits/model").exists():
        rows = [{"prompt": f"{row} sorted:", "completion": f" {''.join(sorted(row))}\n"} for row in taught]
        own = {"prompts": 16, "lr": 2e-4, "eval.holdout": None, "out": out / "digits", "resume": True}
        Trainer(SMOL, rows, method="sft", **plain, **own, **COMMON).train()
    unseen = [row for row in digit_rows(1500, 1, seed=1) if row not in taught]
    rows = [{"prompt": f"{row} sorted:", "answer": "".join(sorted(row))} for row in unseen]
    own = {"reward": "exact", "sampling.stop": "\n", "max_tokens": 18, "steps": 30, "eval.holdout": 300}
    return {"model": out / "digits/model", "data": rows, **plain, **own}


MAZE = {"data": "generated:maze,count=4896", "reward": "maze", "max_tokens": 30}
LETTERS = {"data": "generated:sorting,count=4896", "max_tokens": 16}
TASKS = {
    "addition": (bed("addition", beds.addition, 300_000), (3e-4, 6e-4, 1.2e-3)),
    "chains": (bed("chains", beds.chains, 500_000, **MAZE), (6e-4, 1.2e-3, 2.4e-3)),
    "sorting": (bed("sorting", beds.rows, 300_000, **LETTERS), (1.5e-4, 3e-4, 6e-4)),
    "dates": (dates, (1.5e-5, 3e-5, 6e-5, 1.2e-4)),
    "digits": (digits, (5e-6, 1e-5, 2e-5, 4e-5)),
    "demo": (demo, (1.25e-5, 2.5e-5, 5e-5)),
    "mawps": (mawps, (7.5e-6, 1.5e-5, 3e-5, 6e-5)),
}


def metrics(out, task, lr, seed):
    """Those of one run, whose weights are not kept."""
    folder = out / "runs" / f"{task}-{lr}-{seed}"
    kept = folder.with_name(f"{folder.name}.json")
    if not kept.exists():
        settings = TASKS[task][0](out) | COMMON | {"lr": lr, "seed": seed, "out": folder, "resume": True}
        kept.write_text(json.dumps(Trainer(**settings).train().metrics))
        shutil.rmtree(folder)
    return json.loads(kept.read_text())


def accuracy(out, task, lr, seed):
    return [row["eval/accuracy"] for row in metrics(out, task, lr, seed) if "eval/accuracy" in row][-1]


def compare(out, task):
    grid = {lr: accuracy(out, task, lr, TUNING_SEED) for lr in TASKS[task][1]}
    lines = [f"{task}, tuning: " + ", ".join(f"{found:.1%} at {lr:g}" for lr, found in grid.items())]
    for lr in (best(grid), None):
        found = [accuracy(out, task, lr, seed) for seed in MORE_SEEDS.get(task, SEEDS)]
        lines.append(f"{task}, lr {lr}: {fmean(found):.1%} ({', '.join(f'{each:.1%}' for each in found)})")
    return "\n".join(lines)


if __name__ == "__main__":
    print(*[compare(Path(sys.argv[1]), task) for task in sys.argv[2:] or TASKS], sep="\n")
