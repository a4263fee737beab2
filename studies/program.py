"""The ships recipe with the built-in search, and with the same agent as a program on the `openai` package.

    rollwise train recipes/sft-ships.yaml
    python studies/program.py --out DIR

Both arms have the same seeds and take turns. CPU seconds are those of the whole process, the program's and the
server's included. `--time STEPS` only times steps: the weights stand still, so both arms draw from one distribution.
"""

import argparse
import functools
import re
import statistics
import tempfile
import time
from pathlib import Path

import openai
import transformers

from rollwise import Trainer
from rollwise.config.config import read_recipe
from rollwise.environments.bm25 import Bm25

RECIPE = read_recipe(Path(__file__).parents[1] / "recipes/grpo-ships.yaml")
RUNNING_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"
REMINDER = "\nThat was neither a search nor an answer. Write <search> a query </search> or <answer> it </answer>.\n"
INDEX = Bm25("generated:ships", top_k=1)
COSTS = ("seconds/sample", "seconds/learn", "tokens/generated", "tokens/decoded", "tokens/prefilled", "tokens/learner")
SHARED = openai.DefaultHttpxClient()


def agent(base_url, api_key, prompt, http_client=None):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http_client)
    ask = functools.partial(client.chat.completions.create, model="any", stop=["</search>", "</answer>"])
    messages = [{"role": "user", "content": f"Question: {prompt}\n"}]
    first = ask(messages=messages).choices[0]
    text = first.message.content
    if first.finish_reason == "length" or "<answer>" in text:
        return
    told = REMINDER
    if query := re.search(r"<search>(.*)", text, re.DOTALL):
        found = "".join(f"Doc 1(Title: {each.title}) {each.text}" for each in INDEX.search(query[1].strip()).result())
        told = f"\n\n<information>{found}</information>\n\n"
        text += "</search>"
    ask(messages=[*messages, {"role": "assistant", "content": text}, {"role": "user", "content": told}])


def as_program(function):
    own = {"agent": {"program": function}, "chat": {"template": RUNNING_TEXT}}
    return {key: value for key, value in RECIPE.items() if key != "search"} | own


ARMS = {
    "built-in": RECIPE,
    "program": as_program(functools.partial(agent, http_client=SHARED)),
    "program-with-new-connections": as_program(agent),
}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []
        self.elapsed = []

    def on_step_begin(self, *_, **__):
        self.began = time.process_time()
        self.began_at = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.steps.append(time.process_time() - self.began)
        self.elapsed.append(time.perf_counter() - self.began_at)


def timed(arm, seed, model, out, steps):
    """The means for a step, after a first one that warms up."""
    clock = Clock()
    recipe = {key: value for key, value in ARMS[arm].items() if key not in ("eval", "stop")}
    own = {"model": model, "seed": seed, "lr": 1e-12, "eval": {"holdout": None}, "log": {"quiet": True}}
    with tempfile.TemporaryDirectory(dir=out) as folder:
        trainer = Trainer(**recipe | own, steps=steps + 1, out=Path(folder, "run"), callbacks=[clock])
        first, *_, last = trainer.train().metrics
    seconds = {"seconds": statistics.fmean(clock.elapsed[1:]), "CPU seconds": statistics.fmean(clock.steps[1:])}
    return seconds | {name: (last[name] - first[name]) / steps for name in COSTS}


def compare_times(arms, seeds, model, out, steps):
    out.mkdir(parents=True, exist_ok=True)
    runs = {arm: [] for arm in arms}
    for index, seed in enumerate(seeds):
        for arm in reversed(arms) if index % 2 else arms:
            runs[arm].append(timed(arm, seed, model, out, steps))
            print(f"{arm}, seed {seed}:", {name: round(mean, 2) for name, mean in runs[arm][-1].items()}, flush=True)
    first, *others = arms
    for arm in others:
        for name in ("seconds", "CPU seconds", "seconds/sample"):
            ratio = sum(each[name] for each in runs[arm]) / sum(each[name] for each in runs[first])
            print(f"{arm} / {first}, {name}: {ratio:.2f}")


def run(arm, seed, model, out):
    clock = Clock()
    settings = ARMS[arm] | {"model": model, "seed": seed, "out": out / f"{arm}-{seed}", "log": {"quiet": True}}
    rows = Trainer(**settings, callbacks=[clock]).train().metrics
    before, *_, after = (row["eval/accuracy"] for row in rows if "eval/accuracy" in row)
    updating = [row["updates/taken"] > 0 for row in rows if "reward" in row]
    with_update = [seconds for seconds, updates in zip(clock.steps, updating, strict=True) if updates]
    print(
        f"{arm}, seed {seed}: {before:.0%} to {after:.0%} in {len(clock.steps)} steps of "
        f"{statistics.fmean(clock.steps):.2f} s; the {len(with_update)} with an update took "
        f"{statistics.fmean(with_update):.2f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=RECIPE["model"])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--time", type=int, metavar="STEPS")
    args = parser.parse_args()
    if args.time:
        compare_times(args.arms, args.seeds, args.model, args.out, args.time)
    else:
        for seed in args.seeds:
            for arm in args.arms:
                run(arm, seed, args.model, args.out)
