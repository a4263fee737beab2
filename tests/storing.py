"""Writes tests/stored/format-N: small runs of every kind that users keep, which all later releases must open.

    python tests/storing.py N

Run it when a stored format gets a new version, and never change a folder that it has written.
"""

import contextlib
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


def write_all():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.save_model("llama", Path("start"), num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    looping.write_rows(Path("rows.jsonl"), looping.ROWS[:6])
    for name, text in {"own.py": REWARD, "recipe.yaml": yaml.dump(BASE), "study.yaml": yaml.dump(STUDY)}.items():
        Path(name).write_text(text)
    commands = {name: f"train recipe.yaml --out {name} --steps 3 {flags}".split() for name, flags in RUNS.items()}
    ranks.run(2, [commands.pop("shards")], Path(".."))
    for command in (*commands.values(), ["compare", "study.yaml", "--out", "study"], EVALUATION.split()):
        assert main(command) == 0


if __name__ == "__main__":
    target = Path(__file__).parent.resolve() / "stored" / f"format-{sys.argv[1]}"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "stored")).mkdir()
        with contextlib.chdir(folder):
            write_all()
        shutil.copytree(
            folder, target, ignore=shutil.ignore_patterns("*.html", "*.txt", "*.md", ".lock", "__pycache__")
        )
