"""RePO, EFRame and GraphPO against their controls, each on a tiny model and in a setting that favours it.

    python studies/papers.py runs/papers [STUDY...]

The first arm is the control. Each arm chooses its rate with one seed on validation problems, and three other seeds
report on test problems. Finished runs are not repeated.
"""

import json
import random
import shutil
import string
import sys
from pathlib import Path
from statistics import fmean

import beds
import numpy as np
from testbed import teach, tokenizer

from rollwise import Trainer
from rollwise.algorithms.eframe import EFRame
from rollwise.data.generated import sums
from rollwise.study.search import best
from rollwise.study.statistics import estimate
from rollwise.tree import Origin

TUNING_SEED = 1000
SEEDS = (1, 2, 3)
HELD_OUT = 1600
LETTERS = "abcdefgh"
SIGNS = "ABCDEFGH"
FALLING = {"optim.schedule": "linear", "optim.warmup": 0.1}
COMMON = {"engine.threads": 1, "engine.device": "cpu", "controls.enabled": False, "log.quiet": True}


def long_sums(out, count):
    """The model of the `addition` bed on sums of 4 to 7 digits, where one sample in ten is right."""
    if not (out / "addition/tokenizer.json").exists():
        beds.addition(out / "addition")
    rng = random.Random(1)
    problems = [sums.of_length(rng, rng.randint(4, 7), beds.DIGITS) for _ in range(count + HELD_OUT)]
    rows = [{"prompt": problem.prompt, "answer": problem.answer} for problem in problems]
    return {"model": out / "addition", "data": rows, "reward": "exact", "max_tokens": 10, "eval.holdout": HELD_OUT}


def repo(out):
    """The paper's regime: three epochs over few problems, four prompts a step, and a rate that falls."""
    base = long_sums(out, 256) | {"prompts": 4, "stop.epochs": 3, "optim.schedule": "cosine", "optim.warmup": 0.1}
    arms = {
        "grpo-2-passes": {"optim.passes": 2},
        "grpo": {},
        "grpo-16-samples": {"samples": 16},
        "split": {"method": "repo"},
        "mixed": {"method": "repo", "replay.advantages": "mixed"},
    }
    return base, arms, 2e-4


def eframe(out):
    """With no part on, EFRame is GRPO with a mean over tokens."""
    base = long_sums(out, 2400) | FALLING | {"prompts": 16, "samples": 5, "stop.tokens": 60_000}
    arms = {
        "grpo": {},
        "grpo-4-passes": {"optim.passes": 4},
        "eframe": {"method": "eframe"},
        "explore": {"explore.enabled": True},
        "rehearse": {"rehearse.enabled": True},
        "filter": {"filter.enabled": True},
    }
    return base | {"credit.average": "token"}, arms, 4e-4


