"""The recipes of a search agent and of a vision model over seeds, each beside another method and its controls.

    python studies/recipes.py ships --out DIR
    python studies/recipes.py shapes --out DIR

Both arms of a task have the same budget of tokens. What is finished in DIR is reused, so give a changed recipe another.
The vision recipe prints its own controls.
"""

import argparse
import json
from pathlib import Path

from rollwise import Trainer, evaluate
from rollwise.config.config import read_recipe
from rollwise.data.generated import generate
from rollwise.data.settings import DataSettings

RECIPES = Path(__file__).parents[1] / "recipes"
ARMS = {
    "ships": {"grpo": {}, "graphpo": {"graph.schedule": [2, 3]}},
    "shapes": {"eframe": {}, "grpo": {"controls.enabled": False}},
}


def ships(out, arms, seeds):
    recipe = read_recipe(RECIPES / "grpo-ships.yaml")
    warm = Trainer(recipe=RECIPES / "sft-ships.yaml", out=out / "warm", resume=True).train().model

    def accuracy(name, model, max_tokens=recipe["max_tokens"], **search):
        settings = {key: recipe[key] for key in ("chat", "agent")} | {"search": recipe["search"] | search}
        report(out, name, lambda: evaluate(model, recipe["eval"]["data"], "exact", max_tokens=max_tokens, **settings))

    for method in arms:
        for seed in seeds:
            model = train(out, "grpo-ships", method, seed, model=warm, **ARMS["ships"][method])
            accuracy(f"{method}-{seed} without passages", model, top_k=0)
    if "grpo" in arms:
        accuracy("warm", warm)
        instruction = "".join(worked_episodes()) + recipe["search"]["instruction"]
        untrained = read_recipe(RECIPES / "sft-ships.yaml")["model"]
        for name, model in (("untrained", untrained), ("warm", warm)):
            accuracy(f"{name} with examples and room", model, max_tokens=64, instruction=instruction)


def worked_episodes():
    """One for each kind of question."""
    problems = generate("ships,count=64")
    for word in ("cargo", "Where", "When", "colour"):
        problem = next(problem for problem in problems if word in problem.prompt)
        episode = "".join(message["content"] for message in problem.columns["example"])
        yield f"Question: {problem.prompt}\n{episode}\n"


def shapes(out, arms, seeds):
    recipe = read_recipe(RECIPES / "eframe-shapes.yaml")
    problems = generate(recipe["eval"]["data"].removeprefix("generated:"), DataSettings())
    questions = [{"prompt": problem.prompt, "answer": problem.answer} for problem in problems]
    for method in arms:
        for seed in seeds:
            model = train(out, "eframe-shapes", method, seed, **ARMS["shapes"][method])
            if method == "eframe":
                report(
                    out,
                    f"eframe-{seed} without pictures",
                    lambda m=model: evaluate(m, questions, "exact", max_tokens=5),
                )


def train(out, recipe, method, seed, **settings):
    name = f"{method}-{seed}"
    settings |= {"method": method, "seed": seed, "out": out / name, "resume": True}

    def last_evaluation():
        rows = Trainer(recipe=RECIPES / f"{recipe}.yaml", **settings).train().metrics
        return {"accuracy": rows[-1]["eval/accuracy"]}

    report(out, name, last_evaluation)
    return out / name / "model"


def report(out, name, measure):
    saved = out / f"{name}.json"
    if not saved.exists():
        saved.write_text(json.dumps(measure()))
    print(f"{name}: {json.loads(saved.read_text())['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=ARMS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", help="by default both")
    parser.add_argument("--seeds", type=int, nargs="+", default=[5, 6, 7])
    args = parser.parse_args()
    {"ships": ships, "shapes": shapes}[args.task](args.out, args.arms or list(ARMS[args.task]), args.seeds)
