"""Accuracy by each column of the data that has few values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import scipy.stats

from rollwise.runs.inspection.answers import Answer

_MOST_VALUES = 16


@dataclass(frozen=True)
class Value:
    value: str
    problems: int
    before: float | None
    after: float


@dataclass(frozen=True)
class Column:
    name: str
    values: list[Value]
    """The lowest accuracy first."""


def accuracy_by_column(after: Mapping[int, Answer], before: Mapping[int, Answer]) -> list[Column]:
    """The column on which accuracy depends most clearly comes first."""
    indices: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, answer in after.items():
        for name, value in (answer.columns or {}).items():
            indices[name][value].append(index)
    columns = []
    for name, by_value in indices.items():
        problems = sum(map(len, by_value.values()))
        if 1 < len(by_value) <= min(_MOST_VALUES, problems / 2):
            values = [_value(value, own, after, before) for value, own in by_value.items()]
            columns.append(Column(name, sorted(values, key=lambda each: (each.after, each.value))))
    return sorted(columns, key=lambda column: _chance(column.values))


def _value(value: str, indices: Sequence[int], after: Mapping[int, Answer], before: Mapping[int, Answer]) -> Value:
    earlier = [before[index].accuracy for index in indices if index in before]
    accuracy = fmean(after[index].accuracy for index in indices)
    return Value(value, len(indices), fmean(earlier) if earlier else None, accuracy)


def _chance(values: Sequence[Value]) -> float:
    """The p-value of Pearson's test that all values have one accuracy."""
    overall = fmean([each.after for each in values], [each.problems for each in values])
    variance = overall * (1 - overall)
    if not variance:
        return 1
    statistic = sum(each.problems * (each.after - overall) ** 2 for each in values) / variance
    return float(scipy.stats.chi2.sf(statistic, len(values) - 1))
