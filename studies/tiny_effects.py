"""Two effects on a tiny model, through the real loop, on one thread.

    python studies/tiny_effects.py entropy --out DIR      # EFRame's controller holds a target
    python studies/tiny_effects.py efficiency --out DIR   # GraphPO's efficiency advantage shortens routes

Finished runs in DIR are reused.
"""

import argparse
from pathlib import Path
from statistics import fmean, pstdev

import torch
from testbed import warm_start

from rollwise import Trainer
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal

COMMON = {"resume": True, "log.quiet": True, "engine.device": "cpu", "engine.threads": 1}


def entropy(out, seeds, targets=(None, 0.17, 0.2, 0.24, 0.28)):
    task = "countdown,numbers=3"
    model = warm_start(task, out / "countdown", steps=1500)
    print("target  seed  entropy at the start  in the second half (sd by step)  temperature  volume  accuracy")
    for target in targets:
        for seed in seeds:
            settings = {"steps": 200, "prompts": 12, "samples": 3, "max_tokens": 14, "lr": 5e-4, "seed": seed}
            settings |= {"out": out / f"entropy-{target}-{seed}", "entropy.target": target, "explore.samples": 32}
            settings |= {"eval.holdout": None}
            rows = Trainer(model, f"generated:{task}", "countdown", "eframe", **settings, **COMMON).train().metrics
            first = fmean(row["entropy"] for row in rows[:3])
            late = rows[len(rows) // 2 :]
            usual = {"explore/temperature": 1.2, "rehearse/volume": 1}
            mean = {key: fmean((usual | row)[key] for row in late) for key in ("entropy", "accuracy", *usual)}
            print(
                f"{target!s:6}  {seed:4}  {first:20.3f}  {mean['entropy']:23.3f} "
                f"({pstdev(row['entropy'] for row in late):.3f})  {mean['explore/temperature']:11.2f}  "
                f"{mean['rehearse/volume']:6.2f}  {mean['accuracy']:8.1%}",
                flush=True,
            )


def efficiency(out, seeds, weights=(0, 0.1, 1)):
    task = "routes,largest=16"
    steps = 60
    model = warm_start(task, out / "routes", steps=1500)
    print("efficiency  seed  held-out lines in right answers, before and after  accuracy, before and after")
    for weight in weights:
        for seed in seeds:
            settings = {"steps": steps, "prompts": 8, "max_tokens": 96, "lr": 2e-4, "seed": seed}
            settings["graph"] = {
                "state": "routes",
                "delimiter": "\n",
                "schedule": [3, 2, 2, 2, 1],
                "efficiency": weight,
            }
            settings["eval"] = {"holdout": 24, "samples": 32, "temperature": 1}
            settings["out"] = out / f"efficiency-{weight}-{seed}"
            Trainer(model, f"generated:{task}", "routes", "graphpo", **settings, **COMMON).train()
            answers = [Journal(RunFolder(settings["out"]).responses(step)).read() for step in (0, steps)]
            lines = [fmean(len(row["response"].split()) for row in rows if row["correct"]) for rows in answers]
            right = [fmean(row["correct"] for row in rows) for rows in answers]
            print(
                f"{weight:10}  {seed:4}  {lines[0]:43.2f}  {lines[1]:.2f}  {right[0]:19.1%}  {right[1]:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("effect", choices=["entropy", "efficiency"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    {"entropy": entropy, "efficiency": efficiency}[args.effect](args.out, args.seeds)
