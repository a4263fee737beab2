"""`rollwise demo`"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from rollwise.cli.command import Command
from rollwise.cli.output import prints_to_stderr
from rollwise.tables import table_lines

SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": "generated:stories",
    "chat.template": "none",
    "reward": "calculator",
    "sampling.stop": ["\n", "="],
    "prompts": 8,
    "samples": 8,
    "max_tokens": 16,
    "lr": 3e-5,
    "steps": 30,
    "optim.schedule": "linear",
    "eval.data": "generated:stories,count=240",
    "controls.samples": 0,
}
_SHOWN = 4  # problems


@click.command("demo", Command)
@click.option("--out", type=Path, metavar="DIR", help="The run folder; by default a new one under runs/.")
@click.option("--seed", default=0, metavar="SEED", help="The seed of training. [0]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object; all else goes to standard error.")
def command(out: Path | None, seed: int, as_json: bool) -> None:
    """Train a small model on the CPU in a few minutes, and show what it learned."""
    with prints_to_stderr() if as_json else contextlib.nullcontext():
        summary = _demonstrate(out, seed)
    if as_json:
        print(json.dumps(summary))


def _demonstrate(out: Path | None, seed: int) -> dict[str, Any]:
    from rollwise.config.config import Config
    from rollwise.controls.command import conclude
    from rollwise.runs.folder import RunFolder, training_rows
    from rollwise.storage.files import Journal
    from rollwise.trainer import train
    from rollwise.training.job import prepare

    began = time.perf_counter()
    config = Config.build(SETTINGS | {"out": out, "seed": seed})
    print("A small model learns to turn word problems into expressions for a calculator.")
    print("It is tested on wordings that it never trains on.\n", flush=True)
    result = train(config)
    folder = RunFolder(result.folder)
    before, after = (Journal(folder.responses(step)).read() for step in (0, SETTINGS["steps"]))
    print(*_answers(before, after), sep="\n", flush=True)
    with prepare(config) as job:
        findings = conclude(job, folder, reuse=True)
    greedy = findings["greedy"]
    return {
        "before": greedy["before"]["accuracy"],
        "control": greedy[findings["best"]]["accuracy"],
        "after": greedy["after"]["accuracy"],
        "problems": findings["problems"],
        "seconds": time.perf_counter() - began,
        "training_seconds": sum(row["step_time"] for row in training_rows(result.metrics)),
        "verdict": findings["verdict"],
        "folder": str(folder.path),
    }


def _answers(before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    yield "\nThe first held-out problems:"
    for old, new in zip(before[:_SHOWN], after, strict=False):
        story = old["prompt"].removeprefix("# ").partition("\n")[0]
        yield f"\n  {story} ({old['answer']})"
        rows = []
        for label, answer in (("before", old), ("after", new)):
            response = answer["response"].strip() + (" (cut off)" if answer["truncated"] else "")
            rows.append([f"    {label}", "right" if answer["correct"] else "wrong", response])
        yield from table_lines(rows)
    yield ""
