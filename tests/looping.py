"""Running the real training loop on tiny models."""

import json
import string
from pathlib import Path

import torch
from safetensors.torch import load_file

from rollwise import Trainer
from rollwise.learner.optimizer import Optimizer

ROWS = [{"prompt": f"{a}+{b}", "answer": str(a + b)} for a in range(4) for b in range(3)]
SMALL = {"prompts": 4, "samples": 4, "max_tokens": 8, "lr": 1e-3, "engine.device": "cpu", "log.quiet": True}


def starts_in_hex(completions, **_):
    """Right for about one random answer in four."""
    return [float(text != "" and text[0] in string.hexdigits) for text in completions]


def lost_aside(completions, trainer_state, **_):
    """A lone answer, as to the one problem that `auto` keeps aside of six, is right only at the start."""
    return starts_in_hex(completions) if len(completions) > 1 else [float(not trainer_state.global_step)]


def never(completions, **_):
    return [0.0] * len(completions)


def always(completions, **_):
    return [1.0] * len(completions)


def is_digit(problem, text):
    return text.isdigit()


def nudge(problem, turns):
    return "=?"


def train(model, out, reward=starts_in_hex, data=ROWS, **settings):
    return Trainer(model, data, reward, out=out, **SMALL | settings).train()


def steps(result):
    return [row for row in result.metrics if "reward" in row]


def weights(folder):
    tensors = {name: t for path in Path(folder).glob("model*.safetensors") for name, t in load_file(path).items()}
    return torch.cat([t.flatten() for _, t in sorted(tensors.items())])


def timeless(rows):
    return [{k: v for k, v in row.items() if "second" not in k and k != "step_time"} for row in rows]


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def watch_gradients(monkeypatch):
    """A list that receives the unclipped gradient of every update."""
    seen, clip = [], Optimizer.clip

    def watched(self):
        seen.append(torch.cat([weight.grad.flatten() for weight in self._weights.values() if weight.grad is not None]))
        return clip(self)

    monkeypatch.setattr(Optimizer, "clip", watched)
    return seen
