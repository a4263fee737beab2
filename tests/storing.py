"""Writes a folder of tests/stored: small runs of every kind that users keep, which all later releases must open.

    python tests/storing.py FOLDER [SET ...]

Run it when a stored format gets a new version, and never change a folder that it has written.
"""

import contextlib
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import looping
import ranks
import tiny
import yaml

from rollwise.cli import main

REWARD = """def reward(completions, **_):
    return [float(text[:1].isdigit()) for text in completions]
"""
BASE = {"model": "start", "data": "rows.jsonl", "reward": "own.py:reward", "max_tokens": 3, "lr": 1e-3}
BASE |= {"prompts": 4, "engine.device": "cpu", "eval.holdout": 2, "log.samples": 2, "checkpoint.keep": 1}
RUNS = {
    "buffers": "--method eframe --replay.enabled --imitate.enabled --entropy.target 2 --rehearse.every 2",
    "graphs": "--method tree --replay.enabled --graph.schedule 4,2 --graph.edge-tokens 1 --lora.rank 2",
    "shards": "--method repo --engine.shard",
}
STUDY = {"base": BASE, "arms": {"grpo": {}, "repo": {"method": "repo"}}, "budget": {"tokens": 150}, "seeds": [0]}
EVALUATION = "eval --model start --data rows.jsonl --reward own.py:reward --samples 2 --max-tokens 3 --out responses"

PROGRAM = '''"""A run on loaded objects, with a callback that has state."""

import peft
import transformers

import rollwise


def train(steps, **more):
    model = transformers.AutoModelForCausalLM.from_pretrained("start")
    tokenizer = transformers.AutoTokenizer.from_pretrained("start")
    stopping = transformers.EarlyStoppingCallback(early_stopping_patience=50)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    settings = {"max_tokens": 3, "lr": 1e-3, "prompts": 4, "engine.device": "cpu", "checkpoint.keep": 1}
    settings |= {"eval.holdout": 2, "eval.every": 1, "out": "objects", "steps": steps}
    given = {"tokenizer": tokenizer, "lora": lora, "callbacks": [stopping]}
    rollwise.Trainer(model, "rows.jsonl", "own.py:reward", **given, **settings, **more).train()
    return stopping
'''
DIALOGUES = [
    {"system": "add.", "conversations": [{"from": "human", "value": row["prompt"]}, {"from": "gpt", "value": "7"}]}
    for row in looping.ROWS[:6]
]
UNMIXED = {key: value for key, value in BASE.items() if key != "data"}
RECIPES = {
    "sft": UNMIXED | {"method": "sft", "data": "dialogues.jsonl"},
    "mixture": UNMIXED | {"mixture": {"sums": "rows.jsonl", "more": {"data": "more.jsonl", "weight": 3}}},
    "controls": BASE | {"controls": {"enabled": True, "samples": 2}},
    "overlap": BASE | {"eval.holdout": None, "eval.data": "more.jsonl"},
}
SHARES = STUDY | {"arms": {"grpo": {}, "auto": {"method": "auto"}}, "shares": {"auto": 0.5}}


def write_inputs():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.save_model("llama", Path("start"), num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    looping.write_rows(Path("rows.jsonl"), looping.ROWS[:6])
    Path("own.py").write_text(REWARD)
    Path("recipe.yaml").write_text(yaml.dump(BASE))


def write_papers():
    Path("study.yaml").write_text(yaml.dump(STUDY))
    commands = {name: f"train recipe.yaml --out {name} --steps 3 {flags}".split() for name, flags in RUNS.items()}
    ranks.run(2, [commands.pop("shards")], Path(".."), fresh=True)
    for command in (*commands.values(), ["compare", "study.yaml", "--out", "study"], EVALUATION.split()):
        assert main(command) == 0


def write_auto():
    assert main(["train", "recipe.yaml", "--out", "auto", "--steps", "3", "--method", "auto"]) == 0


def write_recipes(*names):
    looping.write_rows(Path("dialogues.jsonl"), DIALOGUES)
    looping.write_rows(Path("more.jsonl"), looping.ROWS[4:10])
    for name in names:
        Path(f"{name}.yaml").write_text(yaml.dump(RECIPES[name]))
        assert main(["train", f"{name}.yaml", "--out", name, "--steps", "3"]) == 0


def write_layouts():
    write_recipes("sft", "mixture")


def write_features():
    write_recipes("controls", "overlap")
    Path("program.py").write_text(PROGRAM)
    runpy.run_path("program.py")["train"](3)
    Path("shares.yaml").write_text(yaml.dump(SHARES, sort_keys=False))
    assert main(["compare", "shares.yaml", "--out", "shares"]) == 0


SETS = {"papers": write_papers, "auto": write_auto, "layouts": write_layouts, "features": write_features}

if __name__ == "__main__":
    target = Path(__file__).parent.resolve() / "stored" / sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "stored")).mkdir()
        with contextlib.chdir(folder):
            write_inputs()
            for name in sys.argv[2:] or SETS:
                SETS[name]()
        shutil.copytree(
            folder, target, ignore=shutil.ignore_patterns("*.html", "*.txt", "*.md", ".lock", "__pycache__")
        )
