"""`rollwise probe`"""

import argparse
import json

from rollwise.cli.flags import add_flags, given
from rollwise.cli.output import prints_to_stderr
from rollwise.config.config import Config, read_recipe
from rollwise.errors import RollwiseError
from rollwise.tables import table_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.yaml", help="The settings of rollwise train apply.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_flags(parser, Config)


def run(args: argparse.Namespace) -> None:
    config = Config.build({"method": "graphpo"} | given(args), read_recipe(args.recipe) if args.recipe else None)
    if config.vllm.used:
        raise RollwiseError("rollwise probe uses the built-in sampler. Unset vllm.urls and vllm.command.")
    from rollwise.training.probe import probe

    with prints_to_stderr():
        found = probe(config)
    if args.json:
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
