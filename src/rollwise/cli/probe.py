"""`rollwise probe`"""

import json
from typing import Any

import click

from rollwise.cli.command import Command
from rollwise.cli.output import prints_to_stderr
from rollwise.config.config import Config, read_recipe
from rollwise.errors import RollwiseError
from rollwise.tables import table_lines


@click.command("probe", Command, settings=Config)
@click.argument("recipe", required=False, metavar="[RECIPE.yaml]", help="The settings of rollwise train apply.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(recipe: str | None, as_json: bool, given: dict[str, Any]) -> None:
    """Measure how GraphPO would merge states on your data, without training."""
    config = Config.build({"method": "graphpo"} | given, read_recipe(recipe) if recipe else None)
    if config.vllm.used:
        raise RollwiseError("rollwise probe uses the built-in sampler. Unset vllm.urls and vllm.command.")
    from rollwise.training.probe import probe

    with prints_to_stderr():
        found = probe(config)
    if as_json:
        print(json.dumps(found))
        return
    print(
        f"{found['states']} states in {found['problems']} trees; {found['mixed']} trees have right and wrong answers."
    )
    rows = [["threshold", "merge rate", "merged pairs", "same outcome if merged", "if not"]]
    for row in found["thresholds"]:
        agreement = ["-" if row[key] is None else f"{row[key]:.0%}" for key in ("agree_merged", "agree_apart")]
        rows.append([str(row["threshold"] or "exact"), f"{row['merge_rate']:.0%}", str(row["pairs"]), *agreement])
    print(*table_lines(rows, align="right"), sep="\n")
    print(
        f"Answers took {found['answer_tokens']:,} tokens. Summaries read {found['summary_prompt_tokens']:,} and "
        f"wrote {found['summary_tokens']:,}. Embedding took {found['embed_seconds']:.1f} of {found['seconds']:.1f} s."
    )
