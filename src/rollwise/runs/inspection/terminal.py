"""The findings as lines of plain text, with a few cases of each kind."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from rollwise.runs.inspection.attempts import Training
from rollwise.runs.inspection.columns import Column
from rollwise.runs.inspection.findings import Case, Findings, Group
from rollwise.runs.inspection.quoting import shortened, visible
from rollwise.tables import table_lines

_CASES = 3
_MISTAKES = 4
_PROMPT = 52  # characters
_ANSWER = 24

Cells = Callable[[Case], Mapping[str, str | None]]


def lines(findings: Findings) -> Iterator[str]:
    yield findings.summary
    for group in findings.mistakes[:_MISTAKES]:
        yield from _group(group, lambda case: {"answer": _in_short(case)})
    if further := sum(len(group.cases) for group in findings.mistakes[_MISTAKES:]):
        yield f"\n{further:,} more are in smaller groups, or in none."
    for column in findings.columns:
        yield from _column(column)
    for group in findings.changes.values():
        yield from _group(group, lambda case: {"before": case.before, "after": case.response})
    if findings.training:
        yield from _training(findings.training)
    for group in findings.paid.values():
        if group.cases:
            yield from _group(group, lambda case: {"answer": case.response, "reward": f"{case.reward or 0:.3g}"})
    yield ""
    yield from findings.missing
    yield "--json has every case in full."


def _group(group: Group, cells: Cells) -> Iterator[str]:
    yield ""
    yield f"{len(group.cases):>5,}  {group.title}"
    yield from (f"       {remark}" for remark in group.remarks)
    shown = group.cases[:_CASES]
    yield from _table([case.prompt for case in shown], [{"gold": case.gold, **cells(case)} for case in shown])


def _in_short(case: Case) -> str:
    """Of a long response, the answer that it states."""
    if len(case.response) <= _ANSWER or case.stated in ("", case.response.strip()):
        return case.response
    return f"… {case.stated}"


def _column(column: Column) -> Iterator[str]:
    has_before = all(each.before is not None for each in column.values)
    names = ["before", "after"] if has_before else ["accuracy"]
    rows = [[f"Accuracy by {_cell(column.name, _PROMPT)}", "problems", *names]]
    for each in column.values:
        shares = [each.before, each.after] if has_before else [each.after]
        rows.append([f"  {_cell(each.value, _PROMPT)}", f"{each.problems:,}", *(f"{share:.0%}" for share in shares)])
    yield ""
    yield from table_lines(rows, align="right")


def _training(training: Training) -> Iterator[str]:
    yield ""
    yield f"{len(training.unsolved):>5,}  Never solved, of the {training.drawn:,} training problems that were drawn"
    shown = training.unsolved[:_CASES]
    cells = [
        {"gold": each.gold, "answer": each.response, "tries": f"{each.answers:,}", "last step": f"{each.step:,}"}
        for each in shown
    ]
    yield from _table([each.prompt for each in shown], cells)


def _table(prompts: Sequence[str], cells: Sequence[Mapping[str, str | None]]) -> Iterator[str]:
    if not prompts:
        return
    names = [name for name in cells[0] if any(row[name] is not None for row in cells)]
    rows = [["prompt", *names]]
    for prompt, row in zip(_where_they_differ(prompts), cells, strict=True):
        rows.append([_cell(prompt, _PROMPT), *(_cell(row[name] or "", _ANSWER) for name in names)])
    yield from (f"       {line}" for line in table_lines(rows))


def _cell(text: str, width: int) -> str:
    return shortened(visible(shortened(text, width)), width)


def _where_they_differ(prompts: Sequence[str]) -> Sequence[str]:
    """Long prompts lose the words that all of them open and end with, such as an instruction."""
    if len(set(prompts)) < 2 or max(map(len, prompts)) <= _PROMPT:
        return prompts
    words = [prompt.split(" ") for prompt in prompts]
    opening = len(os.path.commonprefix(words))  # noqa: RUF071
    ending = len(os.path.commonprefix([own[opening:][::-1] for own in words]))  # noqa: RUF071
    before = "…" if opening else ""
    after = "…" if ending else ""
    return [before + " ".join(own[opening : len(own) - ending]) + after for own in words]
