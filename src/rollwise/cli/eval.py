"""`rollwise eval`"""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import click

from rollwise.cli.command import Command
from rollwise.cli.output import prints_to_stderr
from rollwise.evaluation.inherit import plan_evaluation
from rollwise.evaluation.protocol import in_words
from rollwise.evaluation.settings import EvalConfig
from rollwise.settings.marks import ReadBy
from rollwise.tables import table_lines


@click.command("eval", Command, settings=EvalConfig, unread={*EvalConfig.keys_with(ReadBy.LEARNER), "agent.branch"})
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(as_json: bool, given: dict[str, Any]) -> None:
    """Measure a model's accuracy on data or on named benchmarks."""
    plan = plan_evaluation(given)
    from rollwise.evaluation.command import run_evaluation

    shown = time.monotonic()

    def show(name: str, total: int, done: int) -> None:
        nonlocal shown
        if done == total or time.monotonic() > shown + 10:
            print(f"{name}: {done:,} of {total:,} problems")
            shown = time.monotonic()

    with prints_to_stderr():
        result = run_evaluation(plan, show)
    print(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _row(name: str, report: Mapping[str, Any]) -> list[str]:
    k = report["samples"]
    return [
        name,
        f"{report['accuracy']:.1%}",
        f"{report['low']:.1%} - {report['high']:.1%}",
        f"{report['problems']:,}",
        str(k),
        *(f"{report[key]:.1%}" if key in report else "-" for key in (f"pass@{k}", "majority")),
        f"{report['mean_length']:.0f}",
        f"{report['truncated']:.0%}",
    ]


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    reports = result.get("benchmarks") or {result["name"]: result}
    rows = [["", "accuracy", "95% interval", "problems", "k", "pass@k", "majority", "length", "truncated"]]
    for name, report in reports.items():
        rows.append(_row(name, report))
        if len(report.get("sources", {})) > 1:
            rows += [_row(f"  {source}", part) for source, part in report["sources"].items()]
    if len(reports) > 1:
        rows.append(["mean", f"{result['accuracy']:.1%}"])
    yield from table_lines(rows, align="right")
    if "protocol_of" in result:
        yield f"What was not given is as in the run {result['protocol_of']}"
    for name, report in reports.items():
        yield f"{name}: {in_words(report['protocol'])}, temperature {report['temperature']:g}."
        if "trained_on" in report:
            yield f"{name}: {report['trained_on']:,} of these problems are the run's training problems."
        if "correctness" in report:
            yield f"{name}: {report['correctness']}"
        if left_out := report["left_out"]:
            yield f"{name}: {left_out} answers are left out of the accuracy because a reward or a server failed."
        if failures := report["verifier_failures"] + report["unscored"] - 2 * left_out:  # those are in both
            yield f"{name}: {failures} answers count as wrong because a reward failed, timed out or gave None."
        if "calls" in report:
            yield f"{name}: {report['calls']:.2f} searches or tool calls for each answer."
        if other := report.get("against"):
            yield (
                f"{name}: {100 * other['difference']:+.1f} points against {other['model']} ({other['accuracy']:.1%}); "
                f"95%: {100 * other['low']:+.1f} to {100 * other['high']:+.1f}, "
                f"{'within' if other['within_noise'] else 'beyond'} noise."
            )
        if "responses" in report:
            yield f"{name}: the responses are in {report['responses']}"
