"""`rollwise demo`"""

import argparse
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, Any] = {
    "model": MODEL,
    "data": "generated:words",
    "system": "Answer with one short equation.",
    "prompts": 6,
    "samples": 8,
    "max_tokens": 24,
    "lr": 3e-5,
    "steps": 24,
    "optim.schedule": "linear",
    "eval.holdout": 128,
}
_ROOMY = 192  # tokens, for the untrained model's second chance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="The run folder; by default a new one under runs/.")


def run(args: argparse.Namespace) -> None:
    from rollwise import Trainer, evaluate
    from rollwise.runs.files import Journal
    from rollwise.runs.folder import RunFolder

    folder = RunFolder(Trainer(**SETTINGS, out=args.out).train().folder)
    before, after = (Journal(folder.responses(step)).read() for step in (0, SETTINGS["steps"]))
    print("\nThe first held-out problems:")
    for old, new in zip(before[:4], after, strict=False):
        print(f"\n  {old['prompt']} ({old['answer']})")
        for label, row in (("before", old), ("after", new)):
            verdict = "right" if row["correct"] else "wrong"
            print(f"    {label:6} {verdict}  {row['response']!r}{' (cut off)' if row['truncated'] else ''}")

    limit = SETTINGS["max_tokens"]
    print(
        f"\nNow the untrained model once more, with room for {_ROOMY} tokens instead of {limit} ...",
        flush=True,
    )
    problems = [{"prompt": row["prompt"], "answer": row["answer"]} for row in before]
    roomy = evaluate(SETTINGS["model"], problems, system=SETTINGS["system"], max_tokens=_ROOMY)
    first, last = (_shares(rows) for rows in (before, after))
    print(f"\n{f'On {len(before)} held-out problems':32} accuracy  cut off")
    for label, row in (
        (f"before, {limit} tokens", first),
        (f"before, {_ROOMY} tokens", roomy),
        (f"after, {limit} tokens", last),
    ):
        print(f"  {label:30} {row['accuracy']:8.1%} {row['truncated']:8.0%}")

    gain = 100 * (last["accuracy"] - first["accuracy"])
    fitting = min(max(100 * (roomy["accuracy"] - first["accuracy"]), 0), max(gain, 0))
    print(
        f"\nHeld-out accuracy went from {first['accuracy']:.1%} to {last['accuracy']:.1%}: {gain:+.1f} points. "
        f"{fitting:.1f} of them are just fitting within the length limit, since the untrained model gets them "
        "too when it has room."
    )


def _shares(rows: list[dict[str, Any]]) -> dict[str, float]:
    correct, truncated = (sum(row[key] for row in rows) / len(rows) for key in ("correct", "truncated"))
    return {"accuracy": correct, "truncated": truncated}
