"""Writes tests/released/runs.json: what each method does to a tiny model, which no refactoring may change.

    python tests/pinning.py

Run it only for a change that is meant to alter results, and say so in the commit.
"""

import hashlib
import json
import platform
import tempfile
from pathlib import Path

import looping
import tiny
import torch
from safetensors.torch import load_file
from unmerged import unmerged

FILE = Path(__file__).parent / "released" / "runs.json"
SHARED = {"data": looping.ROWS[:6], "steps": 4, "engine.kernels": "torch"}
GRAPH = {"graph.schedule": [3, 2, 2], "graph.state": looping.is_digit}
AGENT = {"agent.environment": looping.nudge, "agent.turns": 3, "agent.stop": "a", "max_tokens": 16}
STORES = {"replay.enabled": True, "imitate.enabled": True}
RUNS = {
    "grpo": {"eval.holdout": 2},
    "dr-grpo": {"method": "dr-grpo"},
    "dapo": {"method": "dapo"},
    "repo": {"method": "repo"},
    "eframe": {"method": "eframe", "rehearse.every": 2},
    "graphpo": {"method": "graphpo", **GRAPH},
    "tree": {"method": "tree", "samples": 8},
    "auto": {"method": "auto", "adaptive.enabled": False, "review.enabled": False, "optim.norm_boost": 300},
    "several updates": {"optim.mini_batches": 2, "optim.passes": 2, "loss.kl": 0.1, "loss.dual_clip": 1.5},
    "lora": {"lora.rank": 2, "order.revisit": 1, "optim.schedule": "cosine"},
    "flat": {"engine.flat": True, "engine.kernels": "auto"},
    "mixed replay": {"method": "repo", "replay.advantages": "mixed", "replay.strategy": "variance"},
    "eframe's code": {"method": "eframe", "filter.rule": "code", "rehearse.every": 2},
    "every stage of groups": {
        "method": "eframe",
        "resample.enabled": True,
        "rehearse.every": 2,
        "entropy.target": 2,
        "optim.mini_batches": 2,
        **STORES,
    },
    "every stage of graphs": {"method": "graphpo", "resample.enabled": True, "filter.enabled": True, **GRAPH, **STORES},
    "agent": {"method": "repo", **AGENT},
    "agent's graph": {"method": "graphpo", **AGENT},
}


def machine():
    """Where this is the same, results are the same bit for bit."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    flags = next((line for line in lines if line.startswith("flags")), platform.processor())
    return f"torch {torch.__version__}, {platform.machine()} {hashlib.sha256(flags.encode()).hexdigest()[:12]}"


def pin(name, model, out):
    result = looping.train(model, out, **SHARED | RUNS[name])
    weights = looping.weights(result.model)
    moved = weights - looping.weights(model)
    directions = torch.randn(8, len(moved), generator=torch.Generator().manual_seed(0))
    (state,) = out.glob("checkpoints/step-*4/method.safetensors")
    rows = looping.timeless(result.metrics)
    return {
        "losses": [row["loss"] for row in rows if "loss" in row],
        "last_step": next(row for row in reversed(rows) if "loss" in row),
        "stored": sorted(load_file(state)),
        "movement": (directions @ moved).tolist(),
        "weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest(),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, unmerged():
        model = tiny.save_model("llama", Path(scratch, "model"))
        runs = {name: pin(name, model, Path(scratch, str(place))) for place, name in enumerate(RUNS)}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    FILE.write_text(f'{{"machine": {json.dumps(machine())}, "runs": {{\n{lines}\n}}}}\n')
