"""Line charts, drawn by matplotlib as SVG to stand within a page.

Names come from users' rewards and studies, so the page writes titles and legends, and a chart holds only numbers.
"""

import colorsys
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter, ScalarFormatter
from numpy.typing import NDArray

COST_LABELS = {"tokens": "generated tokens", "seconds": "seconds of training"}

_MOST_POINTS = 200
_NARROWEST = 1e-3  # of an axis, relative to its values: a flat line stays flat, and its labels short
_GREY = "#888888"  # legible on a light page and on a dark one
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rollwise",
    "font.size": 9,
    "text.color": _GREY,
    "axes.labelcolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.unicode_minus": False,
    "grid.color": _GREY,
    "grid.alpha": 0.25,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.labelcolor": _GREY for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


@dataclass(frozen=True)
class Line:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    across: str
    """The name of the horizontal axis."""
    lines: Sequence[Line]
    percent: bool = False
    level: float | None = None
    """A height to mark with a dashed line."""
    level_name: str = ""

    def svg(self) -> Markup:
        """Each line's parts carry its index as `data-line`."""
        text = io.StringIO()
        with mpl.rc_context():
            mpl.rcdefaults()  # whatever style the user's own plots have
            mpl.rcParams.update(_STYLE)  # type: ignore[arg-type]
            figure = Figure(figsize=(6, 3))
            self.draw(figure.add_axes((0.12, 0.15, 0.85, 0.79)))
            figure.savefig(text, format="svg", transparent=True)
        body = text.getvalue().partition("</metadata>")[2].replace('id="line-', 'data-line="')
        body = re.sub(r'<g id="[^"]*">', "<g>", body)  # a page holds several charts, and an id only once
        opening = Markup('<svg viewBox="0 0 432 216" role="img" aria-label="{} by {}">').format(self.title, self.across)
        return opening + Markup(body)

    def draw(self, axes: Axes) -> None:
        for index, line in enumerate(self.lines):
            style: dict[str, Any] = {"color": colour(index), "gid": f"line-{index}"}
            x = _thinned(line.x)
            if line.band:
                axes.fill_between(x, _thinned(line.band[0]), _thinned(line.band[1]), alpha=0.14, linewidth=0, **style)
            axes.plot(x, _thinned(line.y), marker="o" if len(x) == 1 else "", label=line.name, **style)
        if self.level is not None:
            axes.axhline(self.level, color=_GREY, linestyle="--", linewidth=1, label=self.level_name)
        axes.set_xlabel(self.across)
        axes.set_xlim(0, max(axes.get_xlim()[1], 1))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        low, high = axes.get_ylim()
        margin = max(_NARROWEST * (1 if self.percent else abs(high)) - (high - low), 0) / 2
        axes.set_ylim(low - margin, high + margin)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1) if self.percent else ScalarFormatter(useOffset=False))


def colour(index: int) -> str:
    """Hues a golden angle apart stay distinct however many there are."""
    return to_hex(colorsys.hls_to_rgb((215 + 137.5 * index) % 360 / 360, 0.5 - 0.08 * (index % 2), 0.65))


def _thinned(series: Sequence[float]) -> NDArray[np.float64]:
    """A long series is averaged in runs, which keeps the page small and the line readable."""
    runs = np.array_split(np.asarray(series, float), min(len(series), _MOST_POINTS))
    return np.array([run.mean() for run in runs])


def short(value: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= pair[0]), (1, ""))
    return f"{float(f'{value / size:.3g}'):g}{suffix}"