def right_digits(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [sum(map(str.__eq__, text, gold)) / max(len(text), len(gold)) for text, gold in pairs]


class KeepsBetter(EFRame):
    """It keeps and rehearses every explored answer with a positive advantage, by counting it as correct."""

    def advantages(self, tree, answers):
        advantages = super().advantages(tree, answers)
        for answer, advantage in zip(answers, advantages, strict=True):
            if answer.origin is Origin.EXPLORED and advantage > 0:
                answer.correct = True
        return advantages


def partial(out):
    """Each right digit earns its share of the reward. Should EFRame keep explored answers that are only better?"""
    base, _, lr = eframe(out)
    arms = {"correct-only": {"method": "eframe"}, "better": {"method": KeepsBetter}}
    return base | {"reward": right_digits}, arms, lr


def choice(text, line):
    """The sign in that line. None before it is written."""
    lines = text.splitlines()
    return lines[line][1:2] if line < len(lines) else None


def checked_line(completions, sign, line, **_):
    return [float(choice(text, at) == right) for text, right, at in zip(completions, sign, line, strict=True)]


def progress(problem, text):
    """How many lines are written, and the choice in the one that counts. So it knows what the policy does not."""
    return text.count("\n"), choice(text, problem.columns["line"])


def decisive(out):
    """One line of five decides the reward, and the prompt does not say which.

    A line has the prompt's letter, a sign and three random digits. The model starts out torn between two signs for
    each letter. Each sign is right for one letter and wrong for another.
    """

    def digits(count):
        return "".join(rng.choices(string.digits, k=count))

    def example(letter):
        lines = [letter + rng.choice([right[letter], wrong[letter]]) + digits(3) for _ in range(5)]
        return f"{digits(4)}{letter}<go>" + "\n".join(lines) + "<end>"

    rng = random.Random(0)
    right = dict(zip(LETTERS, SIGNS, strict=True))
    wrong = dict(zip(LETTERS, SIGNS[1:] + SIGNS[0], strict=True))
    rows = [
        {"prompt": f"{number:04}{letter}", "sign": right[letter], "line": rng.randrange(5)}
        for number, letter in enumerate(rng.choices(LETTERS, k=1000))
    ]
    if not (out / "lines/tokenizer.json").exists():
        words = tokenizer(["\n", *SIGNS, *string.digits, *LETTERS], r"[\s\S]")
        teach(words, [example(letter) for letter in rng.choices(LETTERS, k=6400)], out / "lines", 400, batch=16)
    base = {"model": out / "lines", "data": rows, "reward": checked_line, "max_tokens": 32}
    base |= {"eval.holdout": 400, "eval.temperature": 1, "eval.samples": 2}  # greedy accuracy soon reaches 100%
    graph = {"method": "graphpo", "graph.delimiter": "\n", "graph.state": progress, "graph.schedule": [2] * 5}
    arms = {
        "grpo": {},
        "graphpo": graph,
        "tree": graph | {"graph.state": "none"},
        "pooled-chains": graph | {"graph.schedule": [10, 1, 1, 1, 1], "graph.pooling": 1},
    }
    return base | FALLING | {"prompts": 8, "samples": 10, "stop.tokens": 60_000}, arms, 8e-4


STUDIES = {study.__name__: study for study in (repo, eframe, partial, decisive)}


def metrics(folder, settings, lr, seed):
    """Those of one run, whose weights are not kept."""
    kept = folder / f"{lr:g}-{seed}.json"
    if not kept.exists():
        run = {"lr": lr, "seed": seed, "eval.half": "validation" if seed == TUNING_SEED else "test"}
        result = Trainer(**settings, **run, **COMMON, out=folder / "run", resume=True).train()
        kept.write_text(json.dumps(result.metrics))
        shutil.rmtree(folder / "run")
    return json.loads(kept.read_text())


def column(rows, key):
    return [row[key] for row in rows if key in row]


def search(folder, settings, lr):
    """The best rate on validation problems. Rates go by factors of two, until both its neighbours have been tried."""
    found = {}
    while untried := [rate for rate in (lr, lr / 2, lr * 2) if rate not in found]:
        found |= {rate: column(metrics(folder, settings, rate, TUNING_SEED), "eval/accuracy")[-1] for rate in untried}
        lr = best(found)
    return lr


def compare(out, study):
    base, arms, first_rate = STUDIES[study](out)
    control = None
    for arm, own in arms.items():
        folder = out / study / arm
        lr = search(folder, base | own, first_rate)
        runs = [metrics(folder, base | own, lr, seed) for seed in SEEDS]
        final = 100 * np.array([column(rows, "eval/accuracy")[-1] for rows in runs])
        control = final if control is None else control
        gain, low, high = estimate(final - control)
        keys = ("step", "tokens/generated", "tokens/trained")
        steps, generated, trained = (fmean(column(rows, key)[-1] for rows in runs) for key in keys)
        effective = fmean(share for rows in runs for share in column(rows, "effective/prompts"))
        print(
            f"{study}, {arm}: from {100 * column(runs[0], 'eval/accuracy')[0]:.1f} to {final.mean():.1f} "
            f"{final.round(1)}, {gain:+.1f} ({low:+.1f} to {high:+.1f}) on the control; lr {lr:g}, {steps:.0f} steps, "
            f"{generated:,.0f} tokens generated and {trained:,.0f} trained, {effective:.0%} of prompts with a gradient",
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[2:] or STUDIES:
        compare(Path(sys.argv[1]), name)
