"""The terminal: a line for each step, and a progress bar below them unless the output is piped."""

import datetime
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rollwise.ledger import merged_share

_FEWEST_MERGED = 0.05  # all answers to a prompt share their first row, which is not worth a word


class _Screen:
    """Standard output, for as long as it is there. A closed pipe or terminal must not cost a run its work."""

    def __init__(self) -> None:
        self._file = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())


class Display:
    def __init__(self, quiet: bool) -> None:
        screen = cast(TextIO, _Screen())
        # In a notebook, rich would otherwise make an HTML block of each line.
        self._console = Console(file=screen, quiet=quiet, highlight=False, soft_wrap=True, force_jupyter=False)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            auto_refresh=False,
            disable=quiet or not sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=1)
        self._totals: Mapping[str, Any] = {}
        """The running totals before the step that is shown next."""

    @contextmanager
    def live(self, totals: Mapping[str, float]) -> Iterator[None]:
        """`totals` are the ledger's, as the run starts or resumes."""
        self._totals = totals
        if self._bar.disable:
            yield
        else:
            with self._bar:
                yield

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, emoji=False)

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity, refresh=True)

    def step(self, row: Mapping[str, Any], done: float, seconds: float) -> None:
        left = datetime.timedelta(seconds=round(seconds * max(1 / done - 1, 0)))
        self._bar.update(self._task, completed=done)
        if not row["tokens/generated"]:
            self._console.print(f"step {row['step']:<4} [bold]loss {row['loss']:6.3f}[/]  {left} left")
            return
        method = "".join(f"  {each}" for each in _what_the_method_did(row, self._totals))
        self._totals = row
        self._console.print(
            f"step {row['step']:<4} {_what_drove_the_step(row)}  {row['tokens_per_second']:4.0f} tok/s  {left} left  "
            f"[dim]length {row['completions/mean_length']:.0f}, {row['completions/clipped_ratio']:.0%} cut[/]{method}"
        )

    def evaluation(self, row: Mapping[str, Any], sets: Sequence[str]) -> None:
        """`sets` are the names of the held-out sets, if they have any."""
        left_out = f", {row['eval/left_out']} answers left out for a failed reward" if row.get("eval/left_out") else ""
        self._console.print(
            f"step {row['step']:<4} [bold cyan]held-out accuracy {row['eval/accuracy']:.1%}[/] "
            f"(95%: {row['eval/low']:.1%} to {row['eval/high']:.1%}) on {row['eval/problems']} problems, "
            f"{row['eval/truncated']:.0%} cut{left_out}"
        )
        for name in sets:
            accuracy = row.get(f"eval/{name}/accuracy")
            self.say(f"          {name} " + ("has too many failed rewards" if accuracy is None else f"{accuracy:.1%}"))


def _what_drove_the_step(row: Mapping[str, Any]) -> str:
    reward = f"[bold]reward {row['reward']:6.3f}[/]"
    if "distill/kl" not in row:
        return f"{reward}  signal {row['effective/prompts']:4.0%}"
    teacher = f"KL to teacher {row['distill/kl']:6.3f}"
    return f"{reward}  {teacher}" if row["calls/verifier"] else f"[bold]{teacher}[/]"


def _what_the_method_did(row: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    """In this step alone. `before` has the running totals that it began with."""
    tokens = {key: row[key] - before[key] for key in row if key.startswith("tokens/") and key in before}
    if tokens["tokens/replayed"]:
        yield f"replayed {tokens['tokens/replayed'] / tokens['tokens/trained']:.0%}"
    if row.get("prompts/hard") and "prompts/rescued" in row:
        yield f"rescued {row['prompts/rescued']:.0f} of {row['prompts/hard']:.0f}"
    if row.get("graph/merge_rate"):
        yield f"states merged {row['graph/merge_rate']:.0%}"
    if (merged := merged_share(tokens)) >= _FEWEST_MERGED:
        yield f"tokens merged {merged:.0%}"
