"""The geometry of line charts. `templates/parts.html` draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MOST_POINTS = 200


@dataclass(frozen=True)
class Line:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Axis:
    """Maps the range of some round numbers onto pixels."""

    ticks: Sequence[float]
    start: int
    end: int

    @classmethod
    def around(cls, values: Sequence[float], start: int, end: int) -> "Axis":
        low, high = min(values), max(values)
        span = high - low if high - low > 1e-6 * abs(high) else abs(high) or 1
        unit = 10.0 ** math.floor(math.log10(span / 5))
        step = next(size * unit for size in (1, 2, 5, 10) if span <= 5 * size * unit)
        first = math.floor(low / step)
        return cls([step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)], start, end)

    def __call__(self, value: float) -> float:
        return round(float(np.interp(value, (self.ticks[0], self.ticks[-1]), (self.start, self.end))), 1)


class Chart:
    def __init__(
        self, title: str, across: str, lines: Sequence[Line], *, percent: bool = False, level: float | None = None
    ) -> None:
        """`across` names the horizontal axis, and `level` is marked by a dashed line."""
        self.title, self.across, self.lines, self.percent, self.level = title, across, lines, percent, level
        heights = [y for line in lines for series in (line.y, *(line.band or ())) for y in series]
        self.x = Axis.around([0, *(x for line in lines for x in line.x)], 50, 460)
        self.y = Axis.around([*heights, *([] if level is None else [level])], 215, 10)

    def points(self, xs: Sequence[float], ys: Sequence[float]) -> str:
        """A long series is averaged in runs, which keeps the page small and the line readable."""
        runs = np.array_split(np.array([xs, ys], float), min(len(xs), _MOST_POINTS), axis=1)
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in (run.mean(1) for run in runs))


def short(value: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= pair[0]), (1, ""))
    return f"{float(f'{value / size:.3g}'):g}{suffix}"
