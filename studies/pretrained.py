"""The starting models of three studies on SmolLM2-135M-Instruct. Each is taught a task's form, on mostly short rows.

    python studies/pretrained.py digits runs/digits 672 1e-4

That shows whether a study has room. It trains the starting model in `runs/digits` by sft on the right answers to 672
problems, at that rate, and evaluates it on the validation half.
"""

import random
import shutil
import string
import sys
import tempfile
from pathlib import Path

from rollwise import Trainer
from rollwise.config.config import read_recipe
from rollwise.data.generated import checksums, digits
from rollwise.data.load import load_problems
from rollwise.data.settings import DataSettings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SFT = {"method": "sft", "chat.template": "none", "optim.schedule": "linear", "controls.enabled": False}
SFT |= {"engine.device": "cpu", "engine.threads": 1}  # the weights depend on the number of threads


def sorted_digits(folder):
    warm_start(folder, map(digits.of_row, mostly_short(1600, 14, 0.6)), prompts=16)


def worked_checksums(folder):
    warm_start(folder, map(checksums.of_row, mostly_short(200, 8, 0.75)), prompts=6)


def reversed_words(folder):
    """Reasoning Gym draws a problem from the seed plus its index, so these seeds are far from the study's."""
    problems = []
    for words, count in {3: 64, 4: 96, 5: 56, 6: 24}.items():
        options = f"min_words={words},max_words={words},count={count},seed={words * 100_000}"
        problems += load_problems(f"reasoning-gym:word_sequence_reversal,{options}", DataSettings())
    warm_start(folder, problems, prompts=8)


def mostly_short(count, longest, weight):
    """Different rows of three digits or more. A length n has the odds `weight` ** n."""
    rng = random.Random(0)
    lengths = range(3, longest + 1)
    drawn = rng.choices(lengths, [weight**n for n in lengths], k=count)
    return list(dict.fromkeys("".join(rng.choices(string.digits, k=length)) for length in drawn))


def with_right_answer(problem):
    space = "" if problem.prompt.endswith("\n") else " "
    return {"prompt": problem.prompt, "completion": f"{space}{problem.columns.get('example', problem.answer)}\n"}


def warm_start(folder, problems, prompts):
    with tempfile.TemporaryDirectory() as run:
        own = {"prompts": prompts, "lr": 2e-4, "eval.holdout": None, "out": run}
        result = Trainer(SMOL, list(map(with_right_answer, problems)), **SFT, **own).train()
        shutil.copytree(result.model, folder, ignore=shutil.ignore_patterns("trained-by.json"))


def room(study, out, count, lr):
    """Greedy accuracy before and after."""
    base = read_recipe(Path(__file__).parent / study / "study.yaml")["base"]
    rows = list(map(with_right_answer, load_problems(base["data"], DataSettings())[:count]))
    own = {key: base[key] for key in ("reward", "sampling", "max_tokens", "prompts")}
    own |= {"eval": base["eval"] | {"half": "validation"}, "out": out / f"room/sft-{count}-{lr:g}", "resume": True}
    metrics = Trainer(out / "start", rows, lr=lr, **SFT, **own).train().metrics
    return [row["eval/accuracy"] for row in metrics if "eval/accuracy" in row]


if __name__ == "__main__":
    print(*room(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
