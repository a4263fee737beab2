"""Training steps of this checkout against those of another commit, on the CPU.

    python benchmarks/against.py ee1cb20 GSM8K_TRAIN.jsonl --workloads demo live

Both sides train at once, in a process each, and take turns step by step, so a machine whose speed drifts treats them
alike. `demo` is the demo's training, of which the last ten steps count. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import LR, SAMPLES, WORKLOADS, coin, rows

CHECKOUT = Path(__file__).parent.parent
COUNTED_IN_DEMO = 10
TOTALS = ("seconds/sample", "seconds/learn", "tokens/generated", "tokens/learner")


def settings_of(name, args):
    """A run's settings, and how many of its last steps count."""
    if name == "demo":
        from rollwise.cli.demo import SETTINGS

        return {k: v for k, v in SETTINGS.items() if not k.startswith(("eval", "controls"))}, COUNTED_IN_DEMO
    workload = WORKLOADS[name]
    steps = args.steps or workload.steps
    data = list(rows(workload, args.gsm8k, (steps + 1) * workload.prompts))
    shape = {"prompts": workload.prompts, "samples": SAMPLES, "max_tokens": workload.max_tokens, "steps": steps + 1}
    return {"model": workload.model, "data": data, "lr": LR, "order.shuffle": False} | shape, steps


def work(folder):
    """Take a step for each line of standard input, and print a line after it."""
    import transformers

    from rollwise import Trainer

    class InTurn(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            print(flush=True)
            input()

        def on_step_end(self, args, state, *_, **__):
            if state.global_step == settings["steps"]:
                self.on_step_begin()

    settings = {"reward": coin} | json.loads((folder.parent / "settings.json").read_text())
    quietly = {"engine.device": "cpu", "log.quiet": True, "eval.holdout": None}
    Trainer(out=folder, callbacks=[InTurn()], **settings, **quietly).train()


def compare(name, args, scratch, sources):
    settings, counted = settings_of(name, args)
    (scratch / "settings.json").write_text(json.dumps(settings))
    workers = []
    for side, source in sources.items():
        command = [sys.executable, __file__, args.commit, args.gsm8k, "--worker", str(scratch / side)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers.append(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, text=True, **pipes))
        workers[-1].stdout.readline()
    for _ in range(settings["steps"]):
        for worker in workers:
            print(file=worker.stdin, flush=True)
            worker.stdout.readline()
    for worker in workers:
        worker.communicate("\n")
        if worker.returncode:
            sys.exit(f"A side failed on '{name}'.")

    print(f"\n{name:14}{'step s':>10}" + "".join(f"{key:>18}" for key in TOTALS))
    seconds = []
    for side in sources:
        lines = map(json.loads, (scratch / side / "metrics.jsonl").read_text().splitlines())
        before, *steps = [row for row in lines if "step_time" in row][-counted - 1 :]
        seconds.append(sum(row["step_time"] for row in steps) / counted)
        means = "".join(f"{(steps[-1][key] - before[key]) / counted:18.2f}" for key in TOTALS)
        print(f"  {side:12}{seconds[-1]:10.2f}{means}")
    print(f"  This checkout takes {seconds[0] / seconds[1]:.3f} of the time.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("gsm8k", help="train.jsonl from github.com/openai/grade-school-math")
    choices = ["demo", *(name for name, workload in WORKLOADS.items() if workload.coin and not workload.pictures)]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    parser.add_argument("--steps", type=int, help="timed steps, in place of a workload's own number")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.worker)

    archive = subprocess.run(["git", "archive", args.commit, "src"], cwd=CHECKOUT, check=True, capture_output=True)
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            compare(name, args, Path(folder), {"checkout": CHECKOUT / "src", "commit": Path(folder, "src")})
    return None


if __name__ == "__main__":
    main()
