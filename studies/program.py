"""The ships recipe with the built-in search, and with the same agent as a program on the `openai` package.

    rollwise train recipes/sft-ships.yaml
    python studies/program.py --out DIR

Both arms have the same seeds and take turns. A step's time is in CPU seconds of the whole process, the program's and
the server's included, which other work on the machine changes little.
"""

import argparse
import functools
import re
import statistics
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

    def on_step_begin(self, *_, **__):
        self.began = time.process_time()

    def on_step_end(self, *_, **__):
        self.steps.append(time.process_time() - self.began)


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
    args = parser.parse_args()
    for seed in args.seeds:
        for arm in args.arms:
            run(arm, seed, args.model, args.out)
