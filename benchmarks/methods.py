"""Each method's recipe for a CPU, from the command line: held-out accuracy, and a step's cost by stage.

    python benchmarks/methods.py --out DIR

Finished runs in DIR are reused. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from rollwise.runs.folder import training_rows
from rollwise.storage.files import Journal

RECIPES = Path(__file__).parent.parent / "recipes"
STAGES = ("sample", "embed", "score", "learn", "credit")
TOKENS = ("generated", "trained", "replayed")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", default=["grpo", "repo", "eframe", "graphpo"])
    args = parser.parse_args()
    print("Accuracy before and after; then seconds and tokens for each step.")
    print("method  ", *(f"{name:>9}" for name in ("before", "after", "step", *STAGES, "credit %", *TOKENS)))
    for method in args.methods:
        command = [
            "train",
            RECIPES / f"{method}-cpu.yaml",
            "--out",
            args.out / method,
            "--resume",
            "--log.quiet",
        ]
        subprocess.run([sys.executable, "-m", "rollwise", *command], check=True)
        rows = Journal(args.out / method / "metrics.jsonl").read()
        steps = training_rows(rows)
        step = sum(row["step_time"] for row in steps) / len(steps)
        stages = [steps[-1].get(f"seconds/{stage}", 0) / len(steps) for stage in STAGES]
        cells = [f"{row['eval/accuracy']:.1%}" for row in (rows[0], rows[-1])]
        cells += [*(f"{seconds:.3f}" for seconds in (step, *stages)), f"{stages[-1] / step:.2%}"]
        cells += [f"{steps[-1][f'tokens/{name}'] / len(steps):.0f}" for name in TOKENS]
        print(f"{method:8}", *(f"{cell:>9}" for cell in cells), flush=True)
